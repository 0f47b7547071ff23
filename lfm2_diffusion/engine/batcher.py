"""Continuous batching: `step` runs some passes of the open sequences as one batch. It has no thread and no lock."""

import math
import time
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import reduce

from lfm2_diffusion.backends.backend import Backend
from lfm2_diffusion.backends.passes import Pass, Result
from lfm2_diffusion.decoding.frame import Frame
from lfm2_diffusion.decoding.load import Load
from lfm2_diffusion.decoding.plan import Plan
from lfm2_diffusion.decoding.sequence import DecodeState
from lfm2_diffusion.engine.kv_cache import KVCacheManager, KVSlot, common_length, common_prompt
from lfm2_diffusion.models.config import ModelConfig
from lfm2_diffusion.text.tokenizer import Tokenizer

# Work is counted in rows, and one that attends to much counts as several.
MAX_NUM_BATCHED_TOKENS = 256  # of a whole step, unless one pass is larger and cannot be cut
LONE_ROWS = 96  # of a prefill while no answer is being written: what a newcomer may have to wait for
SHARE = 2.0  # what each sequence earns in a step, in multiples of `ridge_rows`


@dataclass(eq=False)
class Sequence:
    plan: Plan
    state: DecodeState
    kv_slot: KVSlot
    leader: "Sequence | None"  # is prefilling the same prompt, so this one waits to copy it
    shared: int  # how much of it
    awaited: "Sequence | None"  # is doing work that this one can reuse, so this one begins after that

    pass_: Pass | None = None  # what is left of the waiting one
    load: Load = field(default_factory=Load)  # what it brings to the next batch
    weight: float = 1.0  # of what it earns: the answers of one request share theirs
    credit: float = 0.0  # earned while waiting
    num_computed_tokens: int = 0  # how far into its text it has come
    cached_tokens: int = 0
    passes: int = 0
    seconds: float = 0.0  # of the steps that it took part in
    paused: bool = False  # it keeps its KV cache, but has given up its place
    abandoned: bool = False  # any thread may set this, and the next step closes it

    @property
    def shared_work(self) -> Hashable:
        return self.plan.task.shared_work(self.plan)


Outcome = tuple[Sequence, Frame | Exception]  # an exception or a finish reason is the sequence's last


class Batcher:
    def __init__(
        self, config: ModelConfig, tokenizer: Tokenizer, backend: Backend, max_answers: int, pool_bytes: int
    ) -> None:
        self.max_answers, self.kv_cache = max_answers, KVCacheManager(backend, pool_bytes)
        self.sequences: list[Sequence] = []
        self.batches = 0
        self._config, self._tokenizer, self._backend, self._traits = config, tokenizer, backend, backend.traits

    @property
    def running(self) -> list[Sequence]:
        return [sequence for sequence in self.sequences if not sequence.paused]

    def open(self, plan: Plan, pool_share: float = 1.0) -> Sequence | None:
        """None while there is no room for it, within that share of the pool."""
        self._close_abandoned()
        if len(self.running) >= self.max_answers:
            return None
        state = self._state(plan)
        if not (kv_slot := self.kv_cache.take(plan, pool_share)):
            return None
        leader, shared = None, len(kv_slot.ids)
        for other in self.sequences if state.waiting and state.waiting.prefix_rows else ():
            length = common_prompt(plan, other.plan, other.plan.prompt.ids[: other.plan.prompt.common or None])
            if length > max(shared, other.num_computed_tokens):
                leader, shared = other, length
        work = plan.task.shared_work(plan)
        awaited = next((other for other in self.running if work and other.shared_work == work), None)
        self.sequences.append(Sequence(plan, state, kv_slot, leader, shared, awaited))
        return self.sequences[-1]

    def close(self, sequence: Sequence, sound: bool = True) -> None:
        if sequence in self.sequences:
            self.sequences.remove(sequence)
            self.kv_cache.give_back(sequence.kv_slot, sound)

    def step(self) -> list[Outcome]:
        """Schedule, run, record. A sequence whose pass ran to its end has a frame."""
        began = time.perf_counter()
        self._close_abandoned()
        outcomes: list[Outcome] = []
        ready: list[tuple[Sequence, Pass]] = []
        for sequence in self.running:
            try:
                if self._prepare(sequence):
                    outcomes.append(self._frame(sequence))
                elif (pass_ := sequence.pass_) and self.kv_cache.grow(sequence.kv_slot, pass_.reach, not ready):
                    ready.append((sequence, pass_))
            except Exception as error:
                outcomes.append(self._fail(sequence, error))
        batch = self._schedule(ready)
        results = self._run(batch) if batch else []
        seconds = time.perf_counter() - began
        # Each sees what those before it have just chosen, or all would take the same spare rows.
        load = reduce(Load.plus, (sequence.load for sequence in self.running), Load())
        for (sequence, pass_), result in zip(batch, results, strict=True):
            sequence.seconds += seconds
            others = sequence.state.canvas.load = load.plus(sequence.load, -1)
            try:
                if isinstance(result, Exception):
                    raise result
                if self._record(sequence, pass_, result):
                    outcomes.append(self._frame(sequence))
            except Exception as error:
                outcomes.append(self._fail(sequence, error))
            load = others.plus(sequence.load)
        return outcomes

    def _state(self, plan: Plan) -> DecodeState:
        return DecodeState(self._config.scheme, self._tokenizer, self._traits, plan)

    def _prepare(self, sequence: Sequence) -> bool:
        """Finds its next pass, less what its KV cache has. True if the sequence needs none."""
        if awaited := sequence.awaited:
            if awaited in self.running and awaited.shared_work:
                return False
            sequence.awaited, sequence.state = None, self._state(sequence.plan)
        if leader := sequence.leader:
            if leader in self.running and leader.num_computed_tokens < sequence.shared:
                return False
            sequence.leader = None
            self.kv_cache.catch_up(sequence.kv_slot)
        while sequence.pass_ is None:
            if (pass_ := sequence.state.waiting) is None:
                return True
            prompt = sequence.plan.prompt
            if not pass_.start and common_length(pass_.ids, prompt.ids) >= min(prompt.common, len(pass_.ids)) > 0:
                self.kv_cache.catch_up(sequence.kv_slot)  # its task may have run another prompt over the examples
            held = sequence.kv_slot.held_rows(pass_, self._traits.exact_rows)
            sequence.cached_tokens += max(
                min(pass_.start + held, len(sequence.plan.prompt.ids)) - max(pass_.start, sequence.num_computed_tokens),
                0,
            )
            sequence.num_computed_tokens = max(sequence.num_computed_tokens, pass_.start + held)
            if held == len(pass_.ids):
                sequence.state.record([])
            else:
                sequence.pass_ = pass_.tail(held) if held else pass_
        return False

    def _schedule(self, ready: list[tuple[Sequence, Pass]]) -> list[tuple[Sequence, Pass]]:
        """Deficit round robin: all requests earn alike, and a pass runs once its sequence has earned its cost.

        A prefill is chunked to what has been earned. So a short answer keeps its pace beside a long prompt, and between
        the large passes of a model that cannot cut them.
        """
        share = SHARE * self._traits.ridge_rows
        if len(ready) == 1:
            share = max(share, LONE_ROWS)
        # No step is empty: time moves on to when the first can run.
        lacking = min(((self._least_cost(pass_) - one.credit) / one.weight for one, pass_ in ready), default=0)
        earned = share * max(math.ceil(lacking / share), 1)
        batch: list[tuple[Sequence, Pass]] = []
        room = max(MAX_NUM_BATCHED_TOKENS, share)
        for sequence, whole in sorted(ready, key=lambda waiting: -waiting[0].credit):
            sequence.credit += earned * sequence.weight
            pass_ = self._chunk(whole, min(sequence.credit, room))
            if (cost := self._cost(pass_)) <= sequence.credit + 1e-6 and (cost <= room or not batch):
                batch.append((sequence, pass_))
                sequence.credit, room = 0.0, room - cost
        # In a steady order, as a CUDA graph is recorded for one.
        return sorted(batch, key=lambda chosen: chosen[0].kv_slot.number)

    def _chunk(self, pass_: Pass, cost: float) -> Pass:
        """The whole pass, unless it costs more and can be cut. Chunks are even, so that none is tiny."""
        if self._traits.exact_rows and self._cost(pass_) > cost:
            chunks = math.ceil(len(pass_.ids) / max(int(cost / self._row_cost(pass_.start + int(cost))), 1))
            rows = pass_.cut_at_most(math.ceil(len(pass_.ids) / chunks))
            if 0 < rows < len(pass_.ids):
                return pass_.head(rows)
        return pass_

    def _least_cost(self, pass_: Pass) -> float:
        return self._cost(self._chunk(pass_, SHARE * self._traits.ridge_rows))

    def _cost(self, pass_: Pass) -> float:
        return len(pass_.ids) * self._row_cost(pass_.kv_end[len(pass_.ids) // 2])

    def _row_cost(self, kv_end: int) -> float:
        return 1 + kv_end * self._traits.attention_cost

    def _run(self, batch: list[tuple[Sequence, Pass]]) -> list[Result | Exception]:
        """If the batch fails, each pass is tried alone, so that a fault ends only the sequence that has it."""
        self.batches += 1
        try:
            return [*self._backend.run([(sequence.kv_slot.cache, pass_) for sequence, pass_ in batch])]
        except Exception as error:
            if len(batch) == 1:
                return [error]
        return [result for one in batch for result in self._run([one])]

    def _record(self, sequence: Sequence, pass_: Pass, result: Result) -> bool:
        """True unless this was only a chunk of the waiting pass."""
        assert sequence.pass_ is not None
        sequence.kv_slot.record(pass_)
        sequence.num_computed_tokens = max(sequence.num_computed_tokens, pass_.start + pass_.prefix_rows)
        if pass_ is not sequence.pass_:
            sequence.pass_, sequence.load = sequence.pass_.tail(len(pass_.ids)), Load(prefill_rows=len(pass_.ids))
            return False
        sequence.pass_, sequence.passes = None, sequence.passes + 1
        state = sequence.state
        state.record(result)
        if pass_.outputs:
            sequence.load = Load(len(state.waiting.ids), len(state.canvas.revealed)) if state.waiting else Load()
        return True

    def _frame(self, sequence: Sequence) -> Outcome:
        frame = sequence.state.frame(sequence.passes, sequence.seconds, sequence.cached_tokens)
        if frame.finish_reason:
            self.close(sequence)
        return sequence, frame

    def _fail(self, sequence: Sequence, error: Exception) -> Outcome:
        self.close(sequence, sound=False)
        return sequence, error

    def _close_abandoned(self) -> None:
        for sequence in [sequence for sequence in self.sequences if sequence.abandoned]:
            self.close(sequence)
