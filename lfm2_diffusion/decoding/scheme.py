"""What a kind of model can do. A scheme knows no task and no request: it is given a canvas."""

import math
import random
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import ClassVar, Literal, NamedTuple

from lfm2_diffusion.backends.passes import Logits, Pass, Traits
from lfm2_diffusion.decoding.branches import MAX_BRANCH_ROWS
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.decoder import Decoder, Passes
from lfm2_diffusion.decoding.denoiser import Denoiser
from lfm2_diffusion.decoding.gap_edges import PlannedGap
from lfm2_diffusion.decoding.params import DecodeParams
from lfm2_diffusion.decoding.prefill import PREFILL_CHUNK
from lfm2_diffusion.decoding.ranking import Scorer
from lfm2_diffusion.settings import Mode

Slots = tuple[int | None, ...]  # None is open


class Pace(NamedTuple):
    steps: int
    block_steps: int  # each block's share of them


class TypicalChat(NamedTuple):
    prompt: list[int]
    answer: list[int]
    block_size: int
    eos_token_id: int


class Scheme(ABC):
    """Tasks and the planner go by what it can do, and never by its kind."""

    denoiser: Denoiser | None = None

    lookahead: ClassVar[Literal["canvas", "block"]] = "block"  # how far to its right a slot sees
    approximate_cache: ClassVar[bool] = False
    shapes: ClassVar[bool] = True  # it keeps to grammars, scores answers and fills gaps
    grows: ClassVar[bool] = False  # it can be shown its canvas a part at a time
    needs_form: ClassVar[bool] = True  # a text with gaps must be in the prompt too, or it would not see all of it
    # Tokens of a prompt that may attend both ways, in one pass that cannot be cut. None for any number.
    longest_span: ClassVar[int | None] = PREFILL_CHUNK
    refuses: ClassVar[Mapping[str, str]] = {}  # options that it cannot honour, each with the cause
    orders: ClassVar[Collection[str] | None] = None  # those that it can follow, if not all

    # Of a KV cache, beyond its text: for the rows of drafts and blocks, and for those of the search in a gap.
    spare_positions: ClassVar[int] = 0
    positions_for_gaps: ClassVar[int] = 0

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

    def logits(self, canvas: Canvas) -> Passes[Logits]:
        """Of every slot, from one denoising pass."""
        raise NotImplementedError

    def fill(self, canvas: Canvas, gaps: Sequence[PlannedGap]) -> Passes[bool]:
        """Settles the slots of every gap. False if one ran out of room."""
        raise NotImplementedError

    def scorer(self, params: DecodeParams) -> Scorer:
        """For the answers to their prompt, with their penalties."""
        raise NotImplementedError

    def positions_for_scoring(self, tokens: int) -> int:
        """Spare ones, for answers of so many tokens in all. With fewer, scoring takes more passes."""
        return min(tokens, MAX_BRANCH_ROWS)

    def widest_read(self, block_size: int, max_canvas: int) -> int:
        return max_canvas

    def seeded(self, seed: Slots, pinned: Collection[int]) -> tuple[Slots, Slots]:
        """From a read's seed: the canvas, and any ids that its open slots start from, as one block."""
        return seed, ()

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
