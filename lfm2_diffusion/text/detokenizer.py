"""From a partly masked canvas to text: what each slot shows, how much is settled, and where the answer ends."""

import codecs
import re
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Literal, NamedTuple, cast

from lfm2_diffusion.text.tokenizer import PARTIAL, Tokenizer

# end: strip the end. spaces: also the start, but for an indent.
# tidy: also drop an echoed "Answer:" in front and an ellipsis behind.
Trim = Literal["none", "end", "spaces", "tidy"]
FinishReason = Literal["stop", "length"]

_ECHO = re.compile(r"(?:\[answer\]:?|answer[:\n])\s*", re.IGNORECASE)
_ECHO_SPELLINGS = ("[answer]:", "answer:")
_LEAD = re.compile(r"(?:\s*\n)?(?=[ \t]{2,}\S|\t\S)|\s*")
# What is left of a marker when the tokens behind it were revealed first, and left it too few slots.
_REMNANTS = {"[/Answer]": ("[/Answer", "\nAnswer]", "[/[/Answer", "\n[/\n")}
_THOUGHT_TAGS = re.compile(r"\A\s*(?:<think>|<\|channel>\w*)|(?:</think>|<channel\|>)\s*\Z")
PADDING_RUN = 3  # so many end ids in a row are no stray ones


@dataclass(frozen=True)
class Detokenized:
    tokens: tuple[str | None, ...]  # by slot; once finished, cut so that they join to `text`
    text: str  # no later canvas takes any of it back
    completion_tokens: int  # so many `tokens` are final
    finish_reason: FinishReason | None
    reasoning: str = ""
    reasoning_tokens: int = 0  # so many of the final `tokens` are a thought, and come before those of `text`


class Thought(NamedTuple):
    """The tags of one that may begin the answer."""

    start_id: int
    end_id: int
    is_open: bool  # the prompt has begun it


@dataclass(frozen=True, kw_only=True)
class StoppingCriteria:
    """What ends an answer. It counts only where nothing to its left is masked."""

    ids: frozenset[int] = frozenset()
    padding: frozenset[int] = frozenset()  # those of `ids` that also stray into text, and so count only in a run
    markers: tuple[str, ...] = ()  # the model's own ways to end, as text
    stops: tuple[str, ...] = ()  # the caller's
    when_full: bool = True  # no mask is left
    is_whole: bool = False  # and then the text has its whole length, and has not run out of room
    trim: Trim = "none"
    fixed: range = range(0)  # from the first fixed slot to the last: no text ends the answer there, and none is trimmed
    gaps: tuple[range, ...] = ()  # a marker ends only the gap that it is in
    min_tokens: int = 0  # slots, within which no text ends the answer
    thought: Thought | None = None  # only an end id counts within it
    closing: str = ""  # a grammar ends in it, but it is no part of the answer
    healed: int = 0  # characters at the start of the first slot that are the prompt's

    @property
    def markers_and_remnants(self) -> tuple[str, ...]:
        return tuple(spelling for marker in self.markers for spelling in (marker, *_REMNANTS.get(marker, ())))

    def first_end(self, ids: Sequence[int | None], slots: range) -> int | None:
        part = ids[slots.start : slots.stop]
        if self.ids.isdisjoint(part):
            return None
        ends = (slot for slot, token in enumerate(part, slots.start) if token in self.ids)
        runs = (
            slot
            for slot in ends
            if ids[slot] not in self.padding or self.ids.issuperset(ids[slot : slot + PADDING_RUN])
        )
        return next(runs, None)


def stripped(text: str) -> str:
    """Without the white space around it, but for an indent."""
    return _LEAD.sub("", text.removeprefix("\ufeff").rstrip(), count=1)


def used_length(slots: Sequence[object]) -> int:
    """All entries from here on are None. It is found quickly, so that loops can leave out most of a canvas's room."""
    stop = len(slots)
    while stop > 64 and slots[stop // 2 : stop].count(None) == stop - stop // 2:
        stop //= 2
    return stop


def slot_texts(tokenizer: Tokenizer, ids: Sequence[int | None]) -> list[str | None]:
    """None for a mask. A character that is split over slots shows in its last one, once all of them are revealed."""
    room, ids = [None] * (len(ids) - (used := used_length(ids))), ids[:used]
    texts = list(map(tokenizer.whole_texts.__getitem__, ids))
    if PARTIAL not in texts:
        return texts + room
    decoder = codecs.getincrementaldecoder("utf-8")("ignore")
    for slot, token in enumerate(ids):
        if token is None:
            decoder.reset()
        else:
            texts[slot] = decoder.decode(tokenizer.token_bytes(token))
    return texts + room


def detokenize(tokenizer: Tokenizer, ids: Sequence[int | None], stopping: StoppingCriteria) -> Detokenized:
    if not (tags := stopping.thought) or not (tags.is_open or ids[0] == tags.start_id):
        return _answer(tokenizer, ids, stopping)
    size = ids.index(tags.end_id) + 1 if tags.end_id in ids else 0
    is_closed = size and None not in ids[:size] and stopping.first_end(ids, range(size)) is None
    while is_closed and size < len(ids) and set(tokenizer.whole_texts[ids[size]] or " ") == {"\n"}:
        size += 1  # the line breaks after it are no part of the answer
    within = StoppingCriteria(ids=stopping.ids, padding=stopping.padding, when_full=stopping.when_full)
    thought = _answer(tokenizer, ids[:size] if is_closed else ids, within)
    reasoning = _THOUGHT_TAGS.sub("", thought.text).strip()
    if not is_closed:
        return replace(thought, text="", reasoning=reasoning, reasoning_tokens=thought.completion_tokens)
    fixed, *gaps = (
        range(max(one.start - size, 0), max(one.stop - size, 0)) for one in (stopping.fixed, *stopping.gaps)
    )
    rest = replace(stopping, fixed=fixed, gaps=tuple(gaps), min_tokens=max(stopping.min_tokens - size, 0))
    answer = _answer(tokenizer, ids[size:], rest)
    tokens, count = thought.tokens + answer.tokens, size + answer.completion_tokens
    return Detokenized(tokens, answer.text, count, answer.finish_reason, reasoning, size)


def _answer(tokenizer: Tokenizer, ids: Sequence[int | None], stopping: StoppingCriteria) -> Detokenized:
    """Runs after every pass of every answer, so it leaves the loops over slots to the interpreter's own C."""
    tokens = slot_texts(tokenizer, ids)
    if stopping.healed:
        tokens[0] = (tokens[0] or "")[stopping.healed :]
    pieces = _settled_pieces(tokens, ids, stopping)
    raw, settled = "".join(pieces), len(pieces)
    offsets = list(accumulate(map(len, pieces), initial=0))  # where each piece begins, and where the last one ends
    fixed_start, fixed_stop, earliest_end = (
        offsets[min(slot, settled)] for slot in (stopping.fixed.start, stopping.fixed.stop, stopping.min_tokens)
    )

    reason, cut = _finish(raw, max(fixed_stop, earliest_end), ids[settled : settled + 1], stopping)
    start, stop = _trimmed(raw[:cut], stopping.trim, finished=reason is not None)
    if fixed_start < fixed_stop:  # none of that is trimmed
        start, stop = min(start, fixed_start) if stop else fixed_start, max(stop, fixed_stop)
    count = settled if cut is None else bisect_left(offsets, stop, hi=settled)
    if reason:
        tokens = [*_within(pieces, offsets, start, stop), *[""] * (len(ids) - settled)]
    else:
        count -= offsets[count] > stop  # the end of that slot may yet be cut off
        lead = bisect_left(offsets, start, hi=count)
        tokens[:count] = _within(pieces[:lead], offsets, start, stop) + pieces[lead:count]
    return Detokenized(tuple(tokens), raw[start:stop], count, reason)


def marker_parts(texts: Sequence[str | None], slots: Iterable[int], spelling: Sequence[str]) -> list[int]:
    """Those of `slots` whose text is a piece of the marker's `spelling`, with only its other pieces or masks around."""

    def fits(start: int) -> bool:
        around = zip(texts[start : start + len(spelling)], spelling, strict=False)
        return start >= 0 and all(text is None or text.strip() == piece for text, piece in around)

    return [slot for slot in slots if texts[slot] and any(fits(slot - place) for place in range(len(spelling)))]


def _within(pieces: Sequence[str], offsets: Iterable[int], start: int, stop: int) -> list[str]:
    """Each piece's part of that span of their text."""
    return [piece[max(start - at, 0) : max(stop - at, 0)] for piece, at in zip(pieces, offsets, strict=False)]


def _settled_pieces(tokens: list[str | None], ids: Sequence[int | None], stopping: StoppingCriteria) -> list[str]:
    """The texts of the slots before the first mask or end token."""
    settled = ids.index(None) if None in ids else len(ids)
    if (end := stopping.first_end(ids, range(settled))) is not None:
        settled = end
    pieces = cast(list[str], tokens[:settled])
    for gap in stopping.gaps if stopping.markers else ():
        if gap.stop < stopping.fixed.stop:
            within = slice(gap.start, gap.stop)
            pieces[within] = _before_marker(pieces[within], stopping.markers, whole=gap.stop <= settled)
    return pieces


def _finish(
    raw: str, open_from: int, following: Sequence[int | None], stopping: StoppingCriteria
) -> tuple[FinishReason | None, int | None]:
    """Why the settled text is over, if it is, and where it is cut. `following` has the next slot, if there is one."""
    tail, endings = raw[open_from:], stopping.markers_and_remnants + stopping.stops
    if (at := _first_match(tail, endings)) is not None:
        return "stop", open_from + at
    has_end_token = bool(following) and following[0] is not None
    if has_end_token and stopping.closing and raw.endswith(stopping.closing):
        return "stop", len(raw) - len(stopping.closing)
    if has_end_token or (not following and stopping.when_full):
        # Either may come inside the model's marker. One character of it is too little to tell.
        if (begun := _begun_match(tail, stopping.markers)) > 1:
            return "stop", len(raw) - begun
        return "stop" if has_end_token or stopping.is_whole else "length", None
    return None, len(raw) - _begun_match(tail, (*endings, f"{stopping.closing} "))  # a whole closing is held back too


def _before_marker(pieces: list[str], markers: Sequence[str], whole: bool) -> list[str]:
    """A gap's pieces, emptied from where the model begins to end its answer."""
    text, spellings = "".join(pieces), [*markers, *("\n" + marker for marker in markers)]
    if (stop := _first_match(text, spellings)) is None:
        begun = _begun_match(text, spellings)
        stop = len(text) - (begun if begun > 1 or not whole else 0)
    return _within(pieces, accumulate(map(len, pieces), initial=0), 0, stop)


def _trimmed(raw: str, trim: Trim, finished: bool) -> tuple[int, int]:
    """The span to keep. Until the end, what might still be trimmed is held back."""
    if trim == "none":
        return 0, len(raw)
    start = 0 if trim == "end" else len(raw) - len(_LEAD.sub("", raw, count=1))
    body = raw.rstrip()
    if trim == "tidy":
        if not finished and any(echo.startswith(raw[start:].lower()) for echo in _ECHO_SPELLINGS):
            return 0, 0
        if echo := _ECHO.match(raw, start):
            start = echo.end()
        if finished:
            body = body.removesuffix("..." if body.endswith(".") else "…").rstrip()
        while not finished and body.endswith((".", "…")):
            body = body[:-1].rstrip()
    return (start, len(body)) if start < len(body) else (0, 0)


def _first_match(text: str, endings: Sequence[str]) -> int | None:
    """Where the ending that is complete first begins. That is the same however many slots a step reveals."""
    matches = [(at + len(stopping), at) for stopping in endings if (at := text.find(stopping)) >= 0]
    return min(matches)[1] if matches else None


def _begun_match(text: str, endings: Sequence[str]) -> int:
    """The length of the longest tail of `text` that begins an ending."""
    return max((size for end in endings for size in range(1, len(end)) if text.endswith(end[:size])), default=0)
