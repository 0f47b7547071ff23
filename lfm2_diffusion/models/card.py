"""What a model can do, as data. Nothing above `models` tests a model's name."""

from dataclasses import dataclass
from typing import Literal

# bidirectional: every position sees every other. causal_prefix: a bidirectional block follows causal text.
Scheme = Literal["bidirectional", "causal_prefix"]


@dataclass(frozen=True)
class FillExample:
    prompt: str
    text: str  # gaps are runs of underscores


@dataclass(frozen=True, kw_only=True)
class Card:
    name: str
    scheme: Scheme
    modes: tuple[str, ...]

    vocabulary: int  # ids from here up are filler rows of the embedding table
    mask_id: int
    end_ids: tuple[int, ...]
    banned_ids: tuple[int, ...]  # never chosen
    end_markers: tuple[str, ...] = ()  # plain text that ends an answer; the first is the usual one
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
