"""A causal model's search for a gap: beams propose fillings, and the text that follows picks one.

Margins and fees are in nats. They bound the search, and have no part in the last choice.
"""

import math
import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from lfm2_diffusion.backends.passes import Logits, Sampling
from lfm2_diffusion.decoding.branches import Branches
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.causal.gap_preview import PREVIEW_TOKENS, Preview
from lfm2_diffusion.decoding.causal.scoring import Continuation, side_by_side
from lfm2_diffusion.decoding.decoder import Passes, logits_of, sampled
from lfm2_diffusion.decoding.denoiser import Denoiser
from lfm2_diffusion.decoding.distributions import Distributions, draw
from lfm2_diffusion.decoding.gap_edges import Candidate, Edges, Ending, PlannedGap, settle, show
from lfm2_diffusion.decoding.prefill import Prefill

BEAMS, BEAM_ROWS = 8, 40
BEAM_MARGIN = 6.0  # how far a beam may fall behind the best one
SLACK = 4.0  # how far a beam may fall behind the best ending
PASSING_FEE = 2.0  # off that slack, each time that it passes a line's end or a way to end
KIN_FEE = 1.5  # in the ranking of beams, for each better one that begins with the same word
# A search in a text ends after so many passes in a row without a better ending, unless a beam is far ahead of them.
PATIENCE, CLEAR_LEAD = 2, 4.0
PROPOSALS = 2  # first tokens from the denoiser, for each number of masks
BRIDGES = 4  # tokens that reach into the following text, which a beam tries to end with

SCORING_MARGIN = 8.0  # how far an ending may be behind the best one, and still be scored
SCORING_PASSES, SCORING_ROWS = 2, 96
JUDGED_TOKENS = 6  # of the following text, in one pass, unless the gap is a middle
PREVIEWED_FIT = 2 / 3  # the weight of the following text, where the beams have already seen it

SPARE_POSITIONS = max(SCORING_ROWS, BEAM_ROWS + PREVIEW_TOKENS)


class Beam(NamedTuple):
    candidate: Candidate
    boost: float = 0.0  # by how much the denoiser, which sees the following text, likes its start better
    slack: float = SLACK

    @property
    def promise(self) -> float:
        return self.candidate.logprob + self.boost

    @property
    def rank(self) -> float:
        return self.promise + self.slack


class GapSearch:
    def __init__(self, canvas: Canvas, prefill: Prefill, denoiser: Denoiser | None, gap: PlannedGap) -> None:
        self._canvas, self._prefill, self._denoiser, self._gap = canvas, prefill, denoiser, gap
        self._edges = Edges(gap, canvas.text_before(gap.slots.start))
        self._preview = Preview.of(self._edges, canvas.params)
        self._proposed: dict[int, float] = {}  # first tokens, with the denoiser's logprobs
        self._endings: dict[bytes, tuple[float, Ending]] = {}  # by own text, with its promise
        self._best_promise = -math.inf  # the best of the endings' promises

    def fill(self) -> Passes[bool]:
        """False if the gap ran out of room."""
        if self._denoiser and not self._gap.is_middle:
            yield from self._ask_denoiser(self._denoiser)
        self._prefill.cut(self._preview.place)
        furthest = yield from self._search(self._preview.within(self._edges.before))
        self._prefill.cut(self._preview.place)
        if not self._endings or self._is_cut_off(furthest):
            settle(self._canvas, self._gap, furthest.samples)
            return False
        scores, candidates = zip(*(yield from self._score()), strict=True)
        sampling = self._canvas.params.sampling
        chosen = draw(scores, sampling, random.Random(f"{sampling.seed} {self._gap.slots.start}"))
        settle(self._canvas, self._gap, candidates[chosen].samples)
        return True

    def _ask_denoiser(self, denoiser: Denoiser) -> Passes[None]:
        """Gets first tokens from the denoiser, which sees the text that they must lead up to."""
        gap = self._gap
        if not (bitmask := gap.grammar.start().going_on):
            return
        stem = yield from self._prefill.lead_up_to(gap.slots.start)
        before, branches = self._canvas.text_before(gap.slots.start), Branches(replace(stem, outputs=()))
        lead, asked = len(before) - 1, 0
        for masks in range(1, min(len(gap.slots), 2) + 1):
            text = [*before, *[None] * masks, *gap.following]
            alone = denoiser.pass_over(text, [lead + 1], Sampling(), range(lead, len(text)))
            if branches.stop + len(alone.ids) <= self._canvas.params.positions:
                asked += len(branches.fork(lead).add(alone.ids, alone.outputs, True, denoiser.use_lora))
        for guess in (yield from sampled(branches.pass_(Sampling(top_logprobs=PROPOSALS, bitmasks=[bitmask] * asked)))):
            for token, logprob in guess.alternatives:
                if logprob > self._proposed.get(token, -math.inf):
                    self._proposed[token] = logprob

    def _search(self, context: list[int]) -> Passes[Candidate]:
        """A token a pass, for all the beams. It notes the ways to end, and returns the candidate that got furthest."""
        beams, furthest = [Beam(self._edges.start)], self._edges.start
        room, waited = self._canvas.params.positions - len(context), 0
        while beams and len((best := beams[0].candidate).ids) <= room:
            if waited >= PATIENCE and beams[0].promise < self._best_promise + CLEAR_LEAD and not self._gap.is_middle:
                break
            furthest = max(furthest, best, key=lambda candidate: len(candidate.samples))
            show(self._canvas, self._gap, best.samples)
            stem = yield from self._prefill.lead_through(context)
            asked = [Continuation(beam.candidate.ids, 1) for beam in beams]
            branches, outputs = side_by_side(stem, asked, room, BEAM_ROWS)
            logits = yield from logits_of(branches.pass_(None))
            stepped = (self._step(beam, logits[row : row + 1]) for beam, [row] in zip(beams, outputs, strict=False))
            promise, beams = self._best_promise, self._kept([*chain.from_iterable(stepped)])
            waited = waited + 1 if self._endings and self._best_promise <= promise else 0
        return furthest

    def _step(self, beam: Beam, logits: Logits) -> Iterator[Beam]:
        """Notes how the beam can end here, and gives it longer by each of its likeliest tokens."""
        edges, candidate = self._edges, beam.candidate
        # Penalties bear on what is written, not on the fixed text that follows.
        plain, penalties = Distributions(logits), self._canvas.penalties(candidate.own_ids)
        distribution = Distributions(logits, penalties) if penalties else plain
        ended = {self._note(ending, beam.boost) for ending in self._ways_to_end(beam, plain, distribution) if ending}
        if not (bitmask := edges.going_on(candidate)):
            return
        proposed = self._proposed if candidate.ids == edges.taken_back else {}
        tokens = [*distribution.likeliest(BEAMS, bitmask), *([edges.paying(candidate)] if candidate.owed else proposed)]
        for sample in distribution.samples([*dict.fromkeys(tokens)], self._canvas.params.sampling):
            longer = edges.after(candidate, sample)
            if not longer or self._preview.is_copied_in(edges.text_of(longer.own_ids)):
                continue
            boost = max(proposed[sample.id] - plain.of_text([sample.id]), 0) if sample.id in proposed else 0
            ends_a_line = self._gap.is_middle and b"\n" in edges.text_of(longer.own_ids[len(candidate.samples) :])
            fee = PASSING_FEE if ends_a_line or longer.ids in ended else 0
            yield Beam(longer, beam.boost + boost, max(beam.slack - fee, 0))

    def _ways_to_end(self, beam: Beam, plain: Distributions, penalized: Distributions) -> Iterator[Ending | None]:
        edges, candidate = self._edges, beam.candidate
        yield edges.end_at(candidate, plain.of_text(self._gap.following[:1]))
        bridges = penalized.likeliest(BRIDGES, edges.bridges_from(candidate))
        for bridge in penalized.samples(bridges, self._canvas.params.sampling):
            if beam.promise + bridge.logprob >= self._best_promise - SCORING_MARGIN:
                yield edges.end_across(candidate, bridge)

    def _note(self, ending: Ending, boost: float) -> tuple[int, ...]:
        """Of endings that differ only in their last white space, one is enough. Returns its ids."""
        text, promise = self._edges.text_of(ending.candidate.own_ids).rstrip(), ending.candidate.logprob + boost
        if text not in self._endings or promise > self._endings[text][0]:
            self._endings[text] = promise, ending
        self._best_promise = max(self._best_promise, promise)
        return ending.candidate.ids

    def _kept(self, beams: list[Beam]) -> list[Beam]:
        """The best first. They should differ in their first word, which the following text may yet speak for."""
        beams.sort(key=lambda beam: -beam.rank)
        kin, ranked = Counter[bytes](), []
        for beam in beams:
            if beam.rank >= max(self._best_promise, beams[0].rank - BEAM_MARGIN):
                word = next(filter(None, (self._edges.text_of([one]).strip() for one in beam.candidate.own_ids)), b"")
                ranked.append((beam.rank - KIN_FEE * kin[word], beam))
                kin[word] += 1
        return [beam for _, beam in sorted(ranked, key=lambda one: -one[0])[:BEAMS]]

    def _is_cut_off(self, furthest: Candidate) -> bool:
        """Whether a middle fills all its slots, and is far likelier to go on than to have ended anywhere."""
        is_full = self._gap.is_middle and len(furthest.samples) == len(self._gap.slots)
        return is_full and furthest.may_end and furthest.logprob > self._best_promise + SLACK

    def _score(self) -> Passes[list[tuple[float, Candidate]]]:
        """The most promising endings, each with how likely it makes the whole text."""
        ranked = sorted(self._endings.values(), key=lambda noted: -noted[0])
        endings = [ending for promise, ending in ranked if promise >= self._best_promise - SCORING_MARGIN]
        room = self._canvas.params.positions - len(self._edges.before)
        judged, passes = (None, SCORING_PASSES) if self._gap.is_middle else (JUDGED_TOKENS, 1)
        endings = [Ending(one, rest[:judged][: max(room + 1 - len(one.ids), 0)]) for one, rest in endings]
        scored = [(candidate.logprob, candidate) for candidate, rest in endings if not rest]
        waiting, weight = [ending for ending in endings if ending.rest], PREVIEWED_FIT if self._preview.ids else 1
        for _ in range(passes):
            if not waiting:
                break
            stem = yield from self._prefill.lead_through(self._edges.before)
            asked = [Continuation((*candidate.ids, *rest[:-1]), len(rest)) for candidate, rest in waiting]
            branches, outputs = side_by_side(stem, asked, room, SCORING_ROWS)
            group, waiting = waiting[: len(outputs)], waiting[len(outputs) :]
            sampling = Sampling(scored_ids=[token for _, rest in group for token in rest])
            samples = iter((yield from sampled(branches.pass_(sampling))))
            scored += [(one.logprob + weight * sum(next(samples).logprob for _ in rest), one) for one, rest in group]
        return scored
