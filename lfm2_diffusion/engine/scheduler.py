"""The queue in front of the one thread that owns the model.

Frames go into each job's own buffer, so the model never waits for a client.
"""

import logging
import math
import threading
import time
import traceback
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from queue import Empty, SimpleQueue
from typing import Literal, NamedTuple

from lfm2_diffusion.decoding.frame import Frame
from lfm2_diffusion.decoding.plan import Plan

# How often a reader with nothing to read looks at its client and its deadline. Each look stalls the model's threads.
POLL_SECONDS = 1.0
HEARTBEAT_SECONDS = 5.0  # an unchanged place is told again, so that proxies keep the connection
MAX_UNREAD_SLOTS = 2**19  # summed over a job's unread frames: about 17 MB

Code = Literal[
    "loading", "unavailable", "shutdown", "overloaded", "deadline", "disconnected", "unread", "internal"
]  # fmt: skip

log = logging.getLogger(__name__)


class ServiceError(Exception):
    """A sound request that was refused or cut short. The message is for the visitor."""

    def __init__(self, code: Code, message: str, retry_seconds: int | None = None) -> None:
        super().__init__(message)
        self.code, self.retry_seconds = code, retry_seconds


class Place(NamedTuple):
    ahead: int  # 0 once it is this job's turn


class Step(NamedTuple):
    answer: int  # which of the job's plans
    frame: Frame


class Job:
    """The plans of one request. They run one after another, on one place in the queue."""

    def __init__(self, plans: Sequence[Plan], visitor: str, gone: Callable[[], bool], seconds: float) -> None:
        self.plans, self.visitor = plans, visitor
        self.arrived = time.monotonic()
        self.wait_seconds: float | None = None
        self.first_reveal_seconds: float | None = None
        self.passes = self.tokens = 0
        self.outcome: Literal["done"] | Code | None = None  # as its reader saw it

        self._gone = gone
        self._deadline = self.arrived + seconds
        self._too_late = ServiceError("deadline", f"The request was not finished within {seconds:g} seconds.")
        self._events: SimpleQueue[Place | Step | ServiceError] = SimpleQueue()
        self._released = False

    def events(self) -> Iterator[Place | Step]:
        """The job's places as they change, then its frames. Raises `ServiceError`."""
        unfinished, place, told = len(self.plans), Place(0), time.monotonic()
        next_look = told + POLL_SECONDS
        while unfinished:
            try:
                event = self._events.get(timeout=max(next_look - time.monotonic(), 0))
            except Empty:
                next_look = time.monotonic() + POLL_SECONDS
                if error := self._interruption():
                    event = error
                elif place.ahead and time.monotonic() - told > HEARTBEAT_SECONDS:
                    event = place
                else:
                    continue
            if isinstance(event, ServiceError):
                self.outcome = event.code
                raise ServiceError(event.code, str(event))
            if isinstance(event, Place):
                place, told = event, time.monotonic()
            elif event.frame.finish_reason:
                unfinished -= 1
            yield event
        self.outcome = "done"

    def _interruption(self) -> ServiceError | None:
        if self._released or self._gone():
            return ServiceError("disconnected", "The client left.")
        if time.monotonic() > self._deadline:
            return self._too_late
        if self._events.qsize() * len(self.plans[0].canvas) > MAX_UNREAD_SLOTS:
            return ServiceError("unread", "The client fell too far behind the answer.")
        return None


class Scheduler:
    """First come, first served. `serve` runs on the model's thread; the rest is safe on any."""

    def __init__(self, *, queue_size: int, deadline_seconds: float, stall_seconds: float) -> None:
        self._queue_size, self._deadline_seconds, self._stall_seconds = queue_size, deadline_seconds, stall_seconds
        self.passes = self.tokens = 0
        self._changed = threading.Condition()
        self._line: list[Job] = []  # the first one has the model
        self._open: set[Job] = set()  # the line, and finished jobs that are still being read
        self._closed: ServiceError | None = None
        self._pass_began: float | None = None
        self._usual_seconds = 1.0

    @property
    def waiting(self) -> int:
        return max(len(self._line) - 1, 0)

    @property
    def busy(self) -> bool:
        return self._pass_began is not None

    @property
    def open_jobs(self) -> int:
        return len(self._open)

    def check(self) -> None:
        """Raises `ServiceError` if the model takes no work."""
        if self._closed:
            raise ServiceError(self._closed.code, str(self._closed))
        began = self._pass_began
        if began is not None and time.monotonic() - began > self._stall_seconds:
            raise ServiceError("unavailable", "The model has stopped responding.")

    def submit(self, plans: Sequence[Plan], *, visitor: str, allowance: int, gone: Callable[[], bool]) -> Job:
        """Queues a job, which the caller must `release`. `gone` is asked before each pass and must not block."""
        with self._changed:
            self.check()
            retry_seconds = min(math.ceil(self._usual_seconds), 60)
            if len(self._line) > self._queue_size or len(self._open) >= most_open_jobs(self._queue_size):
                raise ServiceError("overloaded", "The queue is full.", retry_seconds)
            if sum(job.visitor == visitor for job in self._open) >= allowance:
                raise ServiceError("overloaded", "Too many requests from your address are open.", retry_seconds)
            job = Job(plans, visitor, gone, self._deadline_seconds)
            job._events.put(Place(len(self._line)))
            self._line.append(job)
            self._open.add(job)
            self._changed.notify()
            return job

    def release(self, job: Job) -> None:
        """Stops whatever is left of the job. Calling it again does nothing."""
        with self._changed:
            job._released = True
            job.outcome = job.outcome or "disconnected"
            self._open.discard(job)
            self._leave_line(job)

    def drain(self, seconds: float) -> None:
        """Takes no more jobs, and ends those that are not done in `seconds`."""
        with self._changed:
            self._closed = ServiceError("shutdown", "The server is shutting down.")
            deadline = time.monotonic() + seconds
            for job in self._line:
                if deadline < job._deadline:
                    job._too_late, job._deadline = self._closed, deadline
            self._changed.notify()

    def serve(self, run: Callable[[Plan], Generator[Frame, None, None]]) -> None:
        """Runs jobs until drained."""
        try:
            while job := self._next_job():
                began = time.monotonic()
                job.wait_seconds = began - job.arrived
                last_event = self._work(job, run)
                if job.passes:
                    self._usual_seconds += 0.2 * (time.monotonic() - began - self._usual_seconds)
                # In this order, so that a client's next request does not queue behind its last.
                self._leave_line(job)
                job._events.put(last_event)
        finally:
            with self._changed:
                self._closed = self._closed or ServiceError("unavailable", "The model has stopped.")
                for job in self._line:
                    job._events.put(self._closed)
                self._line.clear()

    def _next_job(self) -> Job | None:
        with self._changed:
            self._changed.wait_for(lambda: self._line or self._closed)
            return self._line[0] if self._line else None

    def _work(self, job: Job, run: Callable[[Plan], Generator[Frame, None, None]]) -> Step | ServiceError:
        """Sends the job every event but the last, which it returns."""
        try:
            if error := job._interruption():
                return error
            self._pass_began = time.monotonic()
            for answer, plan in enumerate(job.plans):
                with closing(run(plan)) as frames:
                    for frame in frames:
                        self._count(job, frame)
                        if frame.finish_reason and answer == len(job.plans) - 1:
                            return Step(answer, frame)
                        # Asked first: it lets go of the GIL, which a woken reader would keep while the model waits.
                        error = job._interruption()
                        job._events.put(Step(answer, frame))
                        if error:
                            return error
            raise RuntimeError("The frames ended without a finish reason.")
        except Exception as error:
            log_failure(error)
            return ServiceError("internal", "The model failed on this request.")
        finally:
            self._pass_began = None

    def _count(self, job: Job, frame: Frame) -> None:
        now = self._pass_began = time.monotonic()
        if frame.revealed and job.first_reveal_seconds is None:
            job.first_reveal_seconds = now - job.arrived
        if frame.step:  # a canvas without masks takes no pass
            job.passes += 1
            self.passes += 1
        if frame.finish_reason:
            job.tokens += frame.completion_tokens
            self.tokens += frame.completion_tokens

    def _leave_line(self, job: Job) -> None:
        with self._changed:
            if job in self._line:
                index = self._line.index(job)
                del self._line[index]
                for ahead, follower in enumerate(self._line[index:], index):
                    follower._events.put(Place(ahead))


def most_open_jobs(queue_size: int) -> int:
    """Each holds a thread of the server. Beyond a full line there is room for as many slow readers, and some."""
    return 2 * queue_size + 16


def log_failure(error: BaseException) -> None:
    """Where a request failed, without the exception's message, which may quote the prompt."""
    log.error(
        "A request failed with %s at\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
    )
