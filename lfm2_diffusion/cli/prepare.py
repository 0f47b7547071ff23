"""`lfm2-diffusion prepare`: all that a first start does. Here, a warm cache that cannot be kept is an error."""

from argparse import Namespace
from pathlib import Path

from lfm2_diffusion.cli.status import showing_progress
from lfm2_diffusion.engine.loading import Loader
from lfm2_diffusion.errors import LoadError
from lfm2_diffusion.settings import Settings


def run(settings: Settings, arguments: Namespace) -> None:
    unwritable: dict[Path, OSError] = {}
    # An image is built without a GPU.
    on_cpu = settings.model_copy(update={"backend": "float"}) if settings.backend == "cuda" else settings
    with showing_progress() as report:
        loader = Loader(on_cpu, report, on_unwritable=unwritable.__setitem__)
        path = loader.cache_dir
        if not settings.model:
            config = loader.default_engine().config
        else:
            model = loader.model()
            config = model.config
            if settings.backend == "int8" or (settings.backend == "float" and config.scheme.approximate_cache):
                loader.named_engine(model)
            else:  # its start would leave nothing in the warm cache
                path = model.files[0].parent
    for folder, error in unwritable.items():
        raise LoadError(f"{folder} cannot be written ({error.strerror}): set LFM2_CACHE_DIR to a writable folder.")
    print(f"{config.name} is ready in {path}")
