"""What a model can do, as data. Nothing above `models` tests a model's name."""

from dataclasses import dataclass
from typing import Literal

# bidirectional: every position sees every other. causal_prefix: a bidirectional block follows causal text.
# uniform_noise: as causal_prefix, but the block holds random tokens in place of masks.
Scheme = Literal["bidirectional", "causal_prefix", "uniform_noise"]


@dataclass(frozen=True, kw_only=True)
class NoiseSchedule:
    """How a block of random tokens is denoised. Entropies are in nats, after the temperature."""

    steps: int
    hottest: float
    coldest: float
    entropy_bound: float  # of the slots kept in one pass, less the least sure of them
    # A block is finished early once its likeliest tokens have stood so many steps, below this mean entropy.
    stable_steps: int
    finished_entropy: float

    def temperature(self, share_left: float) -> float:
        return self.coldest + (self.hottest - self.coldest) * share_left


@dataclass(frozen=True)
class FillExample:
    prompt: str
    text: str  # gaps are runs of underscores


@dataclass(frozen=True, kw_only=True)
class Card:
    name: str
    scheme: Scheme
    noise: NoiseSchedule | None = None  # of the scheme uniform_noise
    modes: tuple[str, ...]

    vocabulary: int  # ids from here up are filler rows of the embedding table
    mask_id: int
    end_ids: tuple[int, ...]
    banned_ids: tuple[int, ...]  # never chosen
    end_markers: tuple[str, ...] = ()  # plain text that ends an answer; the first is the usual one
    # Follows a chat's prompt, or the model would write it as its answer's start.
    empty_thought_ids: tuple[int, ...] = ()
    closing_ids: tuple[int, ...] = ()  # what follows a finished answer
    tidy: bool = False  # drop an echoed "Answer" and a trailing ellipsis

    shifted: bool = False  # row i of a denoise pass is about position i + 1
    adapter_denoises: bool = False  # otherwise an adapter only drafts
    neighbour_rule: bool = True

    max_tokens: int = 64
    open_ended_tokens: int  # the canvas for clients that set no length and expect a whole answer
    block_size: int
    steps_per_token: float
    threshold: float = 0.9

    max_canvas: int
    context: int

    examples: tuple[str, ...] = (
        "Why is the sky blue?",
        "Give three tips for sleeping better.",
        "What is the capital of France?",
        "Explain what a compiler does.",
    )
    fill_examples: tuple[FillExample, ...] = (
        FillExample("What is the capital of France?", "The ___ of France is ___."),
        FillExample("What do bees do?", "Bees collect ____ from ___ and turn it into ___."),
    )

    @property
    def lookahead(self) -> Literal["canvas", "block"]:
        """How far to its right a slot sees."""
        return "canvas" if self.scheme == "bidirectional" else "block"

    @property
    def approximate_cache(self) -> bool:
        return self.scheme == "bidirectional"
