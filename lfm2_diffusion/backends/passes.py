"""One run of the network: what goes in and what comes out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Choice(NamedTuple):
    """A token chosen for a slot. Log-probabilities are the model's own: no temperature, no top-p."""

    id: int
    logprob: float
    alternatives: tuple[tuple[int, float], ...] = ()  # (id, logprob): the likeliest first, or the watched ids


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_p: float = 1.0
    uniforms: Sequence[float] = ()  # in [0, 1), one per output row: where its cumulative distribution is cut
    alternatives: int = 0
    watched_ids: Sequence[int] = ()
    constrained: bool = False  # only watched ids are possible
    given_ids: Sequence[int | None] = ()  # by output row: the token to report in place of a chosen one


@dataclass(frozen=True)
class Pass:
    """Row i holds `ids[i]` at position `start + i`, and sees the positions below `sees[i]`.

    Every row is written to the cache at its position, over what was there. So a cache is cut back by starting earlier.
    After the last attention, rows that no output depends on may be skipped. So where convolutions follow it, a later
    pass that leans on this one's cache must keep its outputs between this one's first and last.
    """

    ids: Sequence[int]
    start: int
    sees: Sequence[int]
    outputs: Sequence[int]  # the rows whose logits are wanted, rising
    adapter: bool = False
