"""`lfm2-diffusion serve`"""

import sys
from argparse import Namespace

from lfm2_diffusion.settings import SettingError, Settings


def run(settings: Settings, arguments: Namespace) -> None:
    if sys.platform == "win32":
        raise SettingError("The server does not run on Windows itself: use Docker or WSL. `chat` and `batch` do.")
    from lfm2_diffusion.web.server import serve  # gunicorn needs POSIX

    serve(settings)
