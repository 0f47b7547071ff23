"""One step of an answer. NDJSON, OpenAI deltas, the terminal and the Python API all show these."""

import math
from dataclasses import dataclass
from typing import Generic, NamedTuple

from typing_extensions import TypeVar  # which has defaults before Python 3.13

from lfm2_diffusion.backends.passes import SampledToken
from lfm2_diffusion.text.detokenizer import FinishReason

R = TypeVar("R", covariant=True, default=object)  # what a task returns


class Decision(NamedTuple):
    tool: str | None  # None for a plain answer
    prompt_tokens: int  # of the prompt that is answered
    thought_tokens: int = 0  # that were written before the choice


@dataclass(frozen=True, kw_only=True)
class Frame(Generic[R]):
    """The canvas after `step` passes. `tokens`, `ids`, `guesses` and `samples` have one entry per slot."""

    step: int
    tokens: tuple[str | None, ...]  # None while masked
    revealed: tuple[int, ...]  # this step's slots, sorted; none after a pass that only drafts or prefills
    corrected: tuple[int, ...] = ()  # those of them that showed another token before
    block: tuple[int, int]  # the slots being worked on, half-open
    ms: float  # spent writing this answer so far

    ids: tuple[int | None, ...]
    guesses: tuple[str | None, ...]  # what the model would put in a masked slot
    samples: tuple[SampledToken | None, ...]  # at the reveal, or the present guess; None for a fixed or unseen slot

    text: str  # the answer as far as it is settled: it only grows, and is whole in the last frame
    completion_tokens: int  # this many slots at the start of the canvas are final, and their tokens begin `text`
    reasoning: str = ""  # a thought before the answer, as far as it is settled
    reasoning_tokens: int = 0  # so many of those slots hold it and its tags, and are no part of `text`
    finish_reason: FinishReason | None  # set in the last frame alone
    cached_tokens: int = 0  # of the prompt, which prefix caching supplied
    predicted_tokens: int = 0  # of the request's `prediction`, which the answer followed
    unused: frozenset[int] = frozenset()  # slots that gaps did not need: they have the model's blank id and no text
    gaps: tuple[str, ...] = ()  # in the last frame, the text of each without the spaces that join it
    scores: dict[str, float] | None = None  # in the last frame of a `choice`, each label's probability among them
    result: R | None = None  # in the last frame, what the task returned
    decision: Decision | None = None  # in a chat with tools, once one or none is chosen
    seed: int = 0  # the request's, or the one that was drawn
    prompt_logprobs: tuple[SampledToken, ...] = ()  # for OpenAI's `echo`

    @property
    def unused_slots(self) -> int:
        """How many of `completion_tokens` those are."""
        return sum(slot < self.completion_tokens for slot in self.unused)

    @property
    def confidence(self) -> tuple[float | None, ...]:
        """By slot, the probability of its token when it was revealed, or of its present guess."""
        return tuple(sample and math.exp(sample.logprob) for sample in self.samples)
