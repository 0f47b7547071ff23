"""`lfm2-diffusion prepare`. What a server would work around is an error here, so that an image's build fails."""

from argparse import Namespace

from lfm2_diffusion.cli.status import showing_progress
from lfm2_diffusion.engine.loading import Loader
from lfm2_diffusion.models import presets
from lfm2_diffusion.models.model import Blueprint
from lfm2_diffusion.settings import Settings


def run(settings: Settings, arguments: Namespace) -> None:
    backend = "int8" if settings.backend == "int8" else "float"  # fetching needs no GPU
    named = settings.model_copy(update={"model": settings.model or presets.DEFAULT, "backend": backend})
    with showing_progress() as report:
        loader = Loader(named, report)
        model = loader.model()
        # The other backends read the checkpoint as it is.
        path = loader.prepare(model) if backend == "int8" and isinstance(model, Blueprint) else model.files[0].parent
    print(f"{model.card.name} is ready in {path}")
