"""The search for a gap without a causal model: the number of masks that it is surest of (arXiv 2602.00476)."""

import math
import random
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from statistics import fmean

from lfm2_diffusion.backends.passes import Pass, SampledToken, Sampling
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.decoder import Passes, logits_of, sampled
from lfm2_diffusion.decoding.denoiser import Denoiser
from lfm2_diffusion.decoding.distributions import Distributions, draw
from lfm2_diffusion.decoding.gap_edges import Candidate, Edges, Filling, PlannedGap, show

LENGTHS = (*range(1, 13), 16, 24, 32, 48, 64)  # that are tried as masks
EXPECTED_TOKENS = 2
WHOLE_WORDS = 8  # that are tried, of those that are likelier than this:
WHOLE_WORD_LOGPROB = math.log(0.01)


class ConfidenceSearch:
    def __init__(self, canvas: Canvas, denoiser: Denoiser | None, gap: PlannedGap) -> None:
        assert denoiser
        self._canvas, self._denoiser, self._gap = canvas, denoiser, gap
        self._edges = Edges(gap, canvas.text_before(gap.slots.start))

    def fill(self) -> Passes[Filling]:
        """From the left."""
        canvas, gap, edges = self._canvas, self._gap, self._edges
        if word := (yield from self._whole_word()):
            return Filling(word.samples, is_whole=True)
        if not (length := (yield from self._surest_length())):
            return Filling((), is_whole=True)
        candidate, whole = edges.start, None
        while ((written := len(candidate.ids)) < length or not whole) and (bitmask := edges.going_on(candidate)):
            penalties = canvas.penalties(candidate.own_ids)
            sampling = replace(canvas.sampling([gap.slots.start + written]), bitmasks=[bitmask], penalties=penalties)
            rest = [*[None] * max(length - written, 1), *gap.after]
            [sample] = yield from sampled(self._pass(candidate.ids, rest, 1, sampling))
            if not whole and (ending := edges.end_across(candidate, sample)):
                return Filling(ending.candidate.samples, is_whole=True)
            longer = edges.after(candidate, sample)
            if not longer and candidate.owed:
                longer = edges.after(candidate, SampledToken(edges.paying(candidate), 0.0))
            if not longer:
                break
            show(canvas, gap, (candidate := longer).samples)
            if candidate.may_end:
                whole = Filling(candidate.samples, is_whole=True)
        return whole or Filling(candidate.samples, is_whole=False)

    def _whole_word(self) -> Passes[Candidate | None]:
        """A gap that ends inside a word may lie within one token, which masks beside the word's parts cannot find."""
        edges, following, sampling = self._edges, self._gap.following, self._canvas.params.sampling
        pieces = takewhile(lambda token: edges.text_of([token]).decode(errors="ignore").isalpha(), following)
        if not (count := len(list(pieces))):
            return None
        logits = yield from logits_of(self._pass((), [None, *self._gap.after[count:]], 1, None))
        distribution = Distributions(logits, self._canvas.penalties())
        words = distribution.likeliest(WHOLE_WORDS, edges.bridges_from(edges.start))
        likely = (word for word in distribution.samples(words, sampling) if word.logprob > WHOLE_WORD_LOGPROB)
        endings = filter(None, (edges.end_across(edges.start, word) for word in likely))
        if not (fitting := [candidate for candidate, rest in endings if rest == following[count:]]):
            return None
        rng = random.Random(f"{sampling.seed} {self._gap.slots.start}")
        return fitting[draw([candidate.logprob for candidate in fitting], sampling, rng)]

    def _surest_length(self) -> Passes[int]:
        """The next few tokens are masked too while a length is tried: the model should expect them just there."""
        gap, healed = self._gap, len(self._edges.taken_back)
        expected, least, sureness = gap.following[:EXPECTED_TOKENS], max(gap.min_tokens, 1), {}
        lengths = sorted(
            {gap.min_tokens, *(length for length in LENGTHS if least <= length <= len(gap.slots) + healed)}
        )
        for length in lengths if len(lengths) > 1 else ():
            if masks := length + len(expected):
                rest = [*[None] * masks, *gap.after[len(expected) :]]
                sampling = Sampling(scored_ids=[None] * length + expected)
                guesses = yield from sampled(self._pass((), rest, masks, sampling))
                show(self._canvas, gap, guesses[healed:length])
                logprobs = [guess.logprob for guess in guesses]
                sureness[length] = fmean(logprobs[:length] or [0]) + sum(logprobs[length:])
        return max(sureness, key=sureness.__getitem__, default=least)

    def _pass(self, written: Sequence[int], rest: Sequence[int | None], count: int, sampling: Sampling | None) -> Pass:
        """About the first `count` of `rest`, which follows what is `written`."""
        before, capacity = [*self._edges.before, *written], self._canvas.params.positions
        guessed, text = range(len(before), len(before) + count), [*before, *rest][:capacity]
        return replace(self._denoiser.pass_over(text, guessed, Sampling(), capacity=capacity), sampling=sampling)
