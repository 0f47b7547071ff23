"""The open answers, and `step`, which runs some of their passes as one batch. It has no thread and takes no lock."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

from lfm2_diffusion.backends.backend import Backend
from lfm2_diffusion.backends.passes import Pass, Result
from lfm2_diffusion.decoding.frame import Frame
from lfm2_diffusion.decoding.plan import Plan
from lfm2_diffusion.decoding.sequence import Writing
from lfm2_diffusion.engine.kv_cache import Context, Pool, common_prompt
from lfm2_diffusion.models.config import Card
from lfm2_diffusion.text.tokenizer import Tokenizer

# Work is counted in rows, and one that attends to much counts as several.
STEP_ROWS = 256  # of a whole step, unless one pass is larger and cannot be cut
LONE_ROWS = 96  # of a prompt while no answer is being written: what a newcomer may have to wait for
SHARE = 2.0  # what each answer earns in a step, in multiples of the rows that a pass gets for free


@dataclass(eq=False)
class Answer:
    plan: Plan
    writing: Writing
    context: Context
    leader: "Answer | None"  # is reading the same prompt, so this one waits to copy it
    shared: int  # how much of it

    pass_: Pass | None = None  # what is left of the waiting one
    credit: float = 0.0  # earned while waiting
    read: int = 0  # how far into its text it has come
    cached_tokens: int = 0
    passes: int = 0
    seconds: float = 0.0  # of the steps that it took part in
    paused: bool = False  # it keeps its cache, but has given up its place
    abandoned: bool = False  # any thread may set this, and the next step closes it


Outcome = tuple[Answer, Frame | Exception]  # an exception or a finish reason is the answer's last


class Batcher:
    def __init__(self, card: Card, tokenizer: Tokenizer, backend: Backend, max_answers: int, pool_bytes: int) -> None:
        self.max_answers, self.pool = max_answers, Pool(backend, pool_bytes)
        self.answers: list[Answer] = []
        self.batches = 0
        self._card, self._tokenizer, self._backend, self._traits = card, tokenizer, backend, backend.traits

    @property
    def running(self) -> list[Answer]:
        return [answer for answer in self.answers if not answer.paused]

    def open(self, plan: Plan, pool_share: float = 1.0) -> Answer | None:
        """None while there is no room for it, within that share of the pool."""
        self._close_abandoned()
        if len(self.running) >= self.max_answers:
            return None
        writing = Writing(self._card, self._tokenizer, self._traits, plan)
        if not (context := self.pool.take(plan, pool_share)):
            return None
        leader, shared = None, len(context.ids)
        for other in self.answers if writing.waiting and writing.waiting.prefix_rows else ():
            if (length := common_prompt(plan, other.plan, other.plan.prompt_ids)) > max(shared, other.read):
                leader, shared = other, length
        self.answers.append(Answer(plan, writing, context, leader, shared))
        return self.answers[-1]

    def close(self, answer: Answer, sound: bool = True) -> None:
        if answer in self.answers:
            self.answers.remove(answer)
            self.pool.give_back(answer.context, sound)

    def step(self) -> list[Outcome]:
        """Schedule, run, record. An answer whose pass ran to its end has a frame."""
        began = time.perf_counter()
        self._close_abandoned()
        outcomes: list[Outcome] = []
        for answer in self.running:
            try:
                if self._prepare(answer):
                    outcomes.append(self._frame(answer))
            except Exception as error:
                outcomes.append(self._fail(answer, error))
        batch = self._schedule([(answer, answer.pass_) for answer in self.running if answer.pass_])
        results = self._run(batch) if batch else []
        seconds = time.perf_counter() - began
        for (answer, pass_), result in zip(batch, results, strict=True):
            answer.seconds += seconds
            try:
                if isinstance(result, Exception):
                    raise result
                if self._record(answer, pass_, result):
                    outcomes.append(self._frame(answer))
            except Exception as error:
                outcomes.append(self._fail(answer, error))
        return outcomes

    def _prepare(self, answer: Answer) -> bool:
        """Finds its next pass, less what its cache has. True if the answer needs none."""
        if leader := answer.leader:
            if leader in self.running and leader.read < answer.shared:
                return False
            answer.leader = None
            self.pool.catch_up(answer.context)
        while answer.pass_ is None:
            if (pass_ := answer.writing.waiting) is None:
                return True
            held = answer.context.held_rows(pass_, self._traits.exact_rows)
            answer.cached_tokens += max(
                min(pass_.start + held, len(answer.plan.prompt_ids)) - max(pass_.start, answer.read), 0
            )
            answer.read = max(answer.read, pass_.start + held)
            if held == len(pass_.ids):
                answer.writing.record([])
            else:
                answer.pass_ = pass_.tail(held) if held else pass_
        return False

    def _schedule(self, ready: Sequence[tuple[Answer, Pass]]) -> list[tuple[Answer, Pass]]:
        """Deficit round robin: all earn alike, and a pass runs once its answer has earned its cost.

        A prompt is cut to what has been earned. So a short answer keeps its pace beside a long prompt, and between the
        large passes of a model that cannot cut them.
        """
        share = SHARE * self._traits.free_rows
        if len(ready) == 1:
            share = max(share, LONE_ROWS)
        # No step is empty: time moves on to when the first can run.
        lacking = min((self._least_cost(pass_) - answer.credit for answer, pass_ in ready), default=0)
        earned = share * max(math.ceil(lacking / share), 1)
        batch: list[tuple[Answer, Pass]] = []
        room = max(STEP_ROWS, share)
        for answer, whole in sorted(ready, key=lambda waiting: -waiting[0].credit):
            answer.credit += earned
            pass_ = self._piece(whole, min(answer.credit, room))
            if (cost := self._cost(pass_)) <= answer.credit + 1e-6 and (cost <= room or not batch):
                batch.append((answer, pass_))
                answer.credit, room = 0.0, room - cost
        # In a steady order, as a CUDA graph is recorded for one.
        return sorted(batch, key=lambda chosen: chosen[0].context.number)

    def _piece(self, pass_: Pass, cost: float) -> Pass:
        """The whole pass, unless it costs more and can be cut."""
        if self._traits.exact_rows and self._cost(pass_) > cost:
            rows = pass_.cut_at_most(max(int(cost / self._row_cost(pass_.start + int(cost))), 1))
            if 0 < rows < len(pass_.ids):
                return pass_.head(rows)
        return pass_

    def _least_cost(self, pass_: Pass) -> float:
        return self._cost(self._piece(pass_, SHARE * self._traits.free_rows))

    def _cost(self, pass_: Pass) -> float:
        return len(pass_.ids) * self._row_cost(pass_.sees[len(pass_.ids) // 2])

    def _row_cost(self, sees: int) -> float:
        return 1 + sees * self._traits.attention_cost

    def _run(self, batch: Sequence[tuple[Answer, Pass]]) -> Sequence[Result | Exception]:
        """If the batch fails, each pass is tried alone, so that a fault ends only the answer that has it."""
        self.batches += 1
        try:
            return self._backend.run([(answer.context.cache, pass_) for answer, pass_ in batch])
        except Exception as error:
            if len(batch) == 1:
                return [error]
        return [result for one in batch for result in self._run([one])]

    def _record(self, answer: Answer, pass_: Pass, result: Result) -> bool:
        """True unless this was only a piece of the waiting pass."""
        assert answer.pass_ is not None
        answer.context.record(pass_)
        answer.read = max(answer.read, pass_.start + pass_.prefix_rows)
        if pass_ is not answer.pass_:
            answer.pass_ = answer.pass_.tail(len(pass_.ids))
            return False
        answer.pass_, answer.passes = None, answer.passes + 1
        answer.writing.record(result)
        return True

    def _frame(self, answer: Answer) -> Outcome:
        frame = answer.writing.frame(answer.passes, answer.seconds, answer.cached_tokens)
        if frame.finish_reason:
            self.close(answer)
        return answer, frame

    def _fail(self, answer: Answer, error: Exception) -> Outcome:
        self.close(answer, sound=False)
        return answer, error

    def _close_abandoned(self) -> None:
        for answer in [answer for answer in self.answers if answer.abandoned]:
            self.close(answer)
