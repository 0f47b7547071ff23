"""Makes a bare `gunicorn app:app` run as `lfm2-diffusion serve` does."""

import sys

from lfm2_diffusion.settings import SettingError, Settings
from lfm2_diffusion.web.server import gunicorn_options

try:
    globals().update(gunicorn_options(Settings.read()))
except SettingError as error:
    sys.exit(str(error))
