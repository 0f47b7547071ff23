"""What a model can do and its defaults, as data. Nothing outside its family's file tests a model's name."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from lfm2_diffusion.decoding.orders import OrderName
from lfm2_diffusion.decoding.params import CacheUse
from lfm2_diffusion.decoding.scheme import Scheme
from lfm2_diffusion.models.wording import Wording

SPACE_STEPS = 32


@dataclass(frozen=True)
class FillExample:
    prompt: str
    text: str  # gaps are runs of underscores


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    name: str
    scheme: Scheme
    wording: Wording = field(default_factory=Wording)
    chats: bool = True  # without a chat format it only fills and scores, in a text that always has its closing

    vocab_size: int  # ids from here up are filler rows of the embedding table
    blank_id: int  # in ids that callers see, a slot with no token: open in a request, unused in a frame
    eos_token_ids: tuple[int, ...]
    padding_ids: tuple[int, ...] = ()  # those of them that may also stray into an answer
    suppress_tokens: tuple[int, ...]  # never chosen
    end_markers: tuple[str, ...] = ()  # plain text that ends an answer; the first is the usual one
    # Follows a chat's prompt, or the model would write it as its answer's start.
    empty_thought_ids: tuple[int, ...] = ()
    thinks: bool = False  # by default, wherever an answer has room for a thought
    thinking_defaults: Mapping[str, float] = field(default_factory=dict)  # for sampling: a greedy thought tends to loop
    closing_ids: tuple[int, ...] = ()  # what follows a finished answer
    tidy: bool = False  # drop an echoed "Answer" and a trailing ellipsis

    neighbour_rule: bool = True
    order: OrderName = "confidence"
    cache: CacheUse = "block"  # loading turns off an approximate one that hurts

    max_tokens: int = 64  # the short canvas: what `steps` are spread over, and what `grow` adds at a time
    open_ended_tokens: int  # room for a whole answer
    block_size: int
    steps_per_token: float
    space_steps: int | None = None  # the default of `GET /api/generate`, if that is not one for each slot
    threshold: float = 0.9
    tolerance: float = 0.0

    max_canvas: int
    max_model_len: int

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
