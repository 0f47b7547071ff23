"""Run and watch a masked-diffusion language model on an ordinary CPU."""

from os import PathLike, fspath
from typing import TYPE_CHECKING, Literal

from lfm2_diffusion.decoding.frame import Frame
from lfm2_diffusion.decoding.orders import Guess
from lfm2_diffusion.errors import LoadError
from lfm2_diffusion.request.request import Request

if TYPE_CHECKING:
    from lfm2_diffusion.engine.engine import Engine

__all__ = ["Frame", "Guess", "LoadError", "Request", "load"]


def load(
    model: str | PathLike[str] | None = None,
    *,
    backend: Literal["int8", "float", "cuda"] | None = None,
    threads: int | None = None,
) -> "Engine":
    """Loads a preset (`lfm2`, `smol`, ...), a Hub id or a folder. What is left out comes from the `LFM2_` variables.

        for frame in load().generate("Why is the sky blue?"):
            print(frame.tokens)

    Raises `LoadError` if the model cannot start, and `ValueError` for a bad setting.
    """
    # Imported late: gunicorn's master imports this package, and must not start torch's threads before it forks.
    from lfm2_diffusion.engine.loading import load_engine
    from lfm2_diffusion.settings import Settings

    return load_engine(Settings.read({"model": model and fspath(model), "backend": backend, "threads": threads}))
