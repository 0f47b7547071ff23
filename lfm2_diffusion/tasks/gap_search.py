"""The two searches for a gap's text and its length."""

import math
import random
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from statistics import fmean
from typing import NamedTuple, cast

from lfm2_diffusion.backends.passes import Logits, SampledToken, Sampling
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.decoder import Passes, sampled
from lfm2_diffusion.decoding.denoiser import Denoiser
from lfm2_diffusion.decoding.prefill import Prefill
from lfm2_diffusion.structured.grammar import Grammar, GrammarMatcher
from lfm2_diffusion.tasks.distributions import Distributions, draw

FIRST_TOKENS = 4  # that candidates begin with
FOLLOWING_TOKENS = 16  # that a candidate is judged by
LENGTHS = (*range(1, 13), 16, 24, 32, 48, 64)  # that are tried as masks
EXPECTED_TOKENS = 2


class PlannedGap(NamedTuple):
    slots: range  # the most that it may take
    min_tokens: int
    grammar: Grammar
    after: tuple[int | None, ...]  # what the model is shown of the rest, with a few masks for each gap

    @property
    def following(self) -> list[int]:
        """Up to the next gap."""
        return cast(list[int], list(takewhile(lambda token: token is not None, self.after[:FOLLOWING_TOKENS])))


class Filling(NamedTuple):
    samples: Sequence[SampledToken]
    is_whole: bool  # or else it ran out of room


class Candidate(NamedTuple):
    gap: PlannedGap
    samples: tuple[SampledToken, ...]
    matcher: GrammarMatcher

    @property
    def ids(self) -> list[int]:
        return [sample.id for sample in self.samples]

    @property
    def logprob(self) -> float:
        return sum(sample.logprob for sample in self.samples)

    @property
    def going_on(self) -> bytes | None:
        """The bitmask of the tokens that could lengthen it, if there are any."""
        return self.matcher.going_on if len(self.samples) < len(self.gap.slots) else None

    @property
    def may_end(self) -> bool:
        if not self.samples:
            return not self.gap.min_tokens
        return self.matcher.is_whole and (len(self.samples) >= self.gap.min_tokens or not self.matcher.going_on)


class LikelihoodSearch:
    """For a causal model: a few candidates, cut at every length, and the one that makes the whole text likeliest."""

    def __init__(self, canvas: Canvas, denoiser: Denoiser | None) -> None:
        self._canvas, self._denoiser, self._prefill = canvas, denoiser, Prefill(canvas)

    def fill(self, gap: PlannedGap) -> Passes[Filling]:
        """One pass scores a cut and finds the next token. A candidate ends once the best whole text is likelier."""
        following, proposed = gap.following, (yield from self._proposals(gap))
        scores: list[float] = []
        whole: list[Candidate] = []
        stack = [longest := Candidate(gap, (), gap.grammar.start())]
        while stack:
            if (candidate := stack.pop()).logprob < max(scores, default=-math.inf):
                continue
            _show(self._canvas, gap, candidate.samples)
            ids = [*candidate.ids, *following[:-1]]
            logits = yield from self._prefill.logits_after(gap.slots.start, ids, max(len(following), 1))
            if candidate.may_end:
                scores.append(candidate.logprob + Distributions(logits).of_text(following))
                whole.append(candidate)
            longest = max(longest, candidate, key=lambda one: len(one.samples))
            stack += reversed(self._longer(candidate, logits, proposed))

        if not whole:
            return Filling(longest.samples, is_whole=False)
        sampling = self._canvas.params.sampling
        chosen = draw(scores, sampling, random.Random(f"{sampling.seed} {gap.slots.start}"))
        return Filling(whole[chosen].samples, is_whole=True)

    def _longer(self, candidate: Candidate, logits: Logits, proposed: list[int]) -> list[Candidate]:
        """By one token: the likeliest, or at the start, each of several."""
        if not (bitmask := candidate.going_on):
            return []
        # Penalties bear on what is written, not on the fixed text that follows.
        distribution = Distributions(logits[:1], self._canvas.penalties(candidate.ids))
        if candidate.samples:
            tokens = distribution.likeliest(1, bitmask)
        else:
            tokens = [*dict.fromkeys(proposed + distribution.likeliest(FIRST_TOKENS, bitmask))]
        return [
            Candidate(candidate.gap, (*candidate.samples, sample), matcher)
            for sample in distribution.samples(tokens, self._canvas.params.sampling)
            if (matcher := candidate.matcher.after(sample.id))
        ]

    def _proposals(self, gap: PlannedGap) -> Passes[list[int]]:
        """First tokens from the denoiser, if there is one, as it sees what they must lead up to."""
        proposed: list[int] = []
        if not self._denoiser or not (bitmask := gap.grammar.start().going_on):
            return proposed
        yield from self._prefill.extend(gap.slots.start)
        before = self._canvas.text_before(gap.slots.start)
        self._prefill.cut(lead := len(before) - 1)
        sampling = Sampling(top_logprobs=FIRST_TOKENS // 2, bitmasks=[bitmask])
        for masks in range(1, min(len(gap.slots), 2) + 1):
            text = [*before, *[None] * masks, *gap.following]
            [guess] = yield from sampled(self._denoiser.pass_over(text, [lead + 1], sampling, range(lead, len(text))))
            proposed += [token for token, logprob in guess.alternatives if logprob > -math.inf]
        return proposed


class ConfidenceSearch:
    """For any other model: the number of masks that it is surest of (arXiv 2602.00476), filled from the left."""

    def __init__(self, canvas: Canvas, denoiser: Denoiser | None) -> None:
        assert denoiser
        self._canvas, self._denoiser = canvas, denoiser

    def fill(self, gap: PlannedGap) -> Passes[Filling]:
        if not (length := (yield from self._surest_length(gap))):
            return Filling((), is_whole=True)
        canvas, candidate, whole = self._canvas, Candidate(gap, (), gap.grammar.start()), None
        while ((written := len(candidate.samples)) < length or not whole) and (bitmask := candidate.going_on):
            penalties = canvas.penalties(candidate.ids)
            sampling = replace(canvas.sampling([gap.slots[written]]), bitmasks=[bitmask], penalties=penalties)
            rest = [*[None] * max(length - written, 1), *gap.after]
            [sample] = yield from self._guess(gap, candidate.ids, rest, 1, sampling)
            matcher = candidate.matcher.after(sample.id) or candidate.matcher
            candidate = Candidate(gap, (*candidate.samples, sample), matcher)
            _show(canvas, gap, candidate.samples)
            if candidate.may_end:
                whole = Filling(candidate.samples, is_whole=True)
        return whole or Filling(candidate.samples, is_whole=False)

    def _surest_length(self, gap: PlannedGap) -> Passes[int]:
        """The next few tokens are masked too while a length is tried: the model should expect them just there."""
        expected, least, sureness = gap.following[:EXPECTED_TOKENS], max(gap.min_tokens, 1), {}
        lengths = sorted({gap.min_tokens, *(length for length in LENGTHS if least <= length <= len(gap.slots))})
        for length in lengths if len(lengths) > 1 else ():
            if masks := length + len(expected):
                rest = [*[None] * masks, *gap.after[len(expected) :]]
                guesses = yield from self._guess(gap, [], rest, masks, Sampling(scored_ids=[None] * length + expected))
                _show(self._canvas, gap, guesses[:length])
                logprobs = [guess.logprob for guess in guesses]
                sureness[length] = fmean(logprobs[:length] or [0]) + sum(logprobs[length:])
        return max(sureness, key=sureness.__getitem__, default=least)

    def _guess(
        self, gap: PlannedGap, written: list[int], rest: Sequence[int | None], count: int, sampling: Sampling
    ) -> Passes[list[SampledToken]]:
        """The first `count` of `rest`, which follows what is `written` in the gap."""
        before, capacity = self._canvas.text_before(gap.slots.start) + written, self._canvas.params.positions
        guessed = range(len(before), len(before) + count)
        return sampled(self._denoiser.pass_over([*before, *rest], guessed, sampling, capacity=capacity))


def _show(canvas: Canvas, gap: PlannedGap, guesses: Sequence[SampledToken]) -> None:
    canvas.samples[gap.slots.start : gap.slots.stop] = [*guesses, *[None] * (len(gap.slots) - len(guesses))]
