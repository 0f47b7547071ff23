"""Finds a token to stand for a mask, so that the vocabulary need not grow."""

import re

from lfm2_diffusion.errors import LoadError
from lfm2_diffusion.models.model import Checkpoint
from lfm2_diffusion.text.tokenizer import REASONING_TAGS

SPARE = re.compile(r"mask|unused|reserved|empty|pad", re.IGNORECASE)


def find_mask(checkpoint: Checkpoint) -> int:
    """A control token that no chat has: the last one whose name says that it is spare, or else the last one."""
    config, source, tokenizer = checkpoint.config, checkpoint.source, checkpoint.tokenizer
    template, spellings = source.template(), source.tokenizer_config.spellings
    named = (spelling for name, spelling in spellings.items() if name in ("bos_token", "eos_token") or name in template)
    needed = {*REASONING_TAGS, *named}
    unused = [
        (bool(SPARE.search(spelling)), token)
        for spelling, token in tokenizer.control_ids.items()
        if spelling not in template
        and spelling not in needed
        and token < config.vocab_size
        and token not in (*config.eos_token_ids, *tokenizer.bos_token_ids)
    ]
    if not unused:
        raise LoadError(
            "The tokenizer has no unused special token to serve as a mask: add one, or choose another model."
        )
    return max(unused)[1]
