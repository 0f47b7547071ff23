"""Gaps in given text, whose length the model finds."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Self

from pydantic import ConfigDict, Field, StrictInt, model_validator

from lfm2_diffusion.fields import NullIsDefault
from lfm2_diffusion.structured.spec import MAX_GRAMMAR_CHARACTERS, GrammarSpec, Labels, lark_regex
from lfm2_diffusion.text.tokenizer import Tokenizer

USUAL_TOKENS = 12
MAX_GAPS = 32
MAX_REPLACED_TOKENS = 4096
BLANK = "___"
SPACE, MAYBE_SPACE, MAYBE_INDENT = '" "', '" "?', r"/[ \t]?/"
# The prompt shows each gap as a blank, and copying that is no answer.
SOME_TEXT = r"_{0,2}[^\s_]([^\r\n]*\S)?"
PART_OF_A_WORD = r"([^\s[:punct:]]|')+"


class Gap(NullIsDefault):
    """By default, some text on one line."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    min_tokens: Annotated[StrictInt, Field(ge=0)] = 1
    max_tokens: Annotated[StrictInt, Field(ge=1)] | None = None
    regex: Annotated[str, Field(max_length=MAX_GRAMMAR_CHARACTERS)] | None = None
    choice: Labels | None = None
    replaces: tuple[StrictInt, ...] = Field(
        default=(),
        max_length=MAX_REPLACED_TOKENS,
        fail_fast=True,
        description="The token ids that stood here. The white space at either end of them stays.",
    )

    @model_validator(mode="after")
    def _can_be_filled(self) -> Self:
        if self.regex is not None and self.choice:
            raise ValueError("give regex or choice, not both")
        if self.max_tokens and self.min_tokens > self.max_tokens:
            raise ValueError("min_tokens is more than max_tokens")
        return self


class Edit(Gap):
    """A gap for the words of what it `replaces`, whose surroundings are now fixed text."""

    shape: str  # a regex that its text must match too


Item = int | str | Gap | None  # of a canvas


@dataclass(frozen=True)
class Opening:
    """A gap in its place, or a run of masks among gaps."""

    min_tokens: int
    max_tokens: int
    rule: str  # in Lark: its text, with the spaces that join it
    heals: bool = False  # its first token may be one with the end of the text before it

    @classmethod
    def of(cls, gap: Gap, lead: str, trail: str, is_in_a_word: bool, heals: bool) -> "Opening":
        """`lead` and `trail` are the rules for the spaces that join it."""
        regexes = [gap.shape] if isinstance(gap, Edit) else []
        regexes += [] if gap.regex is None else [gap.regex]
        body = " | ".join(map(json.dumps, gap.choice or ())) or " & ".join(map(lark_regex, regexes or [SOME_TEXT]))
        rule = f"({lead} ({body}) {trail})"
        if is_in_a_word and not (regexes or gap.choice):  # unless the caller left out the spaces around it
            rule = f"({lark_regex(PART_OF_A_WORD)} | {SPACE} {body} {SPACE})"
        longest = max(USUAL_TOKENS, gap.min_tokens, *(len(f" {text} ".encode()) for text in gap.choice or ()))
        return cls(gap.min_tokens, gap.max_tokens or longest, rule, heals)

    def spec(self, field: str, markers: Sequence[str]) -> GrammarSpec:
        return _spec(field, self.rule, markers)


def parts_of(items: Sequence[Item], tokenizer: Tokenizer) -> list[int | str | Opening]:
    """A space before a gap becomes the gap's to write: models spell a word with it, even the last of an indent."""
    parts: list[int | str | Opening] = []
    before = ""
    for place, item in enumerate(items):
        last = parts[-1] if parts else None
        if isinstance(item, Gap):
            lead = _lead(item, last, before)
            if isinstance(last, str) and lead == SPACE:
                parts[-1] = last = last[:-1]
            following = items[place + 1] if place + 1 < len(items) else ""
            trail = MAYBE_SPACE if text_of(following, tokenizer)[:1].isalnum() else ""
            is_between_texts = isinstance(last, str) and isinstance(following, str)
            is_in_a_word = is_between_texts and before[-1:].isalpha() and str(following)[:1].isalpha()
            heals = isinstance(last, str) and (last[-1:].isspace() or lead != SPACE)
            parts.append(Opening.of(item, lead, trail, is_in_a_word, heals))
        elif item is not None:
            parts.append(item)
        elif place and items[place - 1] is None and isinstance(last, Opening):
            parts[-1] = Opening(last.min_tokens + 1, last.max_tokens + 1, last.rule)
        else:
            parts.append(Opening(1, 1, lark_regex("(?s:.*)")))
        before = (before + text_of(item, tokenizer))[-2:]
    return parts


def _lead(gap: Gap, last: int | str | Opening | None, before: str) -> str:
    """The rule for the space before a gap, which follows the part `last` and the text `before`."""
    may_vanish = owes_a_space(before) and not gap.replaces  # if the gap stays empty
    if isinstance(last, str) and last.endswith(" ") and (gap.min_tokens or may_vanish):
        return SPACE
    if before[-1:].strip():
        return MAYBE_SPACE
    # After ids, the token that stood here may have held the end of an indent.
    return MAYBE_INDENT if isinstance(last, int) and not gap.replaces else ""


def text_of(item: Item, tokenizer: Tokenizer) -> str:
    return item if isinstance(item, str) else tokenizer.decode([item]) if isinstance(item, int) else BLANK


def split_template(template: str) -> list[str | Gap]:
    parts = re.split(r"(_{3,})", template)
    return [Gap() if place % 2 else part for place, part in enumerate(parts) if part]


def owes_a_space(text: str) -> bool:
    """Whether it ends in one space, as between words."""
    return text.endswith(" ") and not text[-2:-1].isspace()


def middle(before: str, after: str, markers: Sequence[str]) -> GrammarSpec:
    """Any text between a prompt and a suffix that doubles no space between words."""
    # After whole lines the suffix has its whole indent. Otherwise it may begin within one.
    spaced_end = "(?s:.*) " if before.endswith("\n") else r"(?s:.*)\S +"
    doubled = [" (?s:.*)"] * owes_a_space(before) + [spaced_end] * after.startswith(" ")
    return _spec("suffix", " & ~".join(map(lark_regex, [r"(?s:.*\S.*)", *doubled])), markers)


def _spec(field: str, rule: str, markers: Sequence[str]) -> GrammarSpec:
    rules = [rule, *(f"(/(?s:.*)/ {json.dumps(_telling_start(marker))} /(?s:.*)/)" for marker in markers)]
    return GrammarSpec(field, f"start: GAP\nGAP: {' & ~'.join(rules)}")


def _telling_start(marker: str) -> str:
    """Ruling out only the whole marker would let the rest of it leak."""
    return marker[:2] if not marker[1].isalnum() else marker[:-1]
