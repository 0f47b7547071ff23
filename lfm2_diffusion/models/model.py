"""A model on a backend, and the cache that one answer at a time borrows from it."""

import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from torch import Tensor

from lfm2_diffusion.backends.operations import Backend
from lfm2_diffusion.backends.passes import Choice, Pass, Sampling
from lfm2_diffusion.models.card import Card
from lfm2_diffusion.text.tokenizer import Tokenizer

CACHE_STEP = 512  # capacities are multiples of this, so that the next answer usually fits the last one's cache
PREFILL_ROWS = 256  # bounds a pass's memory, and the wait before a client that left is noticed

Spans = Sequence[tuple[int, int]]


@dataclass(frozen=True)
class NoisePass(Pass):
    """A block of the scheme uniform_noise. Every row is an output, and none is written to the cache."""

    belief: Tensor | None = None  # the last pass's tempered logits, which the model sees beside the ids


@runtime_checkable
class NoiseBackend(Backend, Protocol):
    """Also runs a `NoisePass`."""

    device: str  # of its logits


class Context:
    """A cache, and which ids it holds from causal passes."""

    def __init__(self, backend: Backend, capacity: int, turn: threading.Lock) -> None:
        self.backend = backend
        self.capacity = capacity
        self.causal_ids: list[int] = []
        self.spans: Spans = ()  # of the prompt: their positions see each other both ways
        self._cache = backend.new_cache(capacity)
        self._turn = turn

    def run(self, pass_: Pass, sampling: Sampling) -> list[Choice]:
        del self.causal_ids[pass_.start :]
        with self._turn:
            return self.backend.choose(self._cache, pass_, sampling)

    def logits(self, pass_: Pass) -> Tensor:
        del self.causal_ids[pass_.start :]
        with self._turn:
            return self.backend.logits(self._cache, pass_)

    def run_causal(self, ids: Sequence[int], outputs: int, sampling: Sampling) -> Generator[None, None, list[Choice]]:
        """Brings the cache up to all of `ids`, and chooses what follows each of the last `outputs`.

        Only what the cache lacks is computed. Yields between passes, when there are several.
        """
        shared = (index for index, (old, new) in enumerate(zip(self.causal_ids, ids, strict=False)) if old != new)
        start = min(next(shared, len(self.causal_ids)), len(ids) - max(outputs, 1))
        while True:
            stop = start + PREFILL_ROWS
            while stop < self._sees(stop - 1):
                stop = self._sees(stop - 1)
            last = stop > len(ids) - max(outputs, 1)
            rows = ids[start:] if last else ids[start:stop]
            sees = [self._sees(position) for position in range(start, start + len(rows))]
            wanted = range(len(rows) - outputs, len(rows)) if last else ()
            choices = self.run(Pass(rows, start, sees, wanted), sampling if wanted else Sampling())
            self.causal_ids += rows
            if last:
                return choices
            yield
            start = stop

    def _sees(self, position: int) -> int:
        return max((stop for start, stop in self.spans if start <= position < stop), default=position + 1)


class Model:
    def __init__(self, card: Card, tokenizer: Tokenizer, backend: Backend) -> None:
        self.card = card
        self.tokenizer = tokenizer
        self.backend = backend
        self._turn = threading.Lock()
        self._spare: Context | None = None

    @contextmanager
    def context(self, positions: int, spans: Spans = ()) -> Iterator[Context]:
        """The last answer's cache if it is free and large enough, or else a new one."""
        with self._turn:
            context, self._spare = self._spare, None
        if context is None or context.capacity < positions:
            del context  # freed before the new one is made
            context = Context(self.backend, -(-positions // CACHE_STEP) * CACHE_STEP, self._turn)
        # An earlier answer may spare this one work, but must not change its bits.
        if spans or context.spans or not self.backend.exact_rows:
            context.causal_ids.clear()
        context.spans = spans
        try:
            yield context
        finally:
            self._spare = context
