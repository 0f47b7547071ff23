"""The WSGI entry: `gunicorn app:app`, or `python app.py`."""

import sys

from lfm2_diffusion.settings import SettingError, Settings
from lfm2_diffusion.web import create_app
from lfm2_diffusion.web.server import serve

try:
    settings = Settings.read()
except SettingError as error:
    sys.exit(str(error))

if __name__ == "__main__":
    serve(settings)
else:
    app = create_app(settings)
