"""The orders in which a block's masks can be revealed."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

from lfm2_diffusion.backends.passes import SampledToken


class Guess(NamedTuple):
    """What a pass would put in a masked slot. An order is a function of this: the highest is revealed first."""

    slot: int
    id: int
    confidence: float  # its probability
    margin: float  # between the two likeliest tokens' probabilities
    entropy: float  # of the slot's distribution, in nats

    @classmethod
    def of(cls, slot: int, sample: SampledToken, likeliest: Sequence[tuple[int, float]]) -> "Guess":
        best, second, *_ = *(math.exp(logprob) for _, logprob in likeliest[:2]), 0.0, 0.0
        return cls(slot, sample.id, math.exp(sample.logprob), best - second, sample.entropy or 0.0)


OrderName = Literal["confidence", "left_to_right", "entropy", "margin", "random"]
Ranking = Callable[[Guess], float]
# From a block's revealed tokens and the passes that it has left, to the slots that are masked again.
Remasking = Callable[[list[Guess], int], Iterable[int]]

RANKINGS: dict[str, Ranking] = {
    "confidence": lambda guess: guess.confidence,  # MaskGIT, arXiv 2202.04200
    "left_to_right": lambda guess: -guess.slot,
    "entropy": lambda guess: -guess.entropy,  # Dream, arXiv 2508.15487
    "margin": lambda guess: guess.margin,  # arXiv 2502.06768
}
