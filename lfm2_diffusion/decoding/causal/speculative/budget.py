"""What a row of drafts must promise: as many tokens as the whole batch gives in the time that the row adds.

All answers of a batch face about the same price, so its rows go to the likeliest drafts, whichever answer has them.
A lone answer drafts widely, and a full server hardly at all. Time is counted in rows, so that runs repeat.
"""

import math

from lfm2_diffusion.backends.passes import Traits
from lfm2_diffusion.decoding.load import Load

ROW_OVERHEAD = 0.15  # the part of a row's time that does not overlap with reading the weights
LEARNING = 0.15  # how far a pass moves this answer's usual rows and tokens
USUAL_TOKENS, USUAL_ROWS = 1.7, 0.5  # before the first pass; the rows as a share of the ridge
TRUST_MEMORY, TRUST_PRIOR = 0.97, 3.0


class RowBudget:
    """For one answer."""

    def __init__(self, traits: Traits) -> None:
        self._ridge, self._attention_cost = traits.ridge_rows, traits.attention_cost
        self._rows, self._tokens = 1 + USUAL_ROWS * traits.ridge_rows, USUAL_TOKENS
        self._promised = self._accepted = 0.0

    def price(self, others: Load, position: int) -> float:
        """A row's price in accepted tokens. It rises where drafts fall short, as at a high temperature."""
        rows, overhead = self._rows + others.rows, ROW_OVERHEAD + position * self._attention_cost
        rate = (self._tokens + others.tokens) / (math.hypot(self._ridge, rows) + overhead * rows)
        rows += others.prefill_rows
        trust = (self._accepted + TRUST_PRIOR) / (self._promised + TRUST_PRIOR)
        return rate * (rows / math.hypot(self._ridge, rows) + overhead) / trust

    def record(self, rows: int, promised: float, accepted: int) -> None:
        """Of a pass: its tree's rows, and how many drafts were expected to be accepted, and were."""
        self._rows += LEARNING * (rows - self._rows)
        self._tokens += LEARNING * (1 + accepted - self._tokens)
        self._promised = TRUST_MEMORY * self._promised + promised
        self._accepted = TRUST_MEMORY * self._accepted + accepted
