"""Drafts from the denoiser: what the masks of the last pass guessed."""

import math
from collections.abc import Sequence
from statistics import fmean

from lfm2_diffusion.backends.passes import SampledToken
from lfm2_diffusion.decoding.params import SamplingParams
from lfm2_diffusion.decoding.speculative.proposer import Proposal

CANDIDATES = 4  # for a slot
SOFTNESS = 0.9  # a guess is accepted a little more often than its probability says: at this power of it
USUAL_ACCEPT_PROB = 0.45  # of a guess, before an answer has shown any
LEARNING, FORGETTING = 0.1, 0.01  # how far a pass moves that: to its guesses', or back if it has none


class MaskProposer:
    def __init__(self, sampling: SamplingParams) -> None:
        self.guesses: dict[int, SampledToken] = {}  # by open slot
        self._sampling = sampling
        self._answer: list[int] = []
        self._accept_prob = USUAL_ACCEPT_PROB

    def append(self, token: int) -> None:
        self.guesses.pop(len(self._answer), None)
        self._answer.append(token)

    def propose(self, path: Sequence[int]) -> Proposal:
        """A mask does not know the token before it, and often says that one again."""
        if not (guess := self.guesses.get(len(self._answer) + len(path))):
            return {}
        candidates, before = (guess[:2], *self._sampling.likeliest(guess)[:CANDIDATES]), (path or self._answer)[-1]
        return {token: _accept_prob(logprob) for token, logprob in candidates if token != before}

    def gains(self, most: int) -> list[float]:
        """What a branch's first, second, ... guess should add to the next pass, by how sure the last were."""
        if self.guesses:
            sureness = fmean(_accept_prob(guess.logprob) for guess in self.guesses.values())
            self._accept_prob += LEARNING * (sureness - self._accept_prob)
        else:
            self._accept_prob += FORGETTING * (USUAL_ACCEPT_PROB - self._accept_prob)
        return [self._accept_prob**ahead for ahead in range(1, most + 1)]


def _accept_prob(logprob: float) -> float:
    return math.exp(logprob * SOFTNESS)
