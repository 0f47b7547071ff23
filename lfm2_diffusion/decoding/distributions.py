"""Logits as log-probabilities, for a search that asks several things of one row."""

import numpy as np

from lfm2_diffusion.backends.passes import Choice, Logits
from lfm2_diffusion.decoding.plan import Plan


class Distributions:
    def __init__(self, logits: Logits) -> None:
        rows = logits if isinstance(logits, np.ndarray) else logits.cpu().numpy()
        rows = rows - rows.max(1, keepdims=True)
        self.logprobs = rows - np.log(np.exp(rows).sum(1, keepdims=True))

    def of_text(self, ids: list[int]) -> float:
        """Row i is about `ids[i]`."""
        return float(self.logprobs[range(len(ids)), ids].sum())

    def likeliest(self, count: int, allowed: bytes | None = None) -> list[int]:
        """In the first row, the best first. None is impossible."""
        row = self.logprobs[0]
        if allowed:
            row = np.where(
                np.unpackbits(np.frombuffer(allowed, np.uint8), count=len(row), bitorder="little"), row, -np.inf
            )
        best = np.argpartition(-row, min(count, len(row) - 1))[:count].tolist()
        return sorted((token for token in best if row[token] > -np.inf), key=lambda token: (-row[token], token))

    def choices(self, ids: list[int], plan: Plan) -> list[Choice]:
        """In the first row, with the alternatives that the plan asks for."""
        row = self.logprobs[0]
        listed = tuple((token, float(row[token])) for token in (*plan.watched_ids, *self.likeliest(plan.alternatives)))
        return [Choice(token, float(row[token]), listed) for token in ids]
