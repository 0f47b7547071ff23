"""`drafts.safetensors`: the counts and the scorer that `convert` fits to a model's drafts.

Users keep these files, so every later release must read format 1.
"""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from lfm2_diffusion.decoding.causal.speculative.counts import NgramCounts
from lfm2_diffusion.decoding.causal.speculative.rescoring import (
    SLOT_FEATURES,
    TOKEN_FEATURES,
    DraftStatistics,
    Evidence,
    Scorer,
)
from lfm2_diffusion.errors import LoadError

FILE, FORMAT = "drafts.safetensors", "1"


def to_bytes(statistics: DraftStatistics) -> bytes:
    counts, vocab_size = statistics.evidence.counts, statistics.evidence.vocab_size
    tensors: dict[str, NDArray[Any]] = {
        "contexts": counts.contexts,
        "sizes": np.diff(counts.starts).astype(np.uint16),
        "followers": counts.followers.astype(np.min_scalar_type(vocab_size)),
        "log_counts": np.log(counts.counts).astype(np.float16),
    }
    return save(tensors | statistics.scorer._asdict(), {"format": FORMAT})


def read(folder: Path, vocab_size: int) -> DraftStatistics | None:
    """None for a folder without the file, whose drafts are then the masks' own guesses."""
    if not (folder / FILE).exists():
        return None
    try:
        with safe_open(folder / FILE, "np") as file:
            if (version := (file.metadata() or {})["format"]) != FORMAT:
                raise LoadError(f"The model's {FILE} has format {version}, which a later release wrote: upgrade.")
            starts = np.append(0, np.cumsum(file.get_tensor("sizes"))).astype(np.int32)
            counts = NgramCounts(
                file.get_tensor("contexts").astype(np.int64),
                starts,
                file.get_tensor("followers").astype(np.int32),
                np.exp(file.get_tensor("log_counts").astype(np.float32)),
            )
            scorer = Scorer(*(file.get_tensor(name).astype(np.float32) for name in Scorer._fields))
        _check(counts, scorer, vocab_size)
    except (OSError, SafetensorError, KeyError, ValueError) as error:
        raise LoadError(f"The model's {FILE} is damaged, or another model's: fetch it again, or delete it.") from error
    return DraftStatistics(Evidence(counts, vocab_size), scorer)


def _check(counts: NgramCounts, scorer: Scorer, vocab_size: int) -> None:
    hidden, entries = scorer.output_weights.size, (counts.starts[-1],)
    shapes = [(TOKEN_FEATURES, hidden), (SLOT_FEATURES, hidden), (hidden,), entries, entries, (len(counts.starts) - 1,)]
    if not (
        [array.shape for array in (*scorer, counts.followers, counts.counts, counts.contexts)] == shapes
        and np.diff(counts.starts).min() > 0
        and 0 <= counts.followers.min() <= counts.followers.max() < vocab_size
        and counts.counts.min() > 0
        and all(np.isfinite(array).all() for array in (*scorer, counts.counts))
    ):
        raise ValueError("Its tensors do not fit together.")
