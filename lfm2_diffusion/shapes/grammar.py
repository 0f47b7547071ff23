"""Which tokens a grammar allows next, by `llguidance`."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper, grammar_from

from lfm2_diffusion.errors import RequestError
from lfm2_diffusion.shapes.spec import Shape, refuse_long
from lfm2_diffusion.text.tokenizer import Tokenizer

MAX_ERROR_CHARACTERS = 300


class Cursor:
    """A place in an answer. This one is in free text."""

    forced: int | None = None  # the next token, if there is no choice
    allowed: bytes | None = None  # one bit for each id

    def after(self, token: int) -> "Cursor | None":
        """None if the token may not come next."""
        return self


@dataclass(frozen=True)
class Grammar:
    matcher: LLMatcher  # at the start; only ever copied
    end_ids: Sequence[int]
    closing_id: int | None  # how the model begins to end, if not with an end token

    def start(self) -> "GrammarCursor":
        return GrammarCursor(self, self.matcher.deep_copy())


class GrammarCursor(Cursor):
    def __init__(self, grammar: Grammar, matcher: LLMatcher) -> None:
        self._grammar, self._matcher = grammar, matcher
        self._next: dict[int, GrammarCursor | None] = {}
        self.forced = grammar.end_ids[0] if matcher.is_stopped() else next(iter(matcher.compute_ff_tokens()), None)
        self._check()

    @cached_property
    def allowed(self) -> bytes:  # type: ignore[override]
        bits = bytearray(self._matcher.compute_bitmask())
        self._check()
        if (closing := self._grammar.closing_id) is not None and self.ends_with(closing):
            bits[closing // 8] |= 1 << closing % 8
        return bytes(bits)

    @property
    def is_whole(self) -> bool:
        return self._matcher.is_accepting()

    @property
    def going_on(self) -> bytes | None:
        """`allowed`, without the ways to end. None if that leaves nothing."""
        bits = bytearray(self.allowed)
        for token in (*self._grammar.end_ids, self._grammar.closing_id):
            if token is not None and not self._takes(token):
                bits[token // 8] &= ~(1 << token % 8)
        return bytes(bits) if any(bits) else None

    def after(self, token: int) -> "GrammarCursor | None":
        if token not in self._next:
            matcher = self._matcher.deep_copy()
            taken = self.forced in (None, token) and self._takes(token) and matcher.consume_token(token)
            self._next[token] = GrammarCursor(self._grammar, matcher) if taken else None
        return self._next[token]

    def ends_with(self, token: int) -> bool:
        """Whether the text is whole here, and the token says that it is over."""
        closes = token == self._grammar.closing_id and not self._takes(token)
        return (token in self._grammar.end_ids or closes) and self.is_whole

    def _takes(self, token: int) -> bool:
        return token not in self._grammar.end_ids and self._matcher.validate_tokens([token]) == 1

    def _check(self) -> None:
        if self._matcher.is_error():
            raise RuntimeError("The grammar became too complex to follow.")


class Compiler:
    """Safe on any thread, and it compiles without the GIL."""

    def __init__(
        self, tokenizer: Tokenizer, size: int, end_ids: Sequence[int], banned_ids: Collection[int], closing: int | None
    ) -> None:
        self._vocabulary = _Vocabulary(tokenizer, size, end_ids, banned_ids)
        self._end_ids, self._closing = end_ids, closing

    def compile(self, shape: Shape) -> Grammar:
        """Raises `RequestError`."""
        refuse_long(shape.field, shape.grammar)
        try:
            source = grammar_from(shape.syntax, shape.grammar)
        except ValueError as error:
            raise _refusal(shape, str(error)) from None
        matcher = LLMatcher(self._vocabulary.trie, source, log_level=0, limits=LLParserLimits(verbose_errors=False))
        trial = matcher.deep_copy()
        trial.compute_bitmask()  # finds a grammar that no text fits
        if trial.is_error():
            raise _refusal(shape, trial.get_error().replace("NoExtensionBias", "No text fits it"))
        return Grammar(matcher, self._end_ids, self._closing)


@dataclass
class _Vocabulary:
    """What `TokenizerWrapper` reads. The bytes are our tokenizer's, so the grammar judges the text that we send."""

    tokenizer: Tokenizer
    size: int
    end_ids: Sequence[int]
    banned_ids: Collection[int]
    bos_token_id: None = None

    @cached_property
    def trie(self) -> LLTokenizer:
        """Made for the first grammar, so that a server without any pays nothing."""
        spellings = [self.tokenizer.token_bytes(token) for token in range(self.size)]
        self.eos_token_id = self.end_ids[0]
        textless = (token for token, spelling in enumerate(spellings) if not spelling)
        self.special_token_ids = sorted({*textless, *self.end_ids, *self.banned_ids})
        self.tokens = [spelling or b"<%d>" % token for token, spelling in enumerate(spellings)]
        return LLTokenizer(TokenizerWrapper(self), eos_token=list(self.end_ids))

    def __call__(self, text: str) -> list[int]:
        return self.tokenizer.encode(text)


def _refusal(shape: Shape, cause: str) -> RequestError:
    """The library adds numbered lines of the grammar, and marks under them."""
    lines = (
        line.strip()
        for line in cause.removeprefix("at 1(8): ").splitlines()
        if "|" not in line[:8] and line.strip(" ^")
    )
    return RequestError(shape.field, f"The {shape.field} cannot be honoured: {' '.join(lines)[:MAX_ERROR_CHARACTERS]}")
