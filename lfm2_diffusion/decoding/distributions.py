"""Log-probabilities for the searches: from logits, summed, and drawn from among whole texts."""

import math
import random
from collections.abc import Iterable, Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from lfm2_diffusion.backends.passes import Logits, Penalties, SampledToken
from lfm2_diffusion.backends.penalties import penalized
from lfm2_diffusion.decoding.params import SamplingParams


def as_array(logits: Logits) -> NDArray[np.float32]:
    return logits if isinstance(logits, np.ndarray) else logits.cpu().numpy()


class Distributions:
    def __init__(self, logits: Logits, penalties: Penalties | None = None) -> None:
        rows = as_array(logits)
        if penalties:
            rows = penalized(rows, penalties)
        rows = rows - rows.max(1, keepdims=True)
        self.logprobs = rows - np.log(np.exp(rows).sum(1, keepdims=True))

    def of_text(self, ids: list[int]) -> float:
        """Row i is about `ids[i]`."""
        return float(self.logprobs[range(len(ids)), ids].sum())

    def likeliest(self, count: int, bitmask: bytes | None = None) -> list[int]:
        """In the first row, the best first. None is impossible."""
        if not count:
            return []
        row = self.logprobs[0]
        if bitmask:
            row = np.where(
                np.unpackbits(np.frombuffer(bitmask, np.uint8), count=len(row), bitorder="little"), row, -np.inf
            )
        best = np.argpartition(-row, min(count, len(row) - 1))[:count].tolist()
        return sorted((token for token in best if row[token] > -np.inf), key=lambda token: (-row[token], token))

    def samples(self, ids: list[int], params: SamplingParams) -> list[SampledToken]:
        """In the first row, with the alternatives that the caller asks for."""
        row, named = self.logprobs[0], params.logprob_token_ids
        listed = tuple((token, float(row[token])) for token in (*named, *self.likeliest(params.top_logprobs)))
        return [SampledToken(token, float(row[token]), listed) for token in ids]


def draw(logprobs: Sequence[float], params: SamplingParams, rng: random.Random) -> int:
    """The place of one of several texts, chosen as a token would be. Of equals, greed takes the first."""
    ranked = sorted(range(len(logprobs)), key=lambda place: -logprobs[place])
    if not params.temperature or logprobs[ranked[0]] == -math.inf:
        return ranked[0]
    tempered = (math.exp((logprobs[place] - logprobs[ranked[0]]) / params.temperature) for place in ranked)
    mass = list(accumulate(weight for weight in tempered if weight >= params.min_p))[: params.top_k or None]
    kept = 1 + sum(total < params.top_p * mass[-1] for total in mass)
    return rng.choices(ranked[:kept], cum_weights=mass[:kept])[0]


def log_sum(logprobs: Iterable[float]) -> float:
    values = list(logprobs)
    most = max(values, default=-math.inf)
    return most + math.log(math.fsum(math.exp(value - most) for value in values)) if most > -math.inf else most


def shares(logits: Sequence[float]) -> list[float]:
    total = log_sum(logits)
    return [math.exp(logit - total) for logit in logits]


def log_complement(logprob: float) -> float:
    return math.log(max(-math.expm1(logprob), 1e-7))  # float32 resolves no less
