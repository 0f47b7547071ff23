"""The task of reading some fields from one text."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import NamedTuple

from lfm2_diffusion.backends.passes import SampledToken, Traits
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.decoder import Passes
from lfm2_diffusion.decoding.plan import Task
from lfm2_diffusion.decoding.scheme import Scheme
from lfm2_diffusion.tasks.extract import assignment
from lfm2_diffusion.tasks.extract.fields import Extracted, Item, WantedField
from lfm2_diffusion.tasks.extract.spans import BEAM, MAX_SPAN_TOKENS, Candidate, Passage, Span, SpanSearch
from lfm2_diffusion.tasks.extract.values import Converter, Value
from lfm2_diffusion.tasks.scoring import Baseline, Ids, aside, log_complement, log_sum, total

MAX_ROUNDS = 8  # of one search
MAX_ITEMS = 32  # of a list


class Line(NamedTuple):
    """A field, as the model is asked for it."""

    field: WantedField
    lead: Ids
    options: tuple[Ids, ...]


@dataclass(frozen=True, kw_only=True)
class Form:
    """What the texts of a request share."""

    lines: tuple[Line, ...]
    null_ids: Ids
    end_ids: Ids  # each of them ends a line
    separator_ids: Ids
    blanks: tuple[Ids, ...]
    baseline: Baseline


class Reading(NamedTuple):
    items: Sequence[Item]
    confidence: float
    spans: Sequence[Span] = ()
    doubt: str = ""


@dataclass(frozen=True)
class Extract(Task):
    form: Form
    passage: Passage
    converter: Converter

    @property
    def scored_tokens(self) -> int:
        lines = self.form.lines
        searches = sum(MAX_ITEMS if line.field.is_list else 1 for line in lines)
        fixed = sum(len(ids) for line in lines for ids in (self.form.null_ids, *line.options))
        return searches * MAX_ROUNDS * BEAM * MAX_SPAN_TOKENS + (1 + len(self.form.blanks)) * fixed

    def run(self, scheme: Scheme, canvas: Canvas, traits: Traits) -> Passes[Extracted]:
        form = self.form
        answers = [ids for line in form.lines for ids in (form.null_ids, *line.options)]
        leads = [line.lead for line in form.lines for _ in (form.null_ids, *line.options)]
        usual = iter((yield from form.baseline.scores(scheme, canvas, form.blanks, answers, leads)))
        searches = {line: self._search_for(line) for line in form.lines if not line.options}
        pairs = [(line.lead, search) for line, search in searches.items()]
        scores = iter((yield from self._search(scheme, canvas, pairs, answers, leads)))

        readings: dict[Line, Reading] = {}
        log_odds: list[dict[Span, float]] = []
        for line in form.lines:
            null, usual_nulls = next(scores), next(usual)
            if line.options:
                gains = [next(scores) - null - fmean(next(usual)) + fmean(usual_nulls) for _ in line.options]
                readings[line] = _chosen(line.field, gains)
            else:
                eagerness = fmean(log_complement(one) - one for one in usual_nulls)
                log_odds.append(_by_span(searches[line].found, null + eagerness))
        for line, shares in zip(searches, assignment.probabilities(log_odds), strict=True):
            value, confidence = self._likeliest(line, shares)
            values = [value] if value else []
            if value and line.field.is_list:
                first = max(
                    searches[line].found, key=lambda one: (any(map(value.span.overlaps, one.spans)), one.logprob)
                )
                confidence *= yield from self._add_items(scheme, canvas, line, first, values)
            readings[line] = _reading(values, confidence)
        canvas.reveal(0, SampledToken(canvas.params.special.eos_token_id, 0.0))
        return _result({line.field: readings[line] for line in form.lines})

    def _search_for(self, line: Line, taken: Sequence[Span] = ()) -> SpanSearch:
        separator_id = self.form.separator_ids[0] if line.field.is_list else None
        can_be = partial(self.converter.can_be, line.field.kind)
        return SpanSearch(self.passage, self.form.end_ids, separator_id, can_be, taken)

    def _search(
        self,
        scheme: Scheme,
        canvas: Canvas,
        searches: Sequence[tuple[Ids, SpanSearch]],
        answers: Sequence[Ids] = (),
        leads: Sequence[Ids] = (),
    ) -> Passes[list[float]]:
        """Runs the searches side by side, each after its lead. Returns the scores of `answers`, which go along."""
        scores = []
        for turn in range(MAX_ROUNDS):
            probes = [(lead, search, probe) for lead, search in searches for probe in search.probes()]
            asked = [] if turn else list(zip(leads, answers, strict=True))
            places = []
            for lead, _, probe in probes:
                # Any last token gives the row behind the path. With this one, a first probe is among the answers.
                branch = (*lead, *probe.ids[: probe.known]), (*probe.ids[probe.known :], *self.form.null_ids[:1])
                places.append(asked.index(branch) if branch in asked else len(asked))
                asked += [branch] * (places[-1] == len(asked))
            if not asked:
                break
            listing = aside(
                canvas,
                canvas.params.prompt.ids,
                {token for _, search, probe in probes for token in search.wanted_ids(probe)},
            )
            scored = yield from scheme.score(listing, [ids for _, ids in asked], [lead for lead, _ in asked])
            scores += [total(samples) for samples in scored[: 0 if turn else len(answers)]]
            for place, (_, search, probe) in zip(places, probes, strict=True):
                search.record(probe, [dict(sample.alternatives) for sample in scored[place]])
        return scores

    def _likeliest(self, line: Line, shares: Mapping[Span, float]) -> tuple[Value | None, float]:
        """With its probability. Null wins unless the likeliest value and its variants together have over half."""
        values = {span: self.converter.value(line.field.kind, span) for span in shares}
        by_value: dict[object, float] = defaultdict(float)
        for span, share in shares.items():
            by_value[values[span].value] += share
        if best := max(shares, key=lambda span: (by_value[values[span].value], shares[span]), default=None):
            alike = [span for span in shares if values[span].value == values[best].value]
            if (
                sum(share for span, share in shares.items() if line.field.is_list or any(map(span.overlaps, alike)))
                > 0.5
            ):
                return values[best], sum(shares.values()) if line.field.is_list else by_value[values[best].value]
        return None, 1 - sum(shares.values())

    def _add_items(
        self, scheme: Scheme, canvas: Canvas, line: Line, last: Candidate, values: list[Value]
    ) -> Passes[float]:
        """Goes on with a list while the model would. Returns the probability of those steps."""
        lead, taken, confidence = line.lead, [*last.spans, values[0].span], 1.0
        while len(values) < MAX_ITEMS and last.goes_on > 0.1:
            lead += last.ids + self.form.separator_ids
            if len(lead) + MAX_SPAN_TOKENS > canvas.params.positions - canvas.offset:
                return 0.0
            yield from self._search(scheme, canvas, [(lead, search := self._search_for(line, taken))])
            mass = math.exp(log_sum(one.logprob for one in search.found))
            if (more := last.goes_on * mass / (last.goes_on * mass + 1 - last.goes_on + 1e-9)) <= 0.5:
                return confidence * (1 - more)
            last = max(search.found, key=lambda one: one.logprob)
            values.append(self.converter.value(line.field.kind, last.spans[0]))
            taken, confidence = [*taken, *last.spans, values[-1].span], confidence * more
        return confidence * (1 - last.goes_on)


def _by_span(found: Iterable[Candidate], against: float) -> dict[Span, float]:
    """Log-odds. A value that the text has several times is spread over them, so that two fields can both have it."""
    return {span: one.logprob - against - math.log(len(one.spans)) for one in found for span in one.spans}


def _chosen(field: WantedField, gains: Sequence[float]) -> Reading:
    """From each option's odds against null. Before the text is read, null is as likely as all of them together."""
    null = math.log(len(gains))
    if field.is_list:
        shares = [math.exp(gain - log_sum([gain, null])) for gain in gains]
        items = [option for option, share in zip(field.options, shares, strict=True) if share > 0.5]
        return Reading(items, math.prod(max(share, 1 - share) for share in shares))
    whole = log_sum([null, *gains])
    if log_sum(gains) <= null:
        return Reading([], math.exp(null - whole))
    return Reading([field.options[gains.index(max(gains))]], math.exp(max(gains) - whole))


def _reading(values: Sequence[Value], confidence: float) -> Reading:
    ordered = sorted(values, key=lambda one: one.span)
    doubt = next((one.doubt for one in ordered if one.doubt), "")
    return Reading([one.value for one in ordered], confidence, [one.span for one in ordered], doubt)


def _result(readings: Mapping[WantedField, Reading]) -> Extracted:
    result = Extracted(values={}, spans={}, confidence={})
    for field, (items, confidence, spans, doubt) in readings.items():
        result["values"][field.name] = None if not items else list(items) if field.is_list else items[0]
        result["spans"][field.name] = [(span.start, span.stop) for span in spans]
        result["confidence"][field.name] = round(min(max(confidence, 0.0), 1.0), 4)
        if doubt:
            result.setdefault("ambiguous", {})[field.name] = doubt
    return result
