"""How far loading has come."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

Stage = Literal["starting", "downloading", "calibrating", "checking", "warming"]


@dataclass(frozen=True)
class Progress:
    stage: Stage
    fraction: float | None = None  # of this stage
    notice: str | None = None  # why the model being loaded is not the default one


Report = Callable[[Progress], None]
