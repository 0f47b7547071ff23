"""How a masked model fills gaps. Each gap first gets a number of masks, and then all are denoised together.

Lengths are tried side by side, with the other gaps in view as masks. A good length makes the model sure of its guesses,
and makes it expect the following text just where that begins. Within a gap, tokens come from the left, as its grammar
needs. Among gaps, the surest go first.
"""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise, takewhile
from typing import cast

from lfm2_diffusion.backends.passes import Logits
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.decoder import Passes
from lfm2_diffusion.decoding.denoiser import Denoiser
from lfm2_diffusion.decoding.distributions import Distributions, draw
from lfm2_diffusion.decoding.gap_edges import Candidate, Edges, PlannedGap, settle, show
from lfm2_diffusion.decoding.masked.views import Text, View, Views

SHORT_LENGTHS = 4  # are always tried. A longer one is tried if a run of masks expects the following text there.
LONGEST_RUN = 64
EXPECTED_TOKENS, FIT_WEIGHT = 2, 0.5  # of the following text, and what their log-probability counts for
TOKEN_FEE = 0.4  # nats: a model finds something plausible for any number of masks
DRAWN_TOKENS, GREEDY_TOKENS = 64, 8  # the likeliest, among which one is sought that fits
WHOLE_WORD_LOGPROB = math.log(0.01)
NEAR = 16  # positions, within which an unsure gap waits for a surer one


@dataclass(eq=False)
class Gap:
    edges: Edges
    before: list[int]  # the fixed text since the last gap, without what healing took back
    written: Candidate
    length: int = 0  # in the model's tokens
    whole: Candidate | None = None  # the longest start of `written` that may end
    is_done: bool = False

    @property
    def text(self) -> Text:
        """As the model sees it now."""
        if self.is_done:
            return [*self.edges.taken_back, *(self.whole or self.written).own_ids]
        if not self.length:
            return [*self.edges.taken_back, *[None] * max(self.edges.gap.min_tokens, 1)]
        return [*self.written.ids, *[None] * max(self.length - len(self.written.ids), 1)]


class GapFilling:
    def __init__(self, canvas: Canvas, denoiser: Denoiser, planned: Sequence[PlannedGap]) -> None:
        self._canvas, self._sampling, self._after = canvas, canvas.params.sampling, planned[-1].after
        self._denoiser = denoiser
        first = Edges(planned[0], canvas.text_before(planned[0].slots.start))
        self._gaps = [Gap(first, first.before, first.start)]
        for earlier, gap in pairwise(planned):  # a blank stands for the earlier gap, so that healing stops at it
            between = cast(list[int], canvas.ids[earlier.slots.stop : gap.slots.start])
            edges = Edges(gap, [canvas.params.special.blank_id, *between])
            self._gaps.append(Gap(edges, edges.before[1:], edges.start))
        self._views = Views(denoiser, canvas.params, self._laid_out()[0])

    def run(self) -> Passes[bool]:
        self._canvas.block = range(self._gaps[0].edges.gap.slots.start, self._gaps[-1].edges.gap.slots.stop)
        for number, gap in enumerate(self._gaps):
            text, places = self._laid_out()
            yield from self._choose_length(gap, places[number].start, text[places[number].stop :])
            if len(gap.text) != len(places[number]) and gap is not self._gaps[-1]:  # the later gaps have moved
                self._views = Views(self._denoiser, self._canvas.params, self._laid_out()[0])
        while not all(gap.is_done for gap in self._gaps):
            yield from self._denoise()
        return all(gap.whole for gap in self._gaps)

    def _laid_out(self) -> tuple[Text, list[range]]:
        """The whole text, and the positions of each gap in it."""
        parts = [part for gap in self._gaps for part in (gap.before, gap.text)]
        stops = [*accumulate(map(len, parts))]
        return [*chain(*parts), *self._after], [*map(range, stops[::2], stops[1::2])]

    def _choose_length(self, gap: Gap, start: int, after: Text) -> Passes[None]:
        planned, healed = gap.edges.gap, len(gap.edges.taken_back)
        if word := (yield from self._whole_word(gap, start, after)):
            self._write(gap, word)
            return
        allowed, expected = range(planned.min_tokens, len(planned.slots) + healed + 1), len(self._expected(gap))
        lengths, gap.length = allowed[: SHORT_LENGTHS + healed], max(allowed[0], 1)
        if len(allowed) == 1:
            return
        longer = allowed[len(lengths) : LONGEST_RUN] if expected else range(0)
        runs = [View(start, [None] * (masks := longer[-1] + expected), range(masks))] if longer else []
        tried, run = yield from self._try_lengths(gap, start, after, lengths, runs)
        if run:
            ends = {length: self._fit(gap, run[0][length:]) for length in (*lengths, *longer)}
            if (length := max(ends, key=ends.__getitem__)) in longer:
                tried |= (yield from self._try_lengths(gap, start, after, [length]))[0]
        if tried:
            scores = [score for score, _ in tried.values()]
            gap.length = [*tried][draw(scores, self._sampling, self._rng(gap, "length"))]
            show(self._canvas, planned, (guess := tried[gap.length][1]).samples)
            if not gap.length:
                self._write(gap, guess)

    def _try_lengths(
        self, gap: Gap, start: int, after: Text, lengths: Sequence[int], others: Sequence[View] = ()
    ) -> Passes[tuple[dict[int, tuple[float, Candidate]], list[Logits]]]:
        """The score and guess of each length that the grammar can fill, and the logits of `others`, in one pass."""
        expected = len(self._expected(gap))
        guessing = {length: View(start, [*[None] * length, *after], range(length)) for length in lengths if length}
        fitting = {
            length: View(start, [*[None] * (length + expected), *after[expected:]], range(length, length + expected))
            for length in (lengths if expected else ())
        }
        found = iter((yield from self._look([*guessing.values(), *fitting.values(), *others])))
        guesses = {length: [gap.written, *self._guesses(gap, next(found))][-1] for length in guessing}
        fits, tried = {length: self._fit(gap, next(found)) for length in fitting}, {}
        for length in lengths:
            guess = guesses.get(length, gap.written)
            if len(guess.ids) == length and (guess.may_end or length == lengths[-1]):
                tried[length] = guess.logprob - TOKEN_FEE * length + FIT_WEIGHT * fits.get(length, 0.0), guess
        return tried, [*found]

    def _whole_word(self, gap: Gap, start: int, after: Text) -> Passes[Candidate | None]:
        """A gap that ends inside a word may lie within one token, which masks beside the word's parts cannot find."""
        edges, following = gap.edges, gap.edges.gap.following
        pieces = takewhile(lambda token: edges.text_of([token]).decode(errors="ignore").isalpha(), following)
        if not (count := len([*pieces])):
            return None
        [logits] = yield from self._look([View(start, [None, *after[count:]], range(1))])
        distribution = Distributions(logits, self._canvas.penalties())
        words = distribution.samples(
            distribution.likeliest(GREEDY_TOKENS, edges.bridges_from(edges.start)), self._sampling
        )
        endings = (edges.end_across(edges.start, word) for word in words if word.logprob > WHOLE_WORD_LOGPROB)
        if not (fitting := [candidate for candidate, rest in filter(None, endings) if rest == following[count:]]):
            return None
        return fitting[draw([candidate.logprob for candidate in fitting], self._sampling, self._rng(gap, "word"))]

    def _denoise(self) -> Passes[None]:
        """One pass over the open gaps. Each takes its sure guesses, and at least one if no near gap is surer."""
        text, places = self._laid_out()
        start = places[0].start
        masks = {
            gap: place[len(gap.written.ids) :] for gap, place in zip(self._gaps, places, strict=True) if not gap.is_done
        }
        [logits] = yield from self._look([View(start, text[start:], [at - start for at in chain(*masks.values())])])
        rows = pairwise(accumulate(map(len, masks.values()), initial=0))
        guesses = {gap: [*self._guesses(gap, logits[slice(*own)])] for gap, own in zip(masks, rows, strict=True)}
        sureness = {
            gap: (own[0].logprob - gap.written.logprob if own else 0.0, -masks[gap].start)
            for gap, own in guesses.items()
        }
        threshold = self._canvas.params.denoising.threshold
        for gap, own in guesses.items():
            is_due = all(
                sureness[other] <= sureness[gap] for other in masks if abs(masks[other][0] - masks[gap][0]) < NEAR
            )
            if not own:
                self._finish(gap)
                continue
            show(self._canvas, gap.edges.gap, own[-1].samples)
            for guess in own:
                if not (is_due or (threshold < 1 and math.exp(guess.logprob - gap.written.logprob) >= threshold)):
                    break
                self._write(gap, guess)
                is_due = False

    def _guesses(self, gap: Gap, logits: Logits) -> Iterator[Candidate]:
        """What is written, longer by a token for each row of logits, as far as its grammar goes."""
        edges, candidate, sampling = gap.edges, gap.written, self._sampling
        revealed = len(gap.whole.samples) if gap.whole else 0
        for row in range(len(logits)):
            if not (bitmask := edges.going_on(candidate)):
                return
            distribution = Distributions(logits[row : row + 1], self._canvas.penalties(candidate.own_ids[revealed:]))
            tokens = distribution.likeliest(DRAWN_TOKENS if sampling.temperature else GREEDY_TOKENS, bitmask)
            if not (samples := distribution.samples(tokens, sampling)):
                return
            drawn = samples[draw([one.logprob for one in samples], sampling, self._rng(gap, len(candidate.ids)))]
            owed = distribution.samples([edges.paying(candidate)] if candidate.owed else [], sampling)
            ending = None if gap.whole or candidate.may_end else edges.end_across(candidate, drawn)
            fitting = filter(None, (edges.after(candidate, sample) for sample in (drawn, *samples, *owed)))
            if not (longer := ending.candidate if ending else next(fitting, None)):
                return
            yield (candidate := longer)

    def _write(self, gap: Gap, candidate: Candidate) -> None:
        """Reveals it as far as it may end, since nothing later takes that back."""
        gap.written = candidate
        if candidate.may_end:
            gap.whole = candidate
            settle(self._canvas, gap.edges.gap, candidate.samples, is_last=False)
        if (gap.whole and len(candidate.ids) >= gap.length) or not gap.edges.going_on(candidate):
            self._finish(gap)

    def _finish(self, gap: Gap) -> None:
        gap.is_done = True
        settle(self._canvas, gap.edges.gap, (gap.whole or gap.written).samples)

    def _expected(self, gap: Gap) -> list[int]:
        return gap.edges.gap.following[:EXPECTED_TOKENS]

    def _fit(self, gap: Gap, logits: Logits) -> float:
        """How likely the following text is to begin at the first row."""
        return Distributions(logits[: len(expected := self._expected(gap))]).of_text(expected)

    def _look(self, views: Sequence[View]) -> Passes[list[Logits]]:
        return cast(Passes[list[Logits]], self._views.look(views))

    def _rng(self, gap: Gap, purpose: object) -> random.Random:
        return random.Random(f"{self._sampling.seed} {gap.edges.gap.slots.start} {purpose}")
