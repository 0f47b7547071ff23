"""Drafts from the denoiser: what the masks of the last pass guessed."""

import math
from collections.abc import Mapping, Sequence
from itertools import islice
from statistics import fmean

from lfm2_diffusion.backends.passes import SampledToken
from lfm2_diffusion.decoding.causal.speculative.proposer import Proposal
from lfm2_diffusion.decoding.params import SamplingParams

LISTED, RUNNERS_UP = 16, 8  # the top tokens that are read of a mask, and of the causal row before it
CANDIDATES = 4  # drafts for one slot
# For a model without fitted drafts. A guess is accepted a little more often than its probability says: at this power.
SOFTNESS = 0.9
USUAL_ACCEPT_PROB = 0.45  # of a guess, before an answer has shown any
LEARNING, FORGETTING = 0.1, 0.01  # rates at which it follows a pass's guesses, and returns without any


class MaskProposer:
    def __init__(self, sampling: SamplingParams) -> None:
        self.guesses: dict[int, SampledToken] = {}  # by open slot
        self.slot = 0  # the slot before the first guess
        self._accept_prob = USUAL_ACCEPT_PROB
        self._sampling = sampling
        self._answer: list[int] = []
        self._logprobs: dict[int, dict[int, float]] = {}

    def take(self, slot: int, sample: SampledToken, guesses: Sequence[SampledToken]) -> None:
        """A token that a pass settled, and what the masks behind its row guessed. They replace the earlier guesses."""
        self.slot, self.guesses = slot, dict(enumerate(guesses, slot + 1))
        likeliest = self._sampling.likeliest
        self._logprobs = {at: dict(likeliest(guess)[:LISTED]) for at, guess in self.guesses.items()}
        if guesses:
            self._logprobs[slot] = dict(likeliest(sample)[:RUNNERS_UP])
            self._accept_prob += LEARNING * (fmean(_accept_prob(one.logprob) for one in guesses) - self._accept_prob)

    def gains(self, most: int) -> list[float]:
        """What a branch's first, second, ... guess should add to the next pass, by how sure the last were."""
        if not self.guesses:
            self._accept_prob += FORGETTING * (USUAL_ACCEPT_PROB - self._accept_prob)
        return [self._accept_prob**ahead for ahead in range(1, most + 1)]

    def logprobs(self, slot: int) -> Mapping[int, float]:
        """By token, the likeliest first."""
        return self._logprobs.get(slot, {})

    def append(self, token: int) -> None:
        self.guesses.pop(len(self._answer), None)
        self._answer.append(token)

    def propose(self, path: Sequence[int], least: float = 0.0) -> Proposal:
        """A mask does not know the token before it, and often says that one again."""
        if not (guess := self.guesses.get(slot := len(self._answer) + len(path))):
            return {}
        candidates, before = (guess[:2], *islice(self.logprobs(slot).items(), CANDIDATES)), (path or self._answer)[-1]
        return {token: _accept_prob(logprob) for token, logprob in candidates if token != before}


def _accept_prob(logprob: float) -> float:
    return math.exp(logprob * SOFTNESS)
