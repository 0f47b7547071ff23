"""All that differs between kinds of diffusion model. A family names its scheme on its card."""

import random
from abc import ABC, abstractmethod
from collections.abc import Generator
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeAlias

from lfm2_diffusion.backends.passes import Pass, Traits
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.errors import RequestError
from lfm2_diffusion.tasks.request import Mode, Read, Request

if TYPE_CHECKING:
    from lfm2_diffusion.models.config import ModelConfig

# Yields a pass, is sent its `Result`, and changes the canvas. It ends when no mask is left, and need not look for the
# answer's end: it is then closed.
Decoder: TypeAlias = Generator[Pass, Any, None]


class Scheme(ABC):
    """The defaults are those of a model whose noise is masks."""

    modes: ClassVar[tuple[Mode, ...]] = ("diffusion",)
    lookahead: ClassVar[Literal["canvas", "block"]] = "block"  # how far to its right a slot sees
    approximate_cache: ClassVar[bool] = False
    takes_shapes: ClassVar[bool] = True
    spare_positions: ClassVar[int] = 0  # of a cache, beyond its text, for rows that are none of it

    @property
    def verifies(self) -> bool:
        return "ar" in self.modes

    @abstractmethod
    def decoder(self, config: "ModelConfig", canvas: Canvas, traits: Traits) -> Decoder: ...

    def adjust(self, config: "ModelConfig", request: Request, read: Read, slots: int) -> Request:
        """The request as this scheme will run it. Raises `RequestError` for what it cannot honour."""
        if request.tolerance and not self.verifies:
            raise RequestError("tolerance", "This model has no causal mode to verify with, so tolerance must be 0.")
        return request

    def widest_read(self, config: "ModelConfig") -> int:
        return config.max_canvas

    def held(self, given: list[int | None], read: Read) -> list[int | None]:
        """Those of a read's ids that stay as they are."""
        return given

    def typical_passes(
        self, config: "ModelConfig", prompt: list[int], answer: list[int], rng: random.Random
    ) -> list[Pass]:
        """Passes on one cache, like those that would write `answer`: to calibrate int8 on, and to measure it."""
        raise NotImplementedError("This scheme has no int8 form.")


def many_of(places: range, rng: random.Random) -> list[int]:
    """From a third of them to all."""
    return sorted(rng.sample(places, rng.randint(-(-len(places) // 3), len(places))))
