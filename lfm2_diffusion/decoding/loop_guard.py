"""Keeps an answer from running in circles. It changes nothing until a run of tokens really repeats.

From then on, every token that the answer has used is penalised, by more as the repeating goes on and by less as new
text comes. Penalising only the token that extends the run, as DRY does, makes a small model loop in paraphrases.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple, Self

PROSE_RUN = 8  # words, which are a repeat when they come a second time
ITEM_WORDS = 3  # likewise for a whole item of a numbered list, or a line right after itself
ANY_RUN = 48  # tokens, likewise a third time: code, tables and JSON repeat much, and with reason
ASKED_WORDS = 24  # at the prompt's end. A run of these alone is no repeat, as in "Say hello five times."

NATS, EXPONENT = 2.0, 0.35  # the penalty after one repeat, and how it grows with more
FADING, MOST_KEPT = 0.99, 12  # what a new word leaves of the repeats: a share, and at most
LEAST_REPEATS = 0.1  # below this, the guard is off again
SIGN_SHARE = 0.5  # of the penalty, for punctuation and white space

# Among words, these stand for a sign of code or of a table, and for an item's number.
MARKUP, ITEM = "| ", "# "
_MARKUP_SIGNS = re.compile(r'[][{}()<>=|_;\t]|":|   ')
_CHORUS, CHORUS_CHARACTERS = re.compile(" (chorus|refrain) "), 240  # what follows such a heading is meant to repeat
_ITEM_NUMBER = re.compile(r"(\w+ )?(\d+ )+")  # the words of "12." or "Step 3:", which make no item new

Texts = Mapping[int | None, str | None]  # by id


class Source(NamedTuple):
    """What stays the same throughout an answer. A run may come as often as the prompt has it, so edits can copy."""

    strength: float
    texts: Texts
    tokens: str  # the prompt's, a character for each id
    words: str  # likewise, each between spaces
    asked: frozenset[str]
    ending: Sequence[int]  # the first piece of an end marker, if the model has one

    @classmethod
    def of(cls, strength: float, texts: Texts, prompt: Sequence[int], ending: Sequence[int] = ()) -> Self:
        words = [*filter(None, map(_word_of, map(texts.__getitem__, prompt)))]
        asked = frozenset([*words[-ASKED_WORDS:], ITEM.strip()])
        return cls(strength, texts, "".join(map(chr, prompt)), f" {' '.join(words)} ", asked, ending)


class LoopGuard(NamedTuple):
    """The state after some tokens of an answer. It is immutable, so that each draft can have its own."""

    source: Source
    tokens: str = ""  # the answer so far, in the two forms that `Source` has of the prompt
    words: str = " "
    line_start: int = 1  # in `words`
    repeats: float = 0.0

    def after(self, token: int) -> "LoopGuard":
        source, tokens, words, line_start, repeats = self
        text, tokens = source.texts[token] or "", tokens + chr(token)
        more = int(_surplus(tokens[-ANY_RUN:], self.tokens, source.tokens) > 1)
        if "\n" in text:
            more += self._is_line_doubled()
            line_start = len(words)
        if text[:1] in (".", ":", ")") and _ITEM_NUMBER.fullmatch(words, line_start):
            words = words[:line_start]
            repeats += self._item_repeats(words)
            words += ITEM
        elif _MARKUP_SIGNS.search(text):
            words += MARKUP
        elif word := _word_of(text):
            more, words = more + self._prose_repeats(word), f"{words}{word} "
            repeats = repeats if more else min(repeats, MOST_KEPT) * FADING
        return LoopGuard(source, tokens, words, line_start, repeats + more)

    def _prose_repeats(self, word: str) -> int:
        """No run of prose crosses markup, or lies in a line that begins with any."""
        run = [*self.words.rsplit(None, PROSE_RUN - 1)[1 - PROSE_RUN :], word]
        if len(run) < PROSE_RUN or self.words.startswith(MARKUP, self.line_start) or self.source.asked.issuperset(run):
            return 0
        spelt = f" {' '.join(run)} "
        surplus = 0 if MARKUP in spelt else _surplus(spelt, self.words, self.source.words)
        return 0 if surplus and _CHORUS.search(self.words[-CHORUS_CHARACTERS:]) else min(surplus, 2)

    def _is_line_doubled(self) -> bool:
        line = self.words[self.line_start :]
        is_doubled = self.words.endswith(2 * line) and MARKUP not in line and self._is_own(line)
        return is_doubled and 2 * line not in self.source.words

    def _item_repeats(self, words: str) -> int:
        """Of the item that `words` end in."""
        earlier, found, item = words.rpartition(ITEM)
        return ITEM_WORDS * _surplus(f" {item}", earlier, self.source.words) if found and self._is_own(item) else 0

    def _is_own(self, words: str) -> bool:
        """They are enough to tell a repeat by, and not what the prompt asks for."""
        return words.count(" ") >= ITEM_WORDS and not self.source.asked.issuperset(words.split())

    def biases(self, drafted: Iterable[Sequence[int]]) -> list[list[tuple[int, float]]]:
        """For the token after each of these runs of drafts: ids, and what to add to their logits."""
        guards, paths = {tuple[int, ...](): self}, list(map(tuple, drafted))

        def guard_at(path: tuple[int, ...]) -> LoopGuard:
            if path not in guards:
                guards[path] = guard_at(path[:-1]).after(path[-1])
            return guards[path]

        by_path = {path: guard_at(path)._bias() for path in set(paths)}
        return [by_path[path] for path in paths]

    def _bias(self) -> list[tuple[int, float]]:
        if self.repeats < LEAST_REPEATS:
            return []
        nats, texts = self.source.strength * NATS * self.repeats**EXPONENT, self.source.texts
        used = map(ord, set(self.tokens))
        # A marker follows a line break, where a list's next number is a new token too. So it needs a push of its own.
        ending = [(token, nats) for token in self.source.ending]
        return [(token, -nats if _word_of(texts[token]) else -nats * SIGN_SHARE) for token in used] + ending


@lru_cache(maxsize=1 << 16)
def _word_of(text: str | None) -> str:
    """A token's letters and digits, in lower case."""
    return "".join(filter(str.isalnum, text or "")).lower()


def _surplus(run: str, answer: str, prompt: str) -> int:
    """By how many times the run is too frequent, if it comes once more."""
    earlier = answer.count(run)
    return earlier and max(earlier - max(prompt.count(run) - 1, 0), 0)
