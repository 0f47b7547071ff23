"""The spans of a text that a value may be, as a trie of the tokens in which a model would copy them."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby, islice, pairwise
from operator import itemgetter
from typing import NamedTuple, cast

import regex

from lfm2_diffusion.decoding.ranking import Ids, Listed, Node, Trie
from lfm2_diffusion.text.chat import clean
from lfm2_diffusion.text.tokenizer import Tokenizer

MAX_SPAN_TOKENS, MAX_SIZED_TOKENS = 64, 10
BEAM, MAX_ROUNDS = 2, 8  # paths of one search in a round; its rounds
MAX_REPEATS, MAX_TRIED = 4, 32  # places of one value that count; that are tried for it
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


class Passage:
    """The caller's text, word by word. Offsets are into that, while the model reads its clean form."""

    def __init__(self, text: str, tokenizer: Tokenizer) -> None:
        found = list(_WORD.finditer(text))
        spelt = [(clean(f" {one['word']}"), clean(_joint(one["joint"]) + one["word"])) for one in found]
        distinct = list({spelling for pair in spelt for spelling in pair})
        ids = dict(zip(distinct, tokenizer.encode_each(distinct), strict=True))
        self.text, self.words = text, [Span(*one.span("word")) for one in found]
        self.first_ids = [ids[first] for first, _ in spelt]  # by word, as a value begins with it
        self.ids = [token for _, later in spelt for token in ids[later]]  # of all, with their joints
        self.offsets = [*accumulate((len(ids[later]) for _, later in spelt), initial=0)]  # by word, in `ids`

    def __getitem__(self, span: Span) -> str:
        return self.text[span.start : span.stop]

    @cached_property
    def item_starts(self) -> list[int]:
        """The words that a separator comes before."""
        return [place for place, pair in enumerate(pairwise(self.words), 1) if _parts_items(self.text, *pair)]


class Spans(Trie):
    """A path begins at each word, and is numbered as that is. It is read from the passage, and never built."""

    beam, most_rounds = BEAM, MAX_ROUNDS

    def __init__(
        self, passage: Passage, end_ids: Ids, is_item: bool, can_be: Callable[[Span], bool], taken: Collection[Span]
    ) -> None:
        """An item of a list has no separator within it. No span overlaps `taken`."""
        self.end_ids, self._passage, self._can_be, words = end_ids, passage, can_be, passage.words
        ranges = ((bisect_right(words, one.start, key=itemgetter(1)), bisect_left(words, (one.stop,))) for one in taken)
        used = {place for first, stop in ranges for place in range(first, stop)}
        self._barriers = sorted({*used, *(passage.item_starts if is_item else ()), len(words)})  # no path enters these
        self._starts = [
            place
            for place, word in enumerate(words)
            if passage.first_ids[place] and passage[word] not in _NEVER_FIRST and place not in used
        ]
        self._children: dict[tuple[int, int], dict[int, list[int]]] = {}

    def roots(self) -> list[list[int]]:
        return [self._starts] if self._starts else []

    def token(self, path: int, depth: int) -> int | None:
        passage = self._passage
        if depth >= MAX_SPAN_TOKENS or (place := self._place(path, depth)) >= self._stop(path):
            return None
        return first[depth] if depth < len(first := passage.first_ids[path]) else passage.ids[place]

    def children(self, paths: Sequence[int], depth: int) -> dict[int, list[int]]:
        """Kept, as each field asks the same, and a word may come thousands of times."""
        if (key := (paths[0], depth)) not in self._children:
            self._children[key] = super().children(paths, depth)
        return self._children[key]

    def ending_at(self, paths: Sequence[int], depth: int) -> list[int]:
        return [*islice((path for path in paths[:MAX_TRIED] if self._span(path, depth)), MAX_REPEATS)]

    def trusted(self, depth: int) -> int:
        return depth and depth + FIRST_REACH - 1

    def places(self, value: Node) -> list[Span]:
        """Where the text has it."""
        return [*filter(None, (self._span(path, len(value.ids)) for path in value.paths))]

    @cached_property
    def sized(self) -> "SizedSpans":
        ends = ((path, size) for path in self._starts for size in range(1, MAX_SIZED_TOKENS + 1))
        whole = [(path, size, span) for path, size in ends if (span := self._span(path, size))]
        answers = (tuple(cast(int, self.token(path, depth)) for depth in range(size)) for path, size, _ in whole)
        return SizedSpans(tuple(answers), tuple(span for _, _, span in whole))

    def _place(self, path: int, depth: int) -> int:
        """In the passage's ids, counted from the end of the path's first word."""
        return self._passage.offsets[path + 1] + depth - len(self._passage.first_ids[path])

    def _stop(self, path: int) -> int:
        return self._passage.offsets[self._barriers[bisect_right(self._barriers, path)]]

    def _span(self, path: int, depth: int) -> Span | None:
        """That so many of the path's tokens spell, if it can be a value."""
        passage, place = self._passage, self._place(path, depth)
        last = bisect_left(passage.offsets, place) - 1
        if last < path or place > self._stop(path) or passage.offsets[last + 1] != place:
            return None
        span = Span(passage.words[path].start, passage.words[last].stop)
        is_whole = passage[passage.words[last]] not in _NEVER_LAST and any(map(str.isalnum, passage[span]))
        return span if is_whole and self._can_be(span) else None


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
