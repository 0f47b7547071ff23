"""Text to token ids, and token ids to bytes. `encode` never makes a control token of text."""

import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

import tokenizers

# Readers need these to tell reasoning from the answer, so they show even where the tokenizer calls them special.
REASONING_TAGS = ("<think>", "</think>", "<|channel>", "<channel|>")
PARTIAL, BREAK, SPLIT = "\udc80", "\udfff", "\udffd"  # no valid text holds a lone surrogate
SPACE = "▁"  # as SentencePiece spells it

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class WholeTexts(dict[int | None, str | None]):
    """A token's text, or `PARTIAL` if it holds part of a character. None stays None. Filled as it is asked."""

    def __init__(self, token_bytes: Callable[[int], bytes]) -> None:
        super().__init__({None: None})
        self._token_bytes = token_bytes

    def __missing__(self, token_id: int) -> str:
        try:
            text = self._token_bytes(token_id).decode()
        except UnicodeDecodeError:
            text = PARTIAL
        self[token_id] = text
        return text


class Tokenizer:
    def __init__(self, library: tokenizers.Tokenizer) -> None:
        self._library = library
        self._library.no_truncation()
        self._library.no_padding()
        added = self._library.get_added_tokens_decoder()
        self._added_bytes = {
            token_id: b"" if token.special and token.content not in REASONING_TAGS else token.content.encode()
            for token_id, token in added.items()
        }
        self.added_ids: dict[str, int] = {token.content: token_id for token_id, token in added.items()}
        self._strips = {token.content: (token.lstrip, token.rstrip) for token in added.values()}

        decoder = self._library.decoder
        self._byte_of_character = _byte_alphabet() if decoder and decoder.decode(["Ġ"]) == " " else None
        self._bytes: dict[int, bytes] = {}
        self.whole_texts = WholeTexts(self.token_bytes)
        probe = self._library.encode("a")
        self.bos_token_ids: list[int] = probe.ids[: [*probe.special_tokens_mask, 0].index(0)]  # of every sequence

        # Some put a space before a text, and some of those after each control token too. `_exact` never does.
        self._exact = self._after_control = library
        if self.decode(probe.ids) == " a":
            self._exact, only_at_start = _without_prefix(library)
            self._after_control = self._exact if only_at_start else library

        self.control_ids: dict[str, int] = {}
        # Files do not flag every control token as special.
        self.reserve(
            token.content
            for token in added.values()
            if token.special or token.content in REASONING_TAGS or re.fullmatch(r"<\|.+\|>", token.content)
        )
        self._library.encode_special_tokens = self._exact.encode_special_tokens = True
        self.size: int = self._library.get_vocab_size()

    def reserve(self, spellings: Iterable[str]) -> None:
        """Makes control tokens of these added ones, while the model is being read."""
        new = {spelling: self.added_ids[spelling] for spelling in spellings if len(spelling) > 1}
        self._library.add_special_tokens(list(new))
        if self._exact is not self._library:
            self._exact.add_special_tokens(list(new))
        self.control_ids |= new

    def silence(self, token_id: int) -> None:
        """Likewise: it adds no text, as if it were special."""
        self._added_bytes[token_id] = self._bytes[token_id] = b""

    @property
    def thought_ids(self) -> tuple[int, int] | None:
        """Of the tags around a thought, if it has any."""
        pairs = (REASONING_TAGS[:2], REASONING_TAGS[2:])
        return next(
            ((ids[start], ids[end]) for start, end in pairs if {start, end} <= (ids := self.added_ids).keys()), None
        )

    def controls_in(self, text: str) -> str | None:
        """A regex for the control tokens that are spelt in the text, the longest first."""
        present = sorted((spelling for spelling in self.control_ids if spelling in text), key=len, reverse=True)
        return "|".join(map(re.escape, present)) or None

    def encode(self, text: str) -> list[int]:
        """As a part of a longer text, so no space is put before it."""
        return _ids(self._exact, text)

    def encode_each(self, texts: list[str]) -> list[list[int]]:
        return [one.ids for one in self._exact.encode_batch_fast(texts, add_special_tokens=False)]

    def encode_marked(self, text: str, is_start: bool = True) -> list[int]:
        """For text whose writer owns its format. A `BREAK` undoes a spelling, and no token spans a `SPLIT`."""
        controls = self.controls_in(text)
        parts = re.split(f"({controls})", text) if controls else [text]
        for place in range(1, len(parts), 2):  # a token may swallow the spaces beside it
            left, right = self._strips[parts[place]]
            parts[place - 1] = parts[place - 1].rstrip() if left else parts[place - 1]
            parts[place + 1] = parts[place + 1].lstrip() if right else parts[place + 1]
        ids = _ids(self._library if is_start else self._exact, parts[0].replace(BREAK, ""))
        for control, part in zip(parts[1::2], parts[2::2], strict=True):
            ids += [self.control_ids[control], *_ids(self._after_control, part.replace(BREAK, ""))]
        return ids

    def encode_raw(self, text: str, add_special_tokens: bool) -> list[int]:
        """A prompt without a template. One that spells the start token does not get a second."""
        ids = self.encode_marked(text)
        return (
            self.bos_token_ids + ids
            if add_special_tokens and ids[: len(self.bos_token_ids)] != self.bos_token_ids
            else ids
        )

    def decode(self, ids: Iterable[int]) -> str:
        return b"".join(map(self.token_bytes, ids)).decode(errors="ignore")

    def spell_out(self, ids: Sequence[int]) -> list[bytes]:
        """By token, the text that `encode_raw` makes these of."""
        unwritten = len(self.bos_token_ids) if list(ids[: len(self.bos_token_ids)]) == self.bos_token_ids else 0
        pieces, library = [b""] * unwritten, self._library
        for token in ids[unwritten:]:
            pieces.append(self.spelling(token).removeprefix(b"" if library is self._exact else b" "))
            library = self._after_control if token in self._added_bytes else self._exact
        return pieces

    def spelling(self, token_id: int) -> bytes:
        """A special token's too."""
        return self.token_bytes(token_id) or self.piece(token_id).encode()

    def piece(self, token_id: int) -> str:
        """A label for one token: its text, a control token's spelling, or `\\xe8` for part of a character."""
        if token_id in self._added_bytes:
            return self._library.id_to_token(token_id) or ""
        return self.token_bytes(token_id).decode(errors="backslashreplace")

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds to the text: nothing for a special token."""
        if token_id not in self._bytes:
            self._bytes[token_id] = self._spell(token_id)
        return self._bytes[token_id]

    def longer_tokens(self, start: bytes) -> list[int]:
        """The ordinary ones whose text begins so, and goes on."""
        ids, key = self._ids_by_text, self.token_bytes
        return ids[bisect_right(ids, start, key=key) : bisect_left(ids, start + b"\xff", key=key)]

    @cached_property
    def _ids_by_text(self) -> list[int]:
        return sorted(set(range(self.size)).difference(self._added_bytes), key=self.token_bytes)

    def _spell(self, token_id: int) -> bytes:
        if token_id in self._added_bytes:
            return self._added_bytes[token_id]
        spelling: str = self._library.id_to_token(token_id) or ""
        if self._byte_of_character:
            return spelling.translate(self._byte_of_character).encode("latin-1")
        if byte := _BYTE_TOKEN.fullmatch(spelling):
            return bytes.fromhex(byte[1])
        return spelling.replace(SPACE, " ").encode()


def _ids(library: tokenizers.Tokenizer, text: str) -> list[int]:
    # Only the batch form releases the GIL.
    parts = library.encode_batch_fast(text.split(SPLIT), add_special_tokens=False) if text else ()
    return [token for part in parts for token in part.ids]


def _without_prefix(library: tokenizers.Tokenizer) -> tuple[tokenizers.Tokenizer, bool]:
    """A copy that puts no space before a text, and whether the original does so only at the very start."""
    stored, schemes = json.loads(library.to_str()), set()

    def mend(step: Any) -> None:
        match step:
            case {"type": "Sequence"}:
                for inner in step.get("normalizers") or step.get("pretokenizers") or ():
                    mend(inner)
            case {"type": "Prepend"}:
                step.clear()
                step.update(type="Sequence", normalizers=[])
            case {"type": "Metaspace"}:
                schemes.add(step["prepend_scheme"])
                step["prepend_scheme"] = "never"
            case {"type": "ByteLevel"}:
                step["add_prefix_space"] = False

    mend(stored["normalizer"])
    mend(stored["pre_tokenizer"])
    return tokenizers.Tokenizer.from_str(json.dumps(stored)), "first" in schemes


def _byte_alphabet() -> dict[int, int]:
    """Byte-level BPE spells a printable byte as itself, and the others, in order, as the characters from U+0100."""
    unprintable = [byte for byte in range(256) if byte == 0x20 or not chr(byte).isprintable()]
    return dict(enumerate(unprintable, start=0x100))
