"""What a kind of model can do. A scheme knows no task and no request: it is given a canvas."""

import math
import random
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import ClassVar, Literal, NamedTuple

from lfm2_diffusion.backends.passes import Pass, SampledToken, Traits
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.decoder import Decoder, Passes
from lfm2_diffusion.decoding.denoiser import Denoiser
from lfm2_diffusion.decoding.prefill import PREFILL_CHUNK
from lfm2_diffusion.settings import Mode


class Pace(NamedTuple):
    steps: int
    block_steps: int  # each block's share of them


class TypicalChat(NamedTuple):
    prompt: list[int]
    answer: list[int]
    block_size: int
    eos_token_id: int


class Scheme(ABC):
    """The defaults are those of a model whose noise is masks."""

    denoiser: Denoiser | None = None

    lookahead: ClassVar[Literal["canvas", "block"]] = "block"  # how far to its right a slot sees
    approximate_cache: ClassVar[bool] = False
    noise_is_tokens: ClassVar[bool] = False  # then nothing settles before its block does, as grammars and gaps need
    spare_positions: ClassVar[int] = 0  # of a KV cache, beyond its text, for rows that are none of it
    # Tokens of a prompt that may attend both ways, in one pass that cannot be cut. None for any number.
    longest_span: ClassVar[int | None] = PREFILL_CHUNK
    refuses: ClassVar[Mapping[str, str]] = {}  # options that it cannot honour, each with the cause
    orders: ClassVar[Collection[str] | None] = None  # those that it can follow, if not all

    @property
    def modes(self) -> tuple[Mode, ...]:
        return ("diffusion",)

    @property
    def is_causal(self) -> bool:
        """It can write from the left, and so verify drafts and score a prompt."""
        return "ar" in self.modes

    @abstractmethod
    def generate(self, canvas: Canvas, traits: Traits) -> Decoder: ...

    def read(self, canvas: Canvas, traits: Traits, pinned: Collection[int]) -> Decoder:
        """Gives every slot the model's distribution there. `pinned` slots stay as they are until the last pass."""
        raise NotImplementedError

    def score(
        self, canvas: Canvas, answers: Sequence[Sequence[int]], leads: Sequence[Sequence[int]] = ()
    ) -> Passes[list[list[SampledToken]]]:
        """How likely each token of each answer is. An answer's lead goes before it, and is not scored."""
        raise NotImplementedError

    def typical_passes(self, chat: TypicalChat, rng: random.Random) -> list[Pass]:
        """Passes on one KV cache, like those that would write the answer: to calibrate int8 on, and to measure it."""
        raise NotImplementedError

    def usual_steps(self, slots: int, block_size: int, steps_per_token: float) -> int:
        return math.ceil(slots * steps_per_token)

    def pace(self, slots: int, block_size: int, steps: int, is_exact: bool) -> Pace:
        """Each block gets the same share, and at least one step. Unless they are exact, the steps grow to suit that."""
        if steps >= slots:  # a short last block must not take steps from the full ones
            return Pace(steps, block_size)
        blocks = math.ceil(slots / block_size)
        share = math.ceil(steps / blocks)
        return Pace(steps if is_exact else min(share * blocks, slots - 1), share)


def many_of(places: range, rng: random.Random) -> list[int]:
    """From a third of them to all."""
    return sorted(rng.sample(places, rng.randint(-(-len(places) // 3), len(places))))


def with_masks(ids: Sequence[int], masked: Collection[int]) -> list[int | None]:
    return [None if position in masked else token for position, token in enumerate(ids)]
