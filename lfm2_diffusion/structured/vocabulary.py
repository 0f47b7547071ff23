"""A model's tokens, as a grammar needs them. The bytes are our tokenizer's, so it judges the text that we send."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import cached_property

from llguidance import LLTokenizer, TokenizerWrapper

from lfm2_diffusion.text.tokenizer import Tokenizer


class Vocabulary:
    """`TokenizerWrapper` calls it, and reads `tokens` and what is named `token_id`. A bitmask has one bit per id."""

    bos_token_id = None

    def __init__(
        self,
        tokenizer: Tokenizer,
        size: int,
        eos_token_ids: Sequence[int],
        suppress_tokens: Collection[int],
        closing: int | None,
    ) -> None:
        """`closing` is how the model begins to end, if not with an end token."""
        self.eos_token_ids, self.suppress_tokens, self.closing_id = eos_token_ids, frozenset(suppress_tokens), closing
        self.tokenizer, self._mask_bytes = tokenizer, -(-size // 32) * 4
        self._specials = {token for token in range(size) if not tokenizer.token_bytes(token)} | {
            *eos_token_ids,
            *suppress_tokens,
        }
        self.tokens = [tokenizer.spelling(token) or b"<%d>" % token for token in range(size)]
        self.eos_token_id, self.special_token_ids = eos_token_ids[0], sorted(self._specials)
        self.texts = [b"" if token in self._specials else text for token, text in enumerate(self.tokens)]

        self._ids: dict[bytes, int] = {}
        by_first_byte: dict[int, list[int]] = defaultdict(list)
        for token, spelling in enumerate(self.tokens):
            if token not in self._specials:
                self._ids[spelling] = token
                by_first_byte[spelling[0]].append(token)
        self._beginning = {byte: int.from_bytes(self.mask_of(ids), "little") for byte, ids in by_first_byte.items()}
        self._sizes = sorted(set(map(len, self._ids)), reverse=True)
        self.trie = LLTokenizer(TokenizerWrapper(self), eos_token=list(eos_token_ids))

    def __call__(self, text: str) -> list[int]:
        """Forced text must be spelt to the byte, but a tokenizer may normalise it, add a space or drop a byte."""
        wanted, ids = text.encode(), self.tokenizer.encode(text)
        if self._specials.isdisjoint(ids) and b"".join(self.tokens[token] for token in ids) == wanted:
            return ids
        return self._longest_first(wanted)

    def mask_of(self, tokens: Sequence[int]) -> bytes:
        mask = bytearray(self._mask_bytes)
        for token in tokens:
            mask[token // 8] |= 1 << token % 8
        return bytes(mask)

    def beginning(self, start: bytes) -> list[int]:
        """The tokens whose text begins so."""
        longer = (
            token for token in self.tokenizer.longer_tokens(start) if token < len(self.texts) and self.texts[token]
        )
        return [*longer, *([self._ids[start]] if start in self._ids else ())]

    def ending_in(self, end: bytes) -> list[int]:
        """The tokens whose text ends so."""
        first, stop = (bisect_left(self._backwards, (end[::-1] + more,)) for more in (b"", b"\xff" * 8))
        return [token for _, token in self._backwards[first:stop]]

    @cached_property
    def _backwards(self) -> list[tuple[bytes, int]]:
        return sorted((text[::-1], token) for token, text in enumerate(self.texts))

    def starts_of(self, text: bytes) -> list[int]:
        """The tokens that the text begins with."""
        return [self._ids[text[:size]] for size in self._sizes if text[:size] in self._ids]

    def beginning_with(self, firsts: bytes) -> int:
        """A bit for each token whose first byte is one of these."""
        return sum(self._beginning.get(byte, 0) for byte in set(firsts))

    def common_start(self, mask: bytes) -> int | None:
        """The token of the byte that all in the bitmask begin with, or else one of them. None if they differ."""
        bits = int.from_bytes(mask, "little")
        token = bits.bit_length() - 1
        if token in self._specials:
            return token if bits == 1 << token else None
        spelling = self.tokens[token]
        return self._ids.get(spelling[:1], token) if bits & self._beginning[spelling[0]] == bits else None

    def _longest_first(self, text: bytes) -> list[int]:
        """A byte that no token begins with becomes an end token, which the grammar does not take there."""
        ids, at = [], 0
        while at < len(text):
            size = next((size for size in self._sizes if text[at : at + size] in self._ids), 1)
            ids.append(self._ids.get(text[at : at + size], self.eos_token_id))
            at += size
        return ids
