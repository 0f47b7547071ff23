"""Token healing. A text that ends in a space or inside a word ends in tokens that the model has rarely seen there.

So those are taken back, and the model chooses between them and each longer token that would cover them.
"""

from collections.abc import Sequence
from itertools import takewhile

from lfm2_diffusion.text.tokenizer import PARTIAL, Tokenizer

MAX_TAKEN_BACK = 3  # tokens


def taken_back(tokenizer: Tokenizer, ids: Sequence[int]) -> tuple[int, ...]:
    """The most of the last tokens that a longer one could cover. The first always stays, to predict from."""
    backwards = reversed(ids[max(len(ids) - MAX_TAKEN_BACK, 1) :])
    last = tuple(takewhile(lambda token: tokenizer.whole_texts[token] not in (None, "", PARTIAL), backwards))[::-1]
    return next((last[first:] for first in range(len(last)) if covering(tokenizer, last[first:])), ())


def covering(tokenizer: Tokenizer, ids: Sequence[int]) -> list[int]:
    """The tokens whose text begins with that of `ids`, and goes on."""
    return tokenizer.longer_tokens(b"".join(map(tokenizer.token_bytes, ids)))
