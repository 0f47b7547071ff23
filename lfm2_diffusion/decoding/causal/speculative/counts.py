"""What a model tends to write after the last one, two and three tokens. Serving never adds to these counts."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

ORDERS = 3  # the longest context, in tokens
TOKEN_BITS = 21


def context_keys(text: Sequence[int]) -> list[int]:
    """Keys for the contexts of one, two and three tokens. Where the text is too short, the key is 0."""
    keys, key = [0] * ORDERS, 0
    for order, token in enumerate(reversed(text[-ORDERS:])):
        key = keys[order] = key | (token + 1) << (TOKEN_BITS * order)
    return keys


class Context(NamedTuple):
    span: slice  # of its followers
    total: float


UNSEEN = Context(slice(0, 0), 0.0)


@dataclass(frozen=True, eq=False)
class NgramCounts:
    contexts: NDArray[np.int64]  # keys, rising
    starts: NDArray[np.int32]  # [contexts + 1]: where each one's followers begin, the commonest first
    followers: NDArray[np.int32]
    counts: NDArray[np.float32]  # by follower: the sum of the probabilities that the model gave it

    @cached_property
    def totals(self) -> NDArray[np.float32]:
        """By context."""
        return np.add.reduceat(self.counts, self.starts[:-1])

    def find(self, text: Sequence[int]) -> list[Context]:
        """The contexts in which `text` ends, by order. It avoids numpy, whose calls cost more than the search."""
        contexts, starts, totals = self._items
        found = [UNSEEN] * ORDERS
        for order, key in enumerate(context_keys(text)):
            if contexts[at := bisect_left(contexts, key, hi=len(contexts) - 1)] != key:
                break
            found[order] = Context(slice(starts[at], starts[at + 1]), totals[at])
        return found

    @cached_property
    def _items(self) -> tuple[Sequence[int], Sequence[int], Sequence[float]]:
        return self.contexts.data, self.starts.data, self.totals.data
