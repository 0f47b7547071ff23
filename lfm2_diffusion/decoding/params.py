"""All that a decoder goes by, with every default filled in. It says nothing of the task or the request."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from lfm2_diffusion.backends.passes import Penalties, SampledToken
from lfm2_diffusion.decoding.loop_guard import LoopGuard
from lfm2_diffusion.decoding.orders import OrderName, Ranking, Remasking
from lfm2_diffusion.settings import Mode
from lfm2_diffusion.text.chat import Message
from lfm2_diffusion.text.detokenizer import StoppingCriteria

CacheUse = Literal["block", "none"]


@dataclass(frozen=True, kw_only=True)
class EncodedPrompt:
    ids: tuple[int, ...]
    messages: tuple[Message, ...]  # empty for a raw prompt
    tail_ids: tuple[int, ...]  # fixed text after the canvas: the model sees it, the caller does not
    bidirectional_spans: tuple[tuple[int, int], ...]  # half-open
    cache_salt: str
    common: int = 0  # its first so many ids are instructions and examples, which other texts' prompts have too

    @property
    def cache_key(self) -> object:
        """Only prompts with the same one share a prefix of the KV cache."""
        return self.cache_salt, self.bidirectional_spans


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    penalties: Penalties | None
    loop_guard: LoopGuard | None  # before the answer's first token
    seed: int

    top_logprobs: int
    logprob_token_ids: tuple[int, ...]
    constrained: bool  # only `logprob_token_ids` are possible
    prompt_logprobs: bool

    def likeliest(self, sample: SampledToken) -> Sequence[tuple[int, float]]:
        """Its alternatives, without those that are listed only because the caller named them."""
        return sample.alternatives[len(self.logprob_token_ids) :]

    def listed(self, sample: SampledToken) -> SampledToken:
        """With only the alternatives that the caller asked for."""
        return sample._replace(alternatives=sample.alternatives[: len(self.logprob_token_ids) + self.top_logprobs])


@dataclass(frozen=True, kw_only=True)
class DenoisingParams:
    mode: Mode
    steps: int
    block_steps: int  # each block's share of them
    block_size: int
    threshold: float
    tolerance: float
    order: OrderName | Ranking
    remask: Remasking | None
    neighbour_rule: bool
    plain: bool  # end markers and padding are tokens like any other
    cache: CacheUse
    growth: int  # under full attention, the model is shown so many more slots at a time; with 0, all

    prediction_ids: tuple[int, ...]  # what the caller expects the answer to be
    start_ids: tuple[int | None, ...]  # where the noise is tokens, those that open slots start from


@dataclass(frozen=True, kw_only=True)
class SpecialIds:
    vocab_size: int
    eos_token_id: int
    blank_id: int  # of a slot that a gap left unused


@dataclass(frozen=True, kw_only=True)
class DecodeParams:
    prompt: EncodedPrompt
    canvas: tuple[int | None, ...]  # None is an open slot
    sampling: SamplingParams
    denoising: DenoisingParams
    stopping: StoppingCriteria
    special: SpecialIds
    positions: int  # the most that its KV cache needs
    scored_tokens: int  # of answers that it may score, after every prompt: they count in its bound of passes
