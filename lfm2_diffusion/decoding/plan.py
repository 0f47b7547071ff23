"""A request checked against a model, with every default filled in."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from lfm2_diffusion.backends.passes import Penalties
from lfm2_diffusion.structured.grammar import Grammar
from lfm2_diffusion.tasks.request import CacheUse, Message, Mode, Order, Read
from lfm2_diffusion.text.detokenizer import StoppingCriteria


class Label(NamedTuple):
    text: str
    ids: tuple[int, ...]
    scored_ids: tuple[int, ...]


class PlannedGap(NamedTuple):
    slots: range  # the most that it may take
    min_tokens: int
    grammar: Grammar
    after: tuple[int, ...]  # what the model is shown of the rest, with a few masks for each gap


@dataclass(frozen=True, kw_only=True)
class Plan:
    messages: tuple[Message, ...]  # empty for a raw prompt
    prompt_ids: tuple[int, ...]
    canvas: tuple[int | None, ...]  # None is a mask
    tail_ids: tuple[int, ...]  # fixed text after the canvas: the model sees it, the caller does not
    prediction_ids: tuple[int, ...]  # what the caller expects the answer to be

    grammar: Grammar | None
    labels: tuple[Label, ...]  # the answer is one of these, if there are any; sorted
    gaps: tuple[PlannedGap, ...]  # if there are any, they hold every mask but the last, which is for the end

    mode: Mode
    steps: int
    block_steps: int  # each block's share of them
    block_size: int
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    penalties: Penalties | None
    threshold: float
    tolerance: float
    order: Order
    cache: CacheUse
    grows: bool
    seed: int
    rare_settings: Mapping[str, object]  # those that are told only where they are in use

    stopping: StoppingCriteria
    all_but_ends: bytes | None  # a bit for each id, for the slots within which the answer may not end
    prompt_logprobs: bool
    top_logprobs: int
    logprob_token_ids: tuple[int, ...]
    constrained: bool  # only watched ids are possible
    read: Read

    positions: int  # that its cache needs
    cache_salt: str  # only answers with the same one share a prefix

    @property
    def settings(self) -> dict[str, object]:
        """The settings in force, under the names of `Request`."""
        names = ("mode", "steps", "block_size", "temperature", "top_p", "threshold", "tolerance", "order", "cache")
        return {
            "max_tokens": len(self.canvas),
            **{name: getattr(self, name) for name in names},
            "stop": self.stopping.stops,
            **self.rare_settings,
        }
