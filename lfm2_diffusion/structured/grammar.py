"""Which tokens a grammar allows next, by `llguidance`."""

import re
import time
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

from llguidance import LLMatcher

from lfm2_diffusion.errors import RequestError
from lfm2_diffusion.structured.vocabulary import Vocabulary

# Or else the library follows forced text to its end at every step, and a short grammar can force gigabytes.
NO_FORCING = '%llguidance {"no_forcing": true}'
FORCED_BYTES_PER_TOKEN = 8
FORCING_SECONDS = 1.0  # of the thread's own processor time, for one run of forced text
MAX_CAUSE_CHARACTERS = 300
DIGITS, MAX_DIGITS = b"0123456789", 40  # in a row: any integer of 128 bits fits
BEYOND_ASCII = bytes(range(0x80, 0xF8))  # first bytes of tokens. A regex's `\d` has other scripts' digits too.


class Matcher:
    """A grammar's state at one slot. This one allows any text."""

    ff_token: int | None = None  # the fast-forward token: the next one, if no other may come
    bitmask: bytes | None = None  # one bit for each id

    def after(self, token: int) -> "Matcher | None":
        """None if the token may not come next."""
        return self


class Ahead(NamedTuple):
    """A run of fast-forward tokens."""

    run: tuple[int, ...]
    parser: LLMatcher  # past the run
    mask: bytes | None = None  # the matcher's, if it is known


class Grammar:
    """The answers of a request share it, and the text that is forced at their start is found once."""

    def __init__(
        self,
        field: str,
        parser: LLMatcher,
        vocabulary: Vocabulary,
        max_tokens: int,
        check: Callable[[str], bool] | None,
    ) -> None:
        """`check` judges a whole text, where the matcher is not the last word. Raises `RequestError`."""
        self.field, self.vocabulary, self.check, self._max_tokens = field, vocabulary, check, max_tokens
        self._beginning = parser.deep_copy()
        self._start = self.ahead_of(parser)
        GrammarMatcher(self, self._start._replace(run=())).refuse_dead_end()

    def start(self) -> "GrammarMatcher":
        return GrammarMatcher(self, self._start._replace(parser=self._start.parser.deep_copy()))

    def past(self, lead: str) -> "Grammar":
        """Of what may follow that text. Raises `RequestError`."""
        parser, whole = self._beginning.deep_copy(), self.check
        parser.consume_tokens(self.vocabulary(lead))
        check = (lambda rest: whole(lead + rest)) if whole else None
        return Grammar(self.field, parser, self.vocabulary, self._max_tokens, check)

    def ahead_of(self, parser: LLMatcher) -> Ahead:
        """Moves the matcher over all that it forces. Raises `RequestError` if no answer has room for that."""
        mask = parser.compute_bitmask()
        if self._forced_byte(parser, mask) is None:
            return Ahead((), parser, mask)
        if (scout := self._scout(parser)).is_error():
            return Ahead((), scout)
        parser.compute_ff_bytes()  # which is safe now
        if len(ff_tokens := parser.compute_ff_tokens()) > self._max_tokens:
            raise self._too_much(f"{self._max_tokens} tokens")
        run = []
        for token in ff_tokens:
            if token in self.vocabulary.eos_token_ids and _is_whole_after(parser, token):
                parser.consume_token(token)
            if not (_takes(parser, token, self.vocabulary) and parser.consume_token(token)):
                break
            run.append(token)
        return Ahead(tuple(run), parser)

    def _scout(self, parser: LLMatcher) -> LLMatcher:
        """A copy that has gone on byte by byte to the next choice, the end or an error."""
        scout, deadline = parser.deep_copy(), time.thread_time() + FORCING_SECONDS
        most = FORCED_BYTES_PER_TOKEN * self._max_tokens
        for _ in range(most + 1):
            if (token := self._forced_byte(scout, scout.compute_bitmask())) is None:
                return scout
            if time.thread_time() > deadline:
                raise self._too_much(f"{FORCING_SECONDS:g} s of parsing")
            scout.consume_token(token)
        raise self._too_much(f"{most} bytes")

    def _forced_byte(self, parser: LLMatcher, mask: bytes) -> int | None:
        return None if parser.is_error() or parser.is_accepting() else self.vocabulary.common_start(mask)

    def _too_much(self, limit: str) -> RequestError:
        return refusal(self.field, f"It is too large: it forces more than the limit of {limit} in a row.")


class GrammarMatcher(Matcher):
    """At a dead end it allows only an end token, and does not take that. So a draft may lead there without harm."""

    def __init__(self, grammar: Grammar, place: LLMatcher | Ahead, digits: int = 0) -> None:
        """The text so far ends in so many `digits`."""
        self._grammar, self._vocabulary, self._place, self._digits = grammar, grammar.vocabulary, place, digits
        self._next: dict[int, GrammarMatcher | None] = {}

    @cached_property
    def ff_token(self) -> int | None:  # type: ignore[override]
        run, parser, _ = self._ahead
        return run[0] if run else self._vocabulary.eos_token_ids[0] if parser.is_stopped() else None

    @cached_property
    def bitmask(self) -> bytes:  # type: ignore[override]
        return self._ways_on or self._vocabulary.mask_of(self._vocabulary.eos_token_ids[:1])

    @property
    def is_whole(self) -> bool:
        return not self._ahead.run and self._ahead.parser.is_accepting()

    @property
    def going_on(self) -> bytes | None:
        """`bitmask`, without the ways to end. None if that leaves nothing."""
        ends = (*self._vocabulary.eos_token_ids, self._vocabulary.closing_id)
        return _without(self.bitmask, [token for token in ends if token is not None and not self._takes(token)])

    def after(self, token: int) -> "GrammarMatcher | None":
        if token not in self._next:
            self._next[token] = self._moved(token) if self._takes(token) else None
        return self._next[token]

    def ends_with(self, token: int) -> bool:
        """Whether the text is whole here, and the token says that it is over."""
        if token in self._vocabulary.eos_token_ids:
            return self.is_whole or (not self._ahead.run and _is_whole_after(self._ahead.parser, token))
        return token == self._vocabulary.closing_id and not self._takes(token) and self.is_whole

    def refuse_dead_end(self, misfit: int | None = None) -> None:
        """Raises `RequestError` if another try here is no use: nothing is allowed, or a token that did not fit is."""
        if not self._ways_on or (misfit is not None and _has(self._ways_on, misfit)):
            raise refusal(self._grammar.field, _explained(self._ahead.parser.get_error()))

    @cached_property
    def _ahead(self) -> Ahead:
        """Most drafts are dropped before anything asks for it."""
        return self._place if isinstance(self._place, Ahead) else self._grammar.ahead_of(self._place)

    @cached_property
    def _ways_on(self) -> bytes | None:
        (run, parser, mask), vocabulary = self._ahead, self._vocabulary
        if run:
            return vocabulary.mask_of(run[:1])
        bits = bytearray(self._ending_the_number or mask or parser.compute_bitmask())
        if parser.is_error():
            return None
        if (closing := vocabulary.closing_id) is not None and self.ends_with(closing):
            bits[closing // 8] |= 1 << closing % 8
        early = [token for token in vocabulary.eos_token_ids if _has(bits, token) and not self.ends_with(token)]
        return _without(bits, [*vocabulary.suppress_tokens, *early])

    @cached_property
    def _ending_the_number(self) -> bytes | None:
        """The grammar's bitmask without digits, once a number is too long and may end. In free text none is."""
        if self._digits < MAX_DIGITS:
            return None
        mask, vocabulary = self._ahead.mask or self._ahead.parser.compute_bitmask(), self._vocabulary
        others = int.from_bytes(mask, "little") & ~vocabulary.beginning_with(DIGITS + BEYOND_ASCII)
        return others.to_bytes(len(mask), "little") if others and not others & vocabulary.beginning_with(b"z") else None

    def _takes(self, token: int) -> bool:
        run, parser, _ = self._ahead
        if run:
            return token == run[0]
        return _takes(parser, token, self._vocabulary) and (not (mask := self._ending_the_number) or _has(mask, token))

    def _moved(self, token: int) -> "GrammarMatcher":
        text = self._vocabulary.tokens[token]
        digits = self._digits + len(text) if text.isdigit() else len(text) - len(text.rstrip(DIGITS))
        if self._ahead.run:
            return GrammarMatcher(self._grammar, self._ahead._replace(run=self._ahead.run[1:]), digits)
        parser = self._ahead.parser.deep_copy()
        parser.consume_token(token)
        return GrammarMatcher(self._grammar, parser, digits)


def refusal(field: str, cause: str) -> RequestError:
    """The library adds numbered lines of the grammar, and marks under them."""
    cause = re.sub(r"at \d+\(\d+\): (?=failed to compile JSON)|at 1\(8\): |<non-verbose/>", "", cause)
    lines = (line.strip() for line in cause.splitlines() if not re.match(r"\s*\d*\s*\|", line) and line.strip(" ^"))
    return RequestError(field, f"The {field} cannot be honoured: {' '.join(lines)[:MAX_CAUSE_CHARACTERS]}")


def _explained(error: str) -> str:
    """Of a matcher that cannot go on."""
    first_line = error.partition("\n")[0]
    if not error or "NoExtension" in first_line:
        return "No text fits it. It may need a byte or token that the model cannot write, or go on after an end token."
    if "panic" in first_line:  # the rest is a backtrace
        return "The parser failed on it, as it does where a rule's stop= takes text back. Try suffix= for that."
    if re.search(r"fuel|too (big|large|many|complex)|max is", first_line, re.IGNORECASE):
        return f"It is too large for a limit of the parser: {error}"
    return error


def _takes(parser: LLMatcher, token: int, vocabulary: Vocabulary) -> bool:
    is_writable = token not in vocabulary.eos_token_ids and token not in vocabulary.suppress_tokens
    return is_writable and parser.validate_tokens([token]) == 1


def _is_whole_after(parser: LLMatcher, end_id: int) -> bool:
    """A grammar may name an end token as its last."""
    trial = parser.deep_copy()
    return trial.consume_token(end_id) and trial.is_accepting()


def _has(bits: bytes | bytearray, token: int) -> bool:
    return bool(bits[token // 8] >> token % 8 & 1)


def _without(bits: bytes | bytearray, tokens: Sequence[int]) -> bytes | None:
    left = bytearray(bits)
    for token in tokens:
        left[token // 8] &= ~(1 << token % 8)
    return bytes(left) if left.count(0) < len(left) else None
