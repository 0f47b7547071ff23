"""Several continuations of one text in one pass, so that they share a read of the weights and the text's KV cache."""

from collections.abc import Iterable, Sequence

from lfm2_diffusion.backends.passes import Pass, Sampling

MAX_BRANCH_ROWS = 256  # of one pass, unless one branch has more: it cannot be cut, so other sequences wait for it


class Branches:
    """Builds the pass. A branch sees the KV cache up to the place where it forks, and then itself."""

    def __init__(self, stem: Pass) -> None:
        """The stem's rows come first. It may have none, and then only says where the branches begin."""
        self._start, self._ids, self._kv_end = stem.start, list(stem.ids), list(stem.kv_end)
        self._outputs, self._prefix_rows = list(stem.outputs), stem.prefix_rows
        self._use_lora, self._kv_skip = list(stem.use_lora or [False] * len(stem.ids)), [(0, 0)] * len(stem.ids)
        self._skip = (0, 0)

    @property
    def stop(self) -> int:
        return self._start + len(self._ids)

    def fork(self, place: int) -> "Branches":
        """Begins a branch. A row can skip only one range, so no other branch may lie before `place`."""
        self._skip = (place, self.stop) if place < self.stop else (0, 0)
        return self

    def add(self, ids: Sequence[int], outputs: Iterable[int], both_ways: bool = False, use_lora: bool = False) -> range:
        """Lengthens the last branch, or at first the stem. Returns where its `outputs` are among those of the pass."""
        start, stop, first = self.stop, self.stop + len(ids), len(self._outputs)
        if self._prefix_rows == len(self._ids) and self._skip == (0, 0) and not (both_ways or use_lora):
            self._prefix_rows += len(ids)
        self._outputs += [len(self._ids) + row for row in outputs]
        self._ids += ids
        self._kv_end += [stop] * len(ids) if both_ways else range(start + 1, stop + 1)
        self._use_lora += [use_lora] * len(ids)
        self._kv_skip += [self._skip] * len(ids)
        return range(first, len(self._outputs))

    def pass_(self, sampling: Sampling | None) -> Pass:
        rows = self._ids, self._start, self._kv_end, self._outputs
        return Pass(*rows, sampling, self._use_lora, self._kv_skip, self._prefix_rows)
