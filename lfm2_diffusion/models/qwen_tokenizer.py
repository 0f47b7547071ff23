"""Qwen's tokenizer, from checkpoints whose tokenizer.json is missing or lacks their added tokens."""

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers

from lfm2_diffusion.errors import LoadError
from lfm2_diffusion.models.source import Source
from lfm2_diffusion.text.tokenizer import Tokenizer

FILES = ("vocab.json", "merges.txt")
PIECES = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def read(source: Source) -> Tokenizer:
    is_parts = not source.file("tokenizer.json").exists() and source.file(FILES[0]).exists()
    library = _from_parts(source) if is_parts else source.tokenizer_library()
    known = library.get_added_tokens_decoder()
    for token_id, token in sorted(source.tokenizer_config.added_tokens_decoder.items()):
        if token_id not in known:
            library.add_tokens([AddedToken(token.content, special=token.special, normalized=False)])
            if library.token_to_id(token.content) != token_id:
                raise LoadError(f"The tokenizer's files disagree on {token.content}: fetch them again.")
    return Tokenizer(library)


def _from_parts(source: Source) -> tokenizers.Tokenizer:
    try:
        library = tokenizers.Tokenizer(models.BPE.from_file(*(str(source.file(name)) for name in FILES)))
    except Exception as error:  # the library raises no narrower kind
        raise LoadError("vocab.json or merges.txt is missing or cut short: fetch both again.") from error
    library.normalizer, library.decoder = normalizers.NFC(), decoders.ByteLevel()
    library.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(PIECES), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    return library
