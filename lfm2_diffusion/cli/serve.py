"""`lfm2-diffusion serve`"""

from argparse import Namespace

from lfm2_diffusion.settings import Settings
from lfm2_diffusion.web.server import serve


def run(settings: Settings, arguments: Namespace) -> None:
    serve(settings)
