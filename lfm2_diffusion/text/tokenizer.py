"""Text to token ids, and token ids to bytes. Whatever is encoded here is text: it never becomes a control token."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path

import tokenizers

from lfm2_diffusion.errors import LoadError

# The shape of a control token: `<|im_end|>`, `<think>`, `[INST]`.
CONTROL_SHAPE = re.compile(r"<[^<>\s]{1,64}>|\[[^\[\]\s]{1,64}\]")
# Readers need these to tell reasoning from the answer, so they show even where the tokenizer calls them special.
REASONING_TAGS = ("<think>", "</think>", "<|channel>", "<channel|>")
PARTIAL = "\udc80"  # no valid text holds a lone surrogate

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
    def __init__(self, path: Path) -> None:
        try:
            self._library = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
        except Exception as error:  # the library raises no narrower kind
            raise LoadError(f"{path.name} is missing, cut short or no tokenizer: fetch that file again.") from error
        self._library.no_truncation()
        self._library.no_padding()
        added = self._library.get_added_tokens_decoder()
        self._added_bytes = {
            token_id: b"" if token.special and token.content not in REASONING_TAGS else token.content.encode()
            for token_id, token in added.items()
        }
        self.control_ids: dict[str, int] = {
            token.content: token_id for token_id, token in added.items() if CONTROL_SHAPE.fullmatch(token.content)
        }
        # The library spells out special tokens alone, and files do not flag every control token as one.
        self._library.add_special_tokens(list(self.control_ids))
        self._library.encode_special_tokens = True
        self.size: int = self._library.get_vocab_size()

        decoder = self._library.decoder
        self._byte_of_character = _byte_alphabet() if decoder and decoder.decode(["Ġ"]) == " " else None
        self._bytes: dict[int, bytes] = {}
        self.whole_texts = WholeTexts(self.token_bytes)

    def encode(self, text: str, start_token: bool = False) -> list[int]:
        """`start_token` lets the tokenizer put in front what it begins a sequence with, if anything."""
        # Only the batch form releases the GIL.
        ids: list[int] = self._library.encode_batch_fast([text], add_special_tokens=start_token)[0].ids
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        return b"".join(map(self.token_bytes, ids)).decode(errors="ignore")

    def piece(self, token_id: int) -> str:
        """A label for one token: its text, a control token's spelling, or `\\xe8` for part of a character."""
        if token_id in self._added_bytes:
            return str(self._library.id_to_token(token_id))
        return self.token_bytes(token_id).decode(errors="backslashreplace")

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds to the text: nothing for a special token."""
        if token_id not in self._bytes:
            self._bytes[token_id] = self._spell(token_id)
        return self._bytes[token_id]

    def _spell(self, token_id: int) -> bytes:
        if token_id in self._added_bytes:
            return self._added_bytes[token_id]
        spelling: str = self._library.id_to_token(token_id) or ""
        if self._byte_of_character:
            return spelling.translate(self._byte_of_character).encode("latin-1")
        if byte := _BYTE_TOKEN.fullmatch(spelling):
            return bytes.fromhex(byte[1])
        return spelling.replace("▁", " ").encode()


def _byte_alphabet() -> dict[int, int]:
    """Byte-level BPE spells a printable byte as itself, and the others, in order, as the characters from U+0100."""
    unprintable = [byte for byte in range(256) if byte == 0x20 or not chr(byte).isprintable()]
    return dict(enumerate(unprintable, start=0x100))
