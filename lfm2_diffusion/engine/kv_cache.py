"""The caches of open and of finished answers, bounded in bytes, and found again by the prefix that they hold."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress, count
from operator import ne
from typing import Any

from lfm2_diffusion.backends.backend import Backend
from lfm2_diffusion.backends.passes import Pass
from lfm2_diffusion.decoding.plan import Plan

MAX_IDLE = 256  # each is compared with every new prompt


def common_length(one: Sequence[int], other: Sequence[int]) -> int:
    return next(compress(count(), map(ne, one, other)), min(len(one), len(other)))


def common_prompt(plan: Plan, other: Plan, ids: Sequence[int]) -> int:
    """How much of the prompt of `plan` it could take from a cache in which `other` ran `ids`."""
    alike = plan.cache_salt == other.cache_salt and plan.read.bidirectional_spans == other.read.bidirectional_spans
    return common_length(plan.prompt_ids, ids) if alike else 0


@dataclass(eq=False)
class Context:
    """A cache, and the causal text that it holds."""

    number: int  # in the order of making
    cache: Any
    capacity: int
    plan: Plan  # of the answer that has it, or had it last
    ids: list[int] = field(default_factory=list)
    cuts: list[int] = field(default_factory=list)  # where the passes that wrote `ids` ended

    def held_rows(self, pass_: Pass, exact_rows: bool) -> int:
        """How many of the pass's first rows it has already. Reuse may spare an answer work, but not change its bits."""
        rows = pass_.cut_at_most(common_length(self.ids[pass_.start : pass_.stop], pass_.ids))
        if exact_rows or not rows:
            return rows
        inside = [cut for cut in (0, *self.cuts) if pass_.start <= cut <= pass_.stop]
        return rows if rows == len(pass_.ids) and inside == [pass_.start, pass_.stop] else 0

    def record(self, pass_: Pass) -> None:
        self.keep(pass_.start)
        if pass_.prefix_rows:
            self.ids += pass_.ids[: pass_.prefix_rows]
            self.cuts.append(len(self.ids))

    def keep(self, length: int) -> None:
        del self.ids[length:]
        while self.cuts and self.cuts[-1] > length:
            self.cuts.pop()


class Pool:
    def __init__(self, backend: Backend, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self.bytes = 0
        self._backend, self._traits = backend, backend.traits
        self._numbers = count()
        self._busy: list[Context] = []
        self._idle: list[Context] = []  # the longest unused first

    def take(self, plan: Plan, share: float = 1.0) -> Context | None:
        """A cache with as much of the prompt as any has, or None while open answers leave no room in that share.

        An answer that is larger than the whole pool gets its cache once it is alone.
        """
        capacity = plan.positions + -plan.positions % self._traits.cache_step
        if self._busy and self._size(capacity + sum(one.capacity for one in self._busy)) > share * self.limit_bytes:
            return None
        source, shared = self._best_for(plan)
        # Whoever could use these can use the new answer's cache as well.
        outgrown = [one for one in self._idle if _is_outgrown(one, plan)]
        fitting = [one for one in outgrown if _fits(one, capacity)]
        context = source if source in fitting else fitting[-1] if fitting else self._make(plan, capacity, source)
        if context in self._idle:
            self._idle.remove(context)
        context.keep(shared if context is source else 0)
        context.plan = plan
        self._busy.append(context)
        self.catch_up(context)
        for one in outgrown:
            if one in self._idle and one.ids:
                self._drop(one)
        return context

    def catch_up(self, context: Context) -> None:
        """Copies in more of its prompt, if another cache has more."""
        source, shared = self._best_for(context.plan)
        if source and shared > len(context.ids):
            self._backend.copy_cache(source.cache, context.cache, shared)
            context.ids, context.cuts = list(source.ids), list(source.cuts)
            context.keep(shared)

    def give_back(self, context: Context, sound: bool = True) -> None:
        self._busy.remove(context)
        self._idle.append(context)
        if not sound or self.bytes > self.limit_bytes:
            self._drop(context)

    def shrink(self, limit_bytes: int) -> None:
        """Keeps the idle caches that were used last, as far as they fit."""
        for context in self._idle[::-1]:
            if self._size(context.capacity) > limit_bytes:
                self._drop(context)
            else:
                limit_bytes -= self._size(context.capacity)

    def _best_for(self, plan: Plan) -> tuple[Context | None, int]:
        """Of equally good ones, the idle one that was used last."""
        shares = {one: common_prompt(plan, one.plan, one.ids) for one in reversed(self._busy + self._idle)}
        return max(shares.items(), key=lambda share: share[1], default=(None, 0))

    def _make(self, plan: Plan, capacity: int, source: Context | None) -> Context:
        """Makes room from the longest unused on, and from `source` last."""
        for oldest in sorted(self._idle, key=lambda one: one is source):
            if self.bytes + self._size(capacity) <= self.limit_bytes and len(self._idle) < MAX_IDLE:
                break
            if _fits(oldest, capacity):
                return oldest
            self._drop(oldest)
        context = Context(next(self._numbers), self._backend.new_cache(capacity), capacity, plan)
        self.bytes += self._size(capacity)
        return context

    def _drop(self, context: Context) -> None:
        self._idle.remove(context)
        self._backend.drop_cache(context.cache)
        context.cache = None
        self.bytes -= self._size(context.capacity)

    def _size(self, positions: int) -> int:
        return positions * self._traits.bytes_per_position


def _is_outgrown(context: Context, plan: Plan) -> bool:
    """Its prompt, as far as it holds one, begins this plan's."""
    return common_prompt(plan, context.plan, context.ids) >= min(len(context.plan.prompt_ids), len(context.ids))


def _fits(context: Context, capacity: int) -> bool:
    return capacity <= context.capacity <= 2 * capacity
