"""Re-masking: a gap takes the place of some tokens of an earlier answer, and the text around their words stays.

Tokens do not end where words do. `" return"` holds the last space of its line's indent, and a token may hold the first
bytes of the character after it.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from lfm2_diffusion.request.gaps import USUAL_TOKENS, Edit, Gap, Item
from lfm2_diffusion.text.detokenizer import slot_texts
from lfm2_diffusion.text.tokenizer import PARTIAL, Tokenizer

# What an edit begins with: the prompt shows a blank in its place, and copying that is no answer.
START, ANY_START = r"_{0,2}[^\s_]", r"\S"
LINE, LINES = r"([^\r\n]*\S)?", r"((?s:.*)\S)?"  # and goes on with


class Slot(NamedTuple):
    id: int
    text: str  # a split character counts in the slot that completes it


def with_surroundings(items: Sequence[Item], tokenizer: Tokenizer) -> list[Item]:
    """The same canvas, in which all that must stay is fixed text."""
    if not any(isinstance(item, Gap) and item.replaces for item in items):
        return list(items)
    old = [_old_ids(item) for item in items]
    texts = iter(slot_texts(tokenizer, [token for ids in old for token in ids]))
    slots = [[Slot(token, next(texts) or "") for token in ids] for ids in old]

    def is_partial(place: int) -> bool:
        return isinstance(item := items[place], int) and tokenizer.whole_texts[item] == PARTIAL

    canvas: list[Item] = []
    for partial, run in groupby(range(len(items)), is_partial):
        if partial:
            canvas += _whole_characters([slots[place][0] for place in run], tokenizer)
            continue
        for place in run:
            item = items[place]
            canvas += _around(item, slots[place], tokenizer) if isinstance(item, Gap) else [item]
    return [item for item in canvas if item != ""]


def without_words(item: Item, tokenizer: Tokenizer) -> object:
    """An item of such a canvas, as a request gives it. An edit's old words give way to a letter of their shape."""
    if not isinstance(item, Gap):
        return item
    gap = item.model_dump(exclude={"shape"}, exclude_defaults=True)
    if isinstance(item, Edit) and item.shape.endswith((LINE, LINES)):
        start = "x" if item.shape.startswith(START) else "_"
        gap["replaces"] = tokenizer.encode(f"{start}\n_" if item.shape.endswith(LINES) else start)
    return gap


def _old_ids(item: Item) -> Sequence[int]:
    return item.replaces if isinstance(item, Gap) else [item] if isinstance(item, int) else []


def _whole_characters(slots: Sequence[Slot], tokenizer: Tokenizer) -> list[Item]:
    """Tokens that share a character with a gap stay as text."""
    ids, text = [slot.id for slot in slots], "".join(slot.text for slot in slots)
    return [*ids] if b"".join(map(tokenizer.token_bytes, ids)) == text.encode() else [text]


def _around(gap: Gap, old: Sequence[Slot], tokenizer: Tokenizer) -> list[Item]:
    """The gap between the white space at either end of what it replaces. That comes out of the gap's slots."""
    words = [place for place, slot in enumerate(old) if slot.text.strip()]
    if not words:
        return [Edit(**dict(gap), shape="(?s:.+)") if old else gap]
    first, last = old[words[0]].text, old[words[-1]].text
    lead = [*_spaces(old[: words[0]], tokenizer), first[: len(first) - len(first.lstrip())]]
    trail = [last[len(last.rstrip()) :], *_spaces(old[words[-1] + 1 :], tokenizer)]
    taken = sum(1 if isinstance(item, int) else len(tokenizer.encode(item)) for item in lead + trail if item != " ")
    most = max((gap.max_tokens or max(USUAL_TOKENS, gap.min_tokens, 2 * len(old))) - taken, 1)
    least = min(gap.min_tokens, most, max(gap.min_tokens - taken, 1))
    text, is_callers = "".join(slot.text for slot in old).strip(), gap.regex or gap.choice
    shape = (START if re.match(START, text) and not is_callers else ANY_START) + (
        LINES if "\n" in text or is_callers else LINE
    )
    edit = Edit(**dict(gap), shape=shape).model_copy(update={"min_tokens": least, "max_tokens": most})
    return [*lead, edit, *trail]


def _spaces(slots: Sequence[Slot], tokenizer: Tokenizer) -> Iterator[int | str]:
    """A lone space is text, so that the gap may spell it as part of a word."""
    return (slot.id if tokenizer.whole_texts[slot.id] == slot.text != " " else slot.text for slot in slots)
