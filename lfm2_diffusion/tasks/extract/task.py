"""The task of reading some fields from one text."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from statistics import fmean
from typing import NamedTuple, cast

from lfm2_diffusion.backends.passes import Traits
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.decoder import Passes
from lfm2_diffusion.decoding.distributions import log_complement, log_sum
from lfm2_diffusion.decoding.params import DecodeParams
from lfm2_diffusion.decoding.ranking import Ids, Node, Question, Ranking, Scorer, rank, search
from lfm2_diffusion.decoding.scheme import Scheme
from lfm2_diffusion.tasks.calibration import Calibrated, Calibration, Prior
from lfm2_diffusion.tasks.extract import assignment
from lfm2_diffusion.tasks.extract.fields import Extracted, Item, Scalar, WantedField
from lfm2_diffusion.tasks.extract.spans import (
    BEAM,
    MAX_ROUNDS,
    MAX_SPAN_TOKENS,
    Passage,
    SizedSpans,
    Span,
    Spans,
    Value,
)
from lfm2_diffusion.tasks.extract.values import Converter
from lfm2_diffusion.text.tokenizer import Tokenizer

MARGIN = 2.5  # nats: a path that is so far behind the best span, or behind null, is dropped
MAX_ITEMS = 32  # of a list
USUAL_GOING_ON = 0.7  # the probability of another item, where the model has not been asked for it


class Line(NamedTuple):
    """A field, as the model is asked for it."""

    field: WantedField
    listed: Question  # after the line's lead: null, and then any options

    def search(self, spans: Spans, lead: Ids) -> Question:
        return Question(spans if self.listed.closing is None else spans.sized, lead, self.listed.closing, MARGIN)


class Candidate(NamedTuple):
    logprob: float  # of writing the span, and ending there
    spans: Sequence[Span]  # where the text has it
    ids: Ids
    goes_on: float  # the probability that another item follows it


@dataclass(frozen=True, kw_only=True)
class Form:
    """What the texts of a request share."""

    fields: Sequence[WantedField]  # in the caller's order
    lines: tuple[Line, ...]  # by name, so that the caller's order decides nothing
    odds: float  # nats for a span against null
    longest: int  # tokens of a line
    end_ids: Ids  # each of them ends a line
    separator_ids: Ids  # as the model is shown it between items
    joining_ids: Ids  # each of them leads to another item
    calibration: Calibration

    @property
    def scored_tokens(self) -> int:
        return sum(MAX_ITEMS if line.field.is_list else 1 for line in self.lines) * MAX_ROUNDS * BEAM * MAX_SPAN_TOKENS


class Reading(NamedTuple):
    items: Sequence[Item]
    confidence: float
    spans: Sequence[Span] = ()
    doubt: str = ""


@dataclass(frozen=True)
class Extract(Calibrated[Extracted]):
    form: Form
    text: str
    locale: str | None
    tokenizer: Tokenizer

    def run(self, scheme: Scheme, canvas: Canvas, traits: Traits) -> Passes[Extracted]:
        """The text is taken apart only now, so a request of many texts holds few of them so."""
        reader = Reader(self.form, Passage(self.text, self.tokenizer), Converter(self.text, self.locale))
        result = yield from reader.read(scheme, canvas.params)
        canvas.end()
        return result


@dataclass(frozen=True)
class Reader:
    form: Form
    passage: Passage
    converter: Converter

    def read(self, scheme: Scheme, params: DecodeParams) -> Passes[Extracted]:
        form, spans_of = self.form, cache(self._spans)  # fields of one type share their spans
        by_line = yield from form.calibration.priors(scheme, params)
        priors = {line.field: own for line, own in zip(form.lines, by_line, strict=True)}
        scorer, copied = scheme.scorer(params), [line for line in form.lines if not line.field.options]
        listed = {line.field: Ranking(line.listed) for line in form.lines}

        def against(field: WantedField) -> float:
            """The log-probability at which a span is as likely as null, once null has been scored."""
            eagerness = fmean(log_complement(one) - one for one in priors[field][0].by_text)
            return max((null.score for null in listed[field].whole), default=-math.inf) + eagerness - form.odds

        def search_of(line: Line) -> Ranking:
            question = line.search(spans_of(line.field.kind, line.field.is_list), line.listed.lead)
            return Ranking(question, floor=lambda: against(line.field) - MARGIN)

        searches = [*map(search_of, copied)]
        yield from search(scorer, [*listed.values(), *searches])
        found = [*map(self._candidates, searches)]

        readings = {field: _chosen(field, ranking, priors[field]) for field, ranking in listed.items() if field.options}
        log_odds = [self._by_span(own, against(line.field)) for line, own in zip(copied, found, strict=True)]
        likeliest = [*map(self._likeliest, copied, assignment.probabilities(log_odds))]
        placed = self._placed([line.field for line in copied], [places for places, _ in likeliest])
        for line, candidates, value, (_, confidence) in zip(copied, found, placed, likeliest, strict=True):
            values = [value] if value else []
            if value and line.field.is_list:
                first = max(candidates, key=lambda one: (any(map(value.span.overlaps, one.spans)), one.logprob))
                confidence *= yield from self._add_items(scorer, params, line, first, values)
            readings[line.field] = _reading(values, confidence)
        return _result({field: readings[field] for field in form.fields})

    def _spans(self, kind: Scalar, is_list: bool, taken: Sequence[Span] = ()) -> Spans:
        end_ids = self.form.end_ids + self.form.joining_ids * is_list
        return Spans(self.passage, end_ids, is_list, partial(self.converter.can_be, kind), taken)

    def _candidates(self, ranking: Ranking) -> list[Candidate]:
        def goes_on(node: Node) -> float:
            if not node.ends.keys() >= {*self.form.joining_ids}:
                return USUAL_GOING_ON
            joining = log_sum(map(node.ends.__getitem__, self.form.joining_ids))
            return math.exp(min(joining + sum(node.logprobs) - node.score, 0))

        spans = cast(Spans | SizedSpans, ranking.question.answers)
        return [Candidate(node.score, spans.places(node), node.ids, goes_on(node)) for node in ranking.whole]

    def _by_span(self, found: Iterable[Candidate], against: float) -> dict[Span, float]:
        """Log-odds. A value that the text has several times is spread over them, so two fields can both have it."""
        parts = defaultdict[Span, list[float]](list)
        for one in found:
            for span in one.spans:
                parts[self.converter.whole(span)].append(one.logprob - against - math.log(len(one.spans)))
        return {span: log_sum(own) for span, own in parts.items()}

    def _likeliest(self, line: Line, shares: Mapping[Span, float]) -> tuple[list[Value], float]:
        """The places of the likeliest value, and its probability. Null wins unless it and its variants have half."""
        values = {span: self.converter.value(line.field.kind, span) for span in sorted(shares)}
        by_value: dict[object, float] = defaultdict(float)
        for span, share in shares.items():
            by_value[values[span].value] += share
        if by_value:
            best, whole = max(by_value, key=by_value.__getitem__), sum(shares.values())
            alike = [span for span in values if values[span].value == best]
            variants = sum(share for span, share in shares.items() if any(map(span.overlaps, alike)))
            if (whole if line.field.is_list else variants) > 0.5:
                return [values[span] for span in alike], whole if line.field.is_list else by_value[best]
        return [], 1.0 - sum(shares.values())

    def _placed(self, fields: Sequence[WantedField], places: Sequence[Sequence[Value]]) -> list[Value | None]:
        """Of a value's places, a field takes the one nearest to its own name, and another field's only if it must."""
        choices = []
        for number, (field, values) in enumerate(zip(fields, places, strict=True)):
            words = "|".join(re.findall(r"[^\W_]{3,}", field.name)) if len(values) > 1 and not field.is_list else ""
            named = [Span(*one.span()) for one in re.finditer(words or "$^", self.passage.text, re.IGNORECASE)]
            for value in values:
                gaps = (max(name.start - value.span.stop, value.span.start - name.stop) for name in named)
                choices.append((min(gaps, default=math.inf), value.span, number, value))
        chosen: dict[int, Value] = {}
        for _, span, number, value in sorted(choices, key=lambda choice: choice[:3]):
            if number not in chosen and all(span != other.span for other in chosen.values()):
                chosen[number] = value
        return [chosen.get(number, values[0]) if values else None for number, values in enumerate(places)]

    def _add_items(
        self, scorer: Scorer, params: DecodeParams, line: Line, last: Candidate, values: list[Value]
    ) -> Passes[float]:
        """Goes on with a list while the model would. Returns the probability of those steps."""
        lead, confidence = line.listed.lead, 1.0
        while len(values) < MAX_ITEMS and last.goes_on > 0.1:
            lead += last.ids + self.form.separator_ids
            if len(lead) + MAX_SPAN_TOKENS > params.positions - len(params.prompt.ids):
                return 0.0
            rest = self._spans(line.field.kind, True, [value.span for value in values])
            [ranking] = yield from rank(scorer, [line.search(rest, lead)])
            found = self._candidates(ranking)
            mass = math.exp(log_sum(one.logprob for one in found))
            if (more := last.goes_on * mass / (last.goes_on * mass + 1 - last.goes_on + 1e-9)) <= 0.5:
                return confidence * (1 - more)
            last = max(found, key=lambda one: one.logprob)
            span = min(last.spans, key=lambda span: (span < values[-1].span, span))
            values.append(self.converter.value(line.field.kind, span))
            confidence *= more
        return confidence * (1 - last.goes_on)


def _chosen(field: WantedField, ranking: Ranking, priors: Sequence[Prior]) -> Reading:
    """From each option's odds against null. Before the text is read, null is as likely as all of them together."""
    first, *rest = (node.score - fmean(prior.by_text) for node, prior in zip(ranking.by_path(), priors, strict=True))
    gains, null = [gain - first for gain in rest], math.log(len(rest))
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
