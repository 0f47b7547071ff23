"""The KV caches of open and finished sequences, bounded in bytes. Prefix caching finds them again by their text."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress, count
from operator import ne
from typing import Any

from lfm2_diffusion.backends.backend import Backend
from lfm2_diffusion.backends.passes import Pass
from lfm2_diffusion.decoding.plan import Plan

GROWTH = 256  # positions that a KV cache gains at a time
MAX_IDLE = 256  # each is compared with every new prompt


def common_length(one: Sequence[int], other: Sequence[int]) -> int:
    return next(compress(count(), map(ne, one, other)), min(len(one), len(other)))


def common_prompt(plan: Plan, other: Plan, ids: Sequence[int]) -> int:
    """How much of the prompt of `plan` it could take from a KV cache in which `other` ran `ids`."""
    return common_length(plan.prompt.ids, ids) if plan.prompt.cache_key == other.prompt.cache_key else 0


@dataclass(eq=False)
class KVSlot:
    """One sequence's KV cache, and the text in it that nothing later bears on."""

    number: int  # in the order of making
    cache: Any
    capacity: int
    plan: Plan  # of the sequence that has it, or had it last
    ids: list[int] = field(default_factory=list)
    kv_end: list[int] = field(default_factory=list)  # how far each of them saw
    cuts: list[int] = field(default_factory=list)  # where the passes that wrote `ids` ended

    def held_rows(self, pass_: Pass, exact_rows: bool) -> int:
        """How many of the pass's first rows it has already. Prefix caching may save work, but not change bits."""
        places = slice(pass_.start, pass_.stop)
        same = min(common_length(self.ids[places], pass_.ids), common_length(self.kv_end[places], pass_.kv_end))
        rows = pass_.cut_at_most(same)
        if exact_rows or not rows:
            return rows
        inside = [cut for cut in (0, *self.cuts) if pass_.start <= cut <= pass_.stop]
        return rows if rows == len(pass_.ids) and inside == [pass_.start, pass_.stop] else 0

    def record(self, pass_: Pass) -> None:
        self.keep(pass_.start)
        if pass_.prefix_rows:
            self.ids += pass_.ids[: pass_.prefix_rows]
            self.kv_end += pass_.kv_end[: pass_.prefix_rows]
            self.cuts.append(len(self.ids))

    def keep(self, length: int) -> None:
        del self.ids[length:], self.kv_end[length:]
        while self.cuts and self.cuts[-1] > length:
            self.cuts.pop()


class KVCacheManager:
    def __init__(self, backend: Backend, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self.bytes = 0
        self._backend, self._traits = backend, backend.traits
        self._numbers = count()
        self._busy: list[KVSlot] = []
        self._idle: list[KVSlot] = []  # the longest unused first

    def take(self, plan: Plan, share: float = 1.0) -> KVSlot | None:
        """A KV cache with the longest cached prefix, or None while open sequences leave no room in that share.

        A sequence that is larger than the whole pool gets its cache once it is alone.
        """
        capacity = self._rounded(plan.positions - plan.room)
        if self._busy and not self._has_room(capacity, share):
            return None
        source, shared = self._best_for(plan)
        # Whoever could use these can use the new sequence's cache as well.
        outgrown = [one for one in self._idle if _is_outgrown(one, plan)]
        fitting = [one for one in outgrown if _fits(one, capacity)]
        kv_slot = source if source in fitting else fitting[-1] if fitting else self._make(plan, capacity, source)
        if kv_slot in self._idle:
            self._idle.remove(kv_slot)
        kv_slot.keep(shared if kv_slot is source else 0)
        kv_slot.plan = plan
        self._busy.append(kv_slot)
        self.catch_up(kv_slot)
        for one in outgrown:
            if one in self._idle and one.ids:
                self._drop(one)
        return kv_slot

    def grow(self, kv_slot: KVSlot, positions: int, is_first: bool) -> bool:
        """Makes it hold so many. False while open sequences leave no room, which never stops the first of them."""
        if positions <= kv_slot.capacity:
            return True
        capacity = self._rounded(max(positions, min(kv_slot.capacity + GROWTH, kv_slot.plan.positions)))
        if not (is_first or self._has_room(capacity - kv_slot.capacity)):
            return False
        self.bytes += self._size(capacity - kv_slot.capacity)
        while self._idle and self.bytes > self.limit_bytes:
            self._drop(self._idle[0])
        smaller, kv_slot.cache = kv_slot.cache, self._backend.new_cache(capacity)
        self._backend.copy_cache(smaller, kv_slot.cache, kv_slot.capacity)
        self._backend.drop_cache(smaller)
        kv_slot.capacity = capacity
        return True

    def catch_up(self, kv_slot: KVSlot) -> None:
        """Copies in more of its prompt, if another KV cache has more."""
        source, shared = self._best_for(kv_slot.plan)
        if source and shared > len(kv_slot.ids):
            self._backend.copy_cache(source.cache, kv_slot.cache, shared)
            kv_slot.ids, kv_slot.kv_end, kv_slot.cuts = list(source.ids), list(source.kv_end), list(source.cuts)
            kv_slot.keep(shared)

    def give_back(self, kv_slot: KVSlot, sound: bool = True) -> None:
        self._busy.remove(kv_slot)
        self._idle.append(kv_slot)
        if not sound or self.bytes > self.limit_bytes:
            self._drop(kv_slot)

    def shrink(self, limit_bytes: int) -> None:
        """Keeps the idle KV caches that were used last, as far as they fit."""
        for kv_slot in self._idle[::-1]:
            if self._size(kv_slot.capacity) > limit_bytes:
                self._drop(kv_slot)
            else:
                limit_bytes -= self._size(kv_slot.capacity)

    def _best_for(self, plan: Plan) -> tuple[KVSlot | None, int]:
        """Of equally good ones, the idle one that was used last."""
        shares = {one: common_prompt(plan, one.plan, one.ids) for one in reversed(self._busy + self._idle)}
        return max(shares.items(), key=lambda share: share[1], default=(None, 0))

    def _make(self, plan: Plan, capacity: int, source: KVSlot | None) -> KVSlot:
        """Makes room from the longest unused on, and from `source` last."""
        for oldest in sorted(self._idle, key=lambda one: one is source):
            if self.bytes + self._size(capacity) <= self.limit_bytes and len(self._idle) < MAX_IDLE:
                break
            if _fits(oldest, capacity):
                return oldest
            self._drop(oldest)
        kv_slot = KVSlot(next(self._numbers), self._backend.new_cache(capacity), capacity, plan)
        self.bytes += self._size(capacity)
        return kv_slot

    def _drop(self, kv_slot: KVSlot) -> None:
        self._idle.remove(kv_slot)
        self._backend.drop_cache(kv_slot.cache)
        kv_slot.cache = None
        self.bytes -= self._size(kv_slot.capacity)

    def _has_room(self, positions: int, share: float = 1.0) -> bool:
        return self._size(positions + sum(one.capacity for one in self._busy)) <= share * self.limit_bytes

    def _rounded(self, positions: int) -> int:
        return positions + -positions % self._traits.cache_step

    def _size(self, positions: int) -> int:
        return positions * self._traits.bytes_per_position


def _is_outgrown(kv_slot: KVSlot, plan: Plan) -> bool:
    """Its prompt, as far as it holds one, begins this plan's. Or it had an earlier text of the plan's series."""
    if (series := plan.task.series(plan)) and series == kv_slot.plan.task.series(kv_slot.plan):
        return True
    return common_prompt(plan, kv_slot.plan, kv_slot.ids) >= min(len(kv_slot.plan.prompt.ids), len(kv_slot.ids))


def _fits(kv_slot: KVSlot, capacity: int) -> bool:
    return capacity <= kv_slot.capacity <= 2 * capacity
