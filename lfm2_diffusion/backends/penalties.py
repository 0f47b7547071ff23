"""vLLM's penalties on logits in an array. The native sampler has the same in C++, and is tested against this."""

import numpy as np
from numpy.typing import NDArray

from lfm2_diffusion.backends.passes import Penalties


def penalized(logits: NDArray[np.float32], penalties: Penalties) -> NDArray[np.float32]:
    """`logits` is [rows, vocab_size]."""
    logits = logits.copy()
    for row, drafted in zip(logits, penalties.drafted or [()] * len(logits), strict=True):
        counts = np.bincount(np.array([*penalties.answer_ids, *drafted], int), minlength=len(row))
        for token, change in penalties.bias:
            row[token] += change
        repeated = [*{*penalties.prompt_ids, *penalties.answer_ids, *drafted}]
        row[repeated] *= np.where(row[repeated] > 0, 1 / penalties.repetition, penalties.repetition)
        row -= penalties.frequency * counts + penalties.presence * (counts > 0)
    return logits
