"""The spans of a text that a value may be, as a trie of the tokens in which a model would copy them."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from typing import NamedTuple

import regex

from lfm2_diffusion.decoding.ranking import Ids, Listed, Node, Trie
from lfm2_diffusion.text.chat import clean
from lfm2_diffusion.text.tokenizer import Tokenizer

MAX_SPAN_TOKENS, MAX_SIZED_TOKENS = 64, 10
BEAM, MAX_ROUNDS = 2, 8  # paths of one search in a round; its rounds
MAX_REPEATS = 4  # places of one value that count
FIRST_REACH = 3  # tokens that a path copies ahead on trust, besides as many as it has

UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_LETTER = rf"[\w--[{UNSPACED}]]"
# A span never cuts a number, or a word with its hyphens. Other marks between two words are the joint of the second.
_WORD = regex.compile(
    rf"(?V1)(?P<joint>\s+|(?<=\w)[^\w\s{UNSPACED}\u3000-\u303f\uff00-\uffef]+(?=\w))?\ufeff?"
    rf"(?P<word>(?=[{UNSPACED}])\X|(?:{_LETTER}|(?<=\d)[.,:/](?=\d)|(?<={_LETTER})[-\u2010\u2011](?={_LETTER}))+|(?=\S)\X)"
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


class Value(NamedTuple):
    value: str | int | float
    span: Span
    doubt: str = ""  # why a number or a date was kept as text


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


class Spans(Trie):
    """A path begins at each word."""

    beam, most_rounds = BEAM, MAX_ROUNDS

    def __init__(
        self, passage: Passage, end_ids: Ids, is_item: bool, can_be: Callable[[Span], bool], taken: Collection[Span]
    ) -> None:
        """An item of a list has no separator within it. No span overlaps `taken`."""
        self.end_ids, self._passage, self._is_item, self._can_be, self._taken = end_ids, passage, is_item, can_be, taken
        self._paths: dict[int, Path] = {}

    def roots(self) -> list[list[int]]:
        return [starts] if (starts := self._passage.starts(self._taken)) else []

    def token(self, path: int, depth: int) -> int | None:
        ids = self._path(path).ids if depth else self._passage.words[path].first_ids
        return ids[depth] if depth < len(ids) else None

    def ending_at(self, paths: Sequence[int], depth: int) -> list[int]:
        ended = (path for path in paths if depth and (span := self._path(path).spans.get(depth)) and self._can_be(span))
        return [*islice(ended, MAX_REPEATS)]

    def trusted(self, depth: int) -> int:
        return depth and depth + FIRST_REACH - 1

    def places(self, value: Node) -> list[Span]:
        """Where the text has it."""
        return [self._path(path).spans[len(value.ids)] for path in value.paths]

    def sized(self) -> "SizedSpans":
        [starts] = self.roots() or [[]]
        ends = ((self._path(start), size) for start in starts for size in range(1, MAX_SIZED_TOKENS + 1))
        whole = [
            (path.ids[:size], span) for path, size in ends if (span := path.spans.get(size)) and self._can_be(span)
        ]
        return SizedSpans(tuple(ids for ids, _ in whole), tuple(span for _, span in whole))

    def _path(self, start: int) -> Path:
        if start not in self._paths:
            self._paths[start] = self._passage.path(start, self._taken, self._is_item)
        return self._paths[start]


@dataclass(frozen=True)
class SizedSpans(Listed):
    """For a model that cannot tell where a value ends, and so is shown each length in turn. A path is one span."""

    beam, most_rounds = BEAM, MAX_ROUNDS

    spans: tuple[Span, ...]

    def roots(self) -> Iterable[list[int]]:
        by_size = sorted(range(len(self.answers)), key=self.length)
        return ([*paths] for _, paths in groupby(by_size, self.length))

    def places(self, value: Node) -> list[Span]:
        return [self.spans[path] for path in value.paths[:MAX_REPEATS]]


def _parts_items(text: str, last: Span, span: Span) -> bool:
    """The comma before a year is a date's."""
    return bool(_BETWEEN_ITEMS.search(text, last.stop, span.stop)) and not _YEAR_AFTER_DAY.match(text, last.stop)


def _joint(written: str | None) -> str:
    """A value is on one line."""
    return " " if written and written.isspace() else written or ""
