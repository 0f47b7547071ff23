"""The spans of a text that a model would write as a value, found best first. This file runs no pass itself."""

import heapq
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import count, islice
from typing import NamedTuple

import regex

from lfm2_diffusion.tasks.scoring import IMPOSSIBLE, log_sum
from lfm2_diffusion.text.chat import clean
from lfm2_diffusion.text.tokenizer import Tokenizer

MAX_SPAN_TOKENS = 64
BEAM = 2  # paths of one search in a round
MARGIN = 2.5  # nats: a path that is so far behind the best span is dropped
MAX_REPEATS = 4  # places of one value that count
FIRST_REACH = 3  # tokens that a path copies ahead on trust, besides as many as it has

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
# A span never begins or ends within a word or a number. Marks between two words are the joint of the second.
_WORD = regex.compile(
    rf"(?V1)(?P<joint>\s+|(?<=\w)[^\w\s{_UNSPACED}\u3000-\u303f\uff00-\uffef]+(?=\w))?\ufeff?"
    rf"(?P<word>(?=[{_UNSPACED}])\X|(?:[\w--[{_UNSPACED}]]|(?<=\d)[.,:](?=\d))+|(?=\S)\X)"
)
_BETWEEN_ITEMS = regex.compile(r"(?<!\d),|,(?!\d)|[;\n、]")
_YEAR_AFTER_DAY = regex.compile(r"(?<=\b\d\d?), \d{4}\b")
_NEVER_FIRST, _NEVER_LAST = frozenset(".,;:!?)]}、。"), frozenset(",;:([{、")


class Span(NamedTuple):
    """In code points of the caller's text, half-open."""

    start: int
    stop: int

    def overlaps(self, other: "Span") -> bool:
        return self.start < other.stop and other.start < self.stop


class Word(NamedTuple):
    span: Span
    first_ids: Sequence[int]  # as a value begins with it
    ids: Sequence[int]  # with its joint, as a value goes on with it


class Path(NamedTuple):
    """The text from one word on, as the model would copy it."""

    ids: tuple[int, ...]
    spans: Mapping[int, Span]  # by how many of the ids spell it


class Passage:
    """The caller's text, word by word. Offsets are into that, while the model reads its clean form."""

    def __init__(self, text: str, tokenizer: Tokenizer) -> None:
        found = list(_WORD.finditer(text))
        spelt = [(clean(f" {one['word']}"), clean(_joint(one["joint"]) + one["word"])) for one in found]
        distinct = list({spelling for pair in spelt for spelling in pair})
        ids = dict(zip(distinct, tokenizer.encode_each(distinct), strict=True))
        self.text = text
        self.words = [
            Word(Span(*one.span("word")), ids[first], ids[later])
            for one, (first, later) in zip(found, spelt, strict=True)
        ]

    def __getitem__(self, span: Span) -> str:
        return self.text[span.start : span.stop]

    def starts(self, taken: Collection[Span]) -> list[int]:
        return [
            place
            for place, word in enumerate(self.words)
            if word.first_ids and self[word.span] not in _NEVER_FIRST and not any(map(word.span.overlaps, taken))
        ]

    def path(self, start: int, taken: Collection[Span], is_item: bool) -> Path:
        ids, spans = list[int](), dict[int, Span]()
        for place, word in enumerate(self.words[start : start + MAX_SPAN_TOKENS]):
            more = word.ids if place else word.first_ids
            if len(ids) + len(more) > MAX_SPAN_TOKENS or any(map(word.span.overlaps, taken)):
                break
            if is_item and place and _parts_items(self.text, self.words[start + place - 1].span, word.span):
                break
            ids += more
            span = Span(self.words[start].span.start, word.span.stop)
            if self[word.span] not in _NEVER_LAST and any(map(str.isalnum, self[span])):
                spans[len(ids)] = span
        return Path(tuple(ids), spans)


class Probe(NamedTuple):
    """A request for the model's distribution after `ids[:known]`, and after each longer start of `ids`."""

    ids: tuple[int, ...]
    known: int
    logprob: float  # of `ids[:known]`
    starts: Sequence[int]  # the words from which the text reads so


class Candidate(NamedTuple):
    logprob: float  # of writing the span, and ending there
    spans: Sequence[Span]  # where the text has it
    ids: tuple[int, ...]
    goes_on: float  # the probability that another item follows it


class SpanSearch:
    def __init__(
        self,
        passage: Passage,
        end_ids: Sequence[int],
        separator_id: int | None,
        can_be: Callable[[Span], bool],
        taken: Collection[Span],
    ) -> None:
        """With a separator it looks for an item of a list, which has none within it. No span overlaps `taken`."""
        self.found: list[Candidate] = []
        self._passage, self._separator_id, self._can_be, self._taken = passage, separator_id, can_be, taken
        self._end_ids = [*end_ids, *([] if separator_id is None else [separator_id])]
        self._paths: dict[int, Path] = {}
        self._order = count()
        self._frontier = [(0.0, next(self._order), 0, passage.starts(taken))]

    def probes(self) -> list[Probe]:
        """For the next round. None once no path is left that could matter."""
        floor = max((one.logprob for one in self.found), default=-math.inf) - MARGIN
        probes: list[Probe] = []
        while self._frontier and len(probes) < BEAM and -self._frontier[0][0] > floor:
            cost, _, known, starts = heapq.heappop(self._frontier)
            ids = self._path(starts[0]).ids[: 2 * known + FIRST_REACH - 1] if known else ()
            if len(ids) >= known:
                probes.append(Probe(ids, known, -cost, starts))
        return probes

    def wanted_ids(self, probe: Probe) -> set[int]:
        """Those whose log-probabilities `record` needs."""
        wanted, starts = set(self._end_ids), probe.starts
        for depth in range(probe.known, len(probe.ids) + 1):
            wanted.update(branches := self._branches(starts, depth))
            starts = branches[probe.ids[depth]] if depth < len(probe.ids) else ()
        return wanted

    def record(self, probe: Probe, rows: Iterable[Mapping[int, float]]) -> None:
        logprob, starts = probe.logprob, probe.starts
        for depth, row in enumerate(rows, probe.known):
            spans = (self._path(start).spans.get(depth) for start in starts if depth)
            if places := [*islice(filter(self._can_be, filter(None, spans)), MAX_REPEATS)]:
                ending = max(log_sum(row[token] for token in self._end_ids), IMPOSSIBLE)
                goes_on = 0.0 if self._separator_id is None else math.exp(row[self._separator_id] - ending)
                self.found.append(Candidate(logprob + ending, places, probe.ids[:depth], goes_on))
            branches = self._branches(starts, depth)
            followed = probe.ids[depth] if depth < len(probe.ids) else None
            for token, others in branches.items():
                if token != followed:
                    heapq.heappush(self._frontier, (-logprob - row[token], next(self._order), depth + 1, others))
            if followed is not None:
                logprob, starts = logprob + row[followed], branches[followed]

    def _branches(self, starts: Iterable[int], depth: int) -> dict[int, list[int]]:
        branches: dict[int, list[int]] = {}
        for start in starts:
            ids = self._path(start).ids if depth else self._passage.words[start].first_ids
            if depth < len(ids):
                branches.setdefault(ids[depth], []).append(start)
        return branches

    def _path(self, start: int) -> Path:
        if start not in self._paths:
            self._paths[start] = self._passage.path(start, self._taken, self._separator_id is not None)
        return self._paths[start]


def _parts_items(text: str, last: Span, span: Span) -> bool:
    """The comma before a year is a date's."""
    return bool(_BETWEEN_ITEMS.search(text, last.stop, span.stop)) and not _YEAR_AFTER_DAY.match(text, last.stop)


def _joint(written: str | None) -> str:
    """A value is on one line."""
    return " " if written and written.isspace() else written or ""
