"""One forward pass of one sequence: what goes in and what comes out. Plain data, shared with the decoders."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, Union

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor


class SampledToken(NamedTuple):
    """A token for a slot. Log-probabilities have no temperature or top-p: they are the model's own,
    after penalties and among the allowed ids."""

    id: int
    logprob: float
    alternatives: tuple[tuple[int, float], ...] = ()  # (id, logprob): `logprob_token_ids`, then the likeliest
    entropy: float | None = None  # of the whole distribution, in nats, if it was asked for


# Float32 [outputs, vocab_size], with suppressed ids at minus infinity. The native kernels give an array.
Logits: TypeAlias = Union["Tensor", "NDArray[np.float32]"]
# A sampled token for each output, or the logits.
Result: TypeAlias = Union[list[SampledToken], "Logits"]


class Penalties(NamedTuple):
    """Changes to the logits, as vLLM makes them and in this order."""

    bias: Sequence[tuple[int, float]] = ()
    repetition: float = 1.0  # shrinks the logit of a token in the prompt or the answer
    frequency: float = 0.0  # is taken off for each time that a token is in the answer
    presence: float = 0.0  # is taken off once

    prompt_ids: Sequence[int] = ()
    answer_ids: Sequence[int] = ()
    drafted: Sequence[Sequence[int]] = ()  # by output row: ids that count as in the answer too


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_p: float = 1.0
    uniforms: Sequence[float] = ()  # in [0, 1), one per output row: where its cumulative distribution is cut
    top_logprobs: int = 0
    logprob_token_ids: Sequence[int] = ()
    constrained: bool = False  # only `logprob_token_ids` are possible
    scored_ids: Sequence[int | None] = ()  # by output row: the token to score, among all ids, in place of sampling
    draft_ids: Sequence[int | None] = ()  # by output row: the token to accept if it could be drawn,
    tolerance: float = 1.0  # and has this share of the likeliest token's probability
    bitmasks: Sequence[bytes | None] = ()  # by output row: a bit for each id that is possible, the lowest first
    top_k: int = 0  # 0 is off. This and the next come before `top_p`.
    min_p: float = 0.0
    penalties: Penalties | None = None
    entropy: bool = False
    biases: Sequence[Sequence[tuple[int, float]]] = ()  # by output row: ids, and what their logits get after penalties


@dataclass(frozen=True)
class Pass:
    """Row i holds `ids[i]` at place `start + i` of the KV cache, and sees the places below `kv_end[i]`.

    Every row is written to the cache, over what was there. So a cache is cut back by starting earlier.
    After the last attention, rows that no output depends on may be skipped. So where convolutions follow it, a later
    pass that leans on this one's cache must keep its outputs between this one's first and last.
    """

    ids: Sequence[int]
    start: int
    kv_end: Sequence[int]
    outputs: Sequence[int]  # the rows whose results are wanted, rising
    sampling: Sampling | None = Sampling()  # None asks for the logits
    use_lora: Sequence[bool] = ()  # by row, whether the LoRA is on
    # By row, a half-open range of earlier places that it neither sees nor counts in its position. So one pass can hold
    # several continuations of one text.
    kv_skip: Sequence[tuple[int, int]] = ()
    # So many rows at the start are text that nothing after it bears on, so prefix caching may keep them.
    prefix_rows: int = 0

    @property
    def stop(self) -> int:
        return self.start + len(self.ids)

    @property
    def reach(self) -> int:
        """The places that its KV cache must have."""
        return max(self.stop, *self.kv_end)

    def cut_at_most(self, rows: int) -> int:
        """The most rows, up to `rows`, that can run ahead of the others, or be left out if the KV cache has them."""
        rows = min(rows, self.prefix_rows, *self.outputs[:1])
        while rows > 0 and self.kv_end[rows - 1] > self.start + rows:
            rows -= 1
        return max(rows, 0)

    def head(self, rows: int) -> "Pass":
        """What comes before a cut."""
        return Pass(self.ids[:rows], self.start, self.kv_end[:rows], (), prefix_rows=rows)

    def tail(self, rows: int) -> "Pass":
        """What comes after a cut."""
        return replace(
            self,
            ids=self.ids[rows:],
            start=self.start + rows,
            kv_end=self.kv_end[rows:],
            outputs=[row - rows for row in self.outputs],
            use_lora=self.use_lora[rows:],
            kv_skip=self.kv_skip[rows:],
            prefix_rows=self.prefix_rows - rows,
        )


@dataclass(frozen=True)
class NoisePass(Pass):
    """A block of random tokens. Every row is an output, and none is written to the cache."""

    # The last pass's tempered logits, which the model sees beside the ids.
    self_conditioning_logits: "Tensor | None" = None


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What is planned by, in place of a clock, so that runs repeat."""

    ridge_rows: float  # a pass of this many rows spends as long on arithmetic as on reading the weights
    attention_cost: float = 0.0  # what a row's arithmetic grows by, as a share, with each position that it sees
    exact_rows: bool = False  # a row's bits do not depend on its batch, or on how rows are split over passes
    bytes_per_position: int  # of a KV cache
    cache_step: int = 64  # KV caches come in multiples of so many positions
    device: str = "cpu"  # of the logits
