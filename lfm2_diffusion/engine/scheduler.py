"""The queue in front of the batcher, and the loop of the one thread that steps it."""

import logging
import math
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from lfm2_diffusion.backends.budget import release_memory
from lfm2_diffusion.decoding.frame import Frame
from lfm2_diffusion.decoding.plan import Plan
from lfm2_diffusion.engine.batcher import Batcher, Outcome, Sequence
from lfm2_diffusion.engine.job import Job, ServiceError, Step
from lfm2_diffusion.errors import RequestError
from lfm2_diffusion.settings import Settings

IDLE_SECONDS, IDLE_POOL_BYTES = 120.0, 64 << 20  # after so long without work, only so much stays cached
CHOICES_POOL_SHARE = 0.75  # a job's further answers leave the rest of the pool to newcomers
FAILED = ServiceError("internal", "The model failed on this request.")

log = logging.getLogger(__name__)


@dataclass
class Totals:
    passes: int = 0
    tokens: int = 0  # the token counts are those of finished answers
    prompt_tokens: int = 0
    cached_tokens: int = 0


class Scheduler:
    """Jobs begin in order of arrival. `serve` runs on the model's thread; the rest is safe on any."""

    def __init__(self, settings: Settings) -> None:
        self.totals = Totals()
        self._settings = settings
        self._changed = threading.Condition()
        self._line: list[Job] = []  # waiting or being written
        self._open: set[Job] = set()  # the line, and finished jobs that are still being read
        self._planning: list[str] = []  # the visitors of requests that are being planned
        self._sequences: dict[Sequence, tuple[Job, int]] = {}  # the model's thread alone changes it
        self._pool_full = False
        self._closed: ServiceError | None = None
        self._step_began: float | None = None
        self._usual_seconds = 1.0

    @property
    def waiting(self) -> int:
        return sum(not job.opened for job in list(self._line))

    @property
    def busy(self) -> bool:
        return self._step_began is not None

    @property
    def open_jobs(self) -> int:
        return len(self._open) + len(self._planning)

    def check(self) -> None:
        """Raises `ServiceError` if the model takes no work."""
        if self._closed:
            raise ServiceError(self._closed.code, str(self._closed))
        began = self._step_began
        if began is not None and time.monotonic() - began > self._settings.stall_seconds:
            raise ServiceError("unavailable", "The model has stopped responding.")

    @contextmanager
    def planning(self, visitor: str, allowance: int) -> Iterator[None]:
        """Meanwhile a request counts as open, though it is no job yet."""
        with self._changed:
            self._check_room(visitor, allowance)
            self._planning.append(visitor)
        try:
            yield
        finally:
            with self._changed:
                self._planning.remove(visitor)

    def _check_room(self, visitor: str, allowance: int, is_full: bool = False) -> None:
        retry_seconds = min(math.ceil(self._usual_seconds), 60)
        if is_full or self.open_jobs >= most_open_jobs(self._settings):
            raise ServiceError("overloaded", "The queue is full.", retry_seconds)
        if sum(job.visitor == visitor for job in self._open) + self._planning.count(visitor) >= allowance:
            raise ServiceError("overloaded", "Too many requests from your address are open.", retry_seconds)

    def submit(
        self, plans: list[Plan], *, visitor: str, allowance: int, gone: Callable[[], bool], every_frame: bool = True
    ) -> Job:
        """Queues a job, which the caller must `release`. `gone` is asked before each step and must not block."""
        with self._changed:
            self.check()
            self._check_room(visitor, allowance, self.waiting - self._room() >= self._settings.queue_size)
            job = Job(plans, visitor, gone, self._settings.deadline_seconds, every_frame)
            self._line.append(job)
            self._open.add(job)
            self._tell_places()
            self._changed.notify_all()
            return job

    def release(self, job: Job) -> None:
        """Stops whatever is left of the job. Calling it again does nothing."""
        with self._changed:
            job.release()
            self._open.discard(job)
            if not job.opened and job in self._line:
                self._line.remove(job)
                self._tell_places()

    def drain(self, seconds: float) -> None:
        """Takes no more jobs, and ends those that are not done in `seconds`."""
        with self._changed:
            self._closed = ServiceError("shutdown", "The server is shutting down.")
            for job in self._line:
                job.hurry(time.monotonic() + seconds, self._closed)
            self._changed.notify_all()

    def serve(self, batcher: Batcher) -> None:
        """Runs jobs until drained."""
        try:
            while self._wait_for_work(batcher):
                self._step_began = time.monotonic()
                self._admit(batcher)
                self._deliver(batcher, batcher.step())
        finally:
            with self._changed:
                self._step_began = None
                self._closed = self._closed or ServiceError("unavailable", "The model has stopped.")
                for job in self._line:
                    job.send(self._closed)
                self._line.clear()

    def _wait_for_work(self, batcher: Batcher) -> bool:
        with self._changed:
            if not self._line:
                self._step_began = None
            is_idle = not self._changed.wait_for(lambda: self._line or self._closed, IDLE_SECONDS)
        if is_idle:
            batcher.kv_cache.shrink(IDLE_POOL_BYTES)
            release_memory()
        with self._changed:
            self._changed.wait_for(lambda: self._line or self._closed)
            return bool(self._line)

    def _admit(self, batcher: Batcher) -> None:
        """A place goes to the job that has the fewest. One that has none takes it from a job with several, whose answer
        pauses: so a request of many choices shuts nobody out."""
        with self._changed:
            self._pool_full, has_room = False, True
            while True:
                running = {sequence: self._sequences[sequence][0] for sequence in batcher.running}
                places = Counter(running.values())
                paused = {job: sequence for sequence, (job, _) in reversed(self._sequences.items()) if sequence.paused}
                wanting = (job for job in self._line if job in paused or (has_room and job.opened < len(job.plans)))
                if not (job := min(wanting, key=places.__getitem__, default=None)):
                    break
                if len(running) >= batcher.max_answers:
                    [(richest, most)] = places.most_common(1)
                    if places[job] or most == 1:
                        break
                    next(sequence for sequence in reversed(running) if running[sequence] is richest).paused = True
                if job in paused:
                    paused[job].paused = False
                elif not (has_room := self._open_next(batcher, job, CHOICES_POOL_SHARE if places[job] else 1.0)):
                    self._pool_full = not places[job]
            for sequence, owner in running.items():
                sequence.weight = min(places.values()) / places[owner]
            self._tell_places()

    def _open_next(self, batcher: Batcher, job: Job, pool_share: float) -> bool:
        """Opens the job's next answer, or ends the job. False if the pool has no room."""
        if error := job.interruption():
            self._end(batcher, job, error)
            return True
        try:
            sequence = batcher.open(job.plans[job.opened], pool_share)
        except Exception as failure:
            self._end(batcher, job, _for_the_visitor(failure))
            return True
        if sequence:
            if not job.opened:
                job.begin()
            self._sequences[sequence] = job, job.opened
            job.opened += 1
        return bool(sequence)

    def _deliver(self, batcher: Batcher, outcomes: list[Outcome]) -> None:
        # Asked first: that lets go of the GIL, which a woken reader would keep while the model waits.
        errors = {job: job.interruption() for job in {job for job, _ in self._sequences.values()}}
        with self._changed:
            for sequence, outcome in outcomes:
                if sequence not in self._sequences:  # another answer of its job has failed
                    continue
                job, index = self._sequences[sequence]
                if isinstance(outcome, Exception):
                    self._end(batcher, job, _for_the_visitor(outcome))
                    continue
                self._count(job, sequence.plan, outcome)
                if outcome.finish_reason:
                    del self._sequences[sequence]
                if job.finished == len(job.plans):
                    self._end(batcher, job, Step(index, outcome))
                else:
                    job.send(Step(index, outcome))
            for job, error in errors.items():
                if error and job in self._line:
                    self._end(batcher, job, error)

    def _count(self, job: Job, plan: Plan, frame: Frame) -> None:
        job.count(frame)
        self.totals.passes += bool(frame.step)
        if frame.finish_reason:
            self.totals.tokens += frame.completion_tokens - frame.unused_slots
            self.totals.prompt_tokens += len(plan.prompt.ids)
            self.totals.cached_tokens += frame.cached_tokens

    def _end(self, batcher: Batcher, job: Job, last_event: Step | ServiceError) -> None:
        """The job leaves the line before its reader hears of it, so that the client's next request finds its place."""
        for sequence in [sequence for sequence, (owner, _) in self._sequences.items() if owner is job]:
            batcher.close(sequence)
            del self._sequences[sequence]
        if job.passes and job.wait_seconds is not None:
            self._usual_seconds += 0.2 * (time.monotonic() - job.arrived - job.wait_seconds - self._usual_seconds)
        self._line.remove(job)
        job.send(last_event)

    def _room(self) -> int:
        """How many more jobs could begin now."""
        return 0 if self._pool_full else self._settings.max_answers - len({job for job, _ in self._sequences.values()})

    def _tell_places(self) -> None:
        """A job's place is how many jobs must end before it begins. One that need not wait hears when it has."""
        for ahead, job in enumerate((job for job in self._line if not job.opened), 1 - self._room()):
            if ahead > 0:
                job.tell_place(ahead)


def most_open_jobs(settings: Settings) -> int:
    """Each holds a thread of the server. Beyond a full line there is room for as many slow readers, and some."""
    return 2 * (settings.queue_size + settings.max_answers) + 14


def _for_the_visitor(failure: Exception) -> ServiceError:
    """A grammar may meet its limit only part of the way through an answer."""
    if isinstance(failure, RequestError):
        return ServiceError("invalid_request", str(failure))
    log_failure(failure)
    return FAILED


def log_failure(error: BaseException) -> None:
    """Where a request failed, without the exception's message, which may quote the prompt."""
    log.error(
        "A request failed with %s at\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
    )
