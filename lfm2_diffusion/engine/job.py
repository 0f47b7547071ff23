"""One request between the model's thread, which writes its events, and its own, which reads them."""

import time
from collections.abc import Callable, Iterator, Sequence
from queue import Empty, SimpleQueue
from typing import Literal, NamedTuple

from lfm2_diffusion.decoding.frame import Frame
from lfm2_diffusion.decoding.plan import Plan

# How often a reader with nothing to read looks at its client and its deadline. Each look stalls the model's threads.
POLL_SECONDS = 1.0
HEARTBEAT_SECONDS = 5.0  # an unchanged place is told again, so that proxies keep the connection
MAX_UNREAD_SLOTS = 2**19  # summed over a job's unread frames: about 17 MB

Code = Literal[
    "loading", "unavailable", "shutdown", "overloaded", "deadline", "disconnected", "unread", "internal",
    "invalid_request",
]  # fmt: skip


class ServiceError(Exception):
    """A sound request that was refused or cut short. The message is for the visitor."""

    def __init__(self, code: Code, message: str, retry_seconds: int | None = None) -> None:
        super().__init__(message)
        self.code, self.retry_seconds = code, retry_seconds


LEFT = ServiceError("disconnected", "The client left.")


class Place(NamedTuple):
    ahead: int  # 0 once it is this job's turn


class Step(NamedTuple):
    answer: int  # which of the job's plans
    frame: Frame


class Job:
    """The plans of one request, on one place in the queue. Its buffer means that the model never waits for a client."""

    def __init__(
        self, plans: Sequence[Plan], visitor: str, gone: Callable[[], bool], seconds: float, every_frame: bool
    ) -> None:
        self.plans, self.visitor = plans, visitor
        self.arrived = time.monotonic()
        self.wait_seconds: float | None = None  # None until it has begun
        self.first_reveal_seconds: float | None = None
        self.opened = self.finished = 0  # of its plans
        self.passes = self.tokens = 0
        self.outcome: Literal["done"] | Code | None = None  # as its reader saw it

        self._gone, self._every_frame = gone, every_frame
        self._deadline = self.arrived + seconds
        self._too_late = ServiceError("deadline", f"The request was not finished within {seconds:g} seconds.")
        self._events: SimpleQueue[Place | Step | ServiceError] = SimpleQueue()
        self._ahead: int | None = None
        self._released = False

    def events(self) -> Iterator[Place | Step]:
        """The job's places as they change, then its answers' frames as they come. Raises `ServiceError`."""
        unfinished, place, told = len(self.plans), Place(1), time.monotonic()
        next_look = told + POLL_SECONDS
        while unfinished:
            try:
                event = self._events.get(timeout=max(next_look - time.monotonic(), 0))
            except Empty:
                next_look = time.monotonic() + POLL_SECONDS
                if error := self.interruption():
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

    def last_frames(self) -> Iterator[Step]:
        """For a reader that writes nothing until the end, and so would not notice that its client has left."""
        for event in self.events():
            if isinstance(event, Step) and event.frame.finish_reason:
                if self._gone():
                    self.outcome = LEFT.code
                    raise ServiceError(LEFT.code, str(LEFT))
                yield event

    def interruption(self) -> ServiceError | None:
        """Why no more work should be done for it. Never blocks."""
        if self._released or self._gone():
            return LEFT
        if time.monotonic() > self._deadline:
            return self._too_late
        if self._events.qsize() * len(self.plans[0].canvas) > MAX_UNREAD_SLOTS:
            return ServiceError("unread", "The client fell too far behind the answer.")
        return None

    def tell_place(self, ahead: int) -> None:
        if ahead != self._ahead:
            self._ahead = ahead
            self._events.put(Place(ahead))

    def begin(self) -> None:
        self.wait_seconds = time.monotonic() - self.arrived
        self.tell_place(0)

    def count(self, frame: Frame) -> None:
        if frame.revealed and self.first_reveal_seconds is None:
            self.first_reveal_seconds = time.monotonic() - self.arrived
        self.passes += bool(frame.step)  # a canvas without masks takes no pass
        if frame.finish_reason:
            self.finished += 1
            self.tokens += frame.completion_tokens - frame.unused_slots

    def send(self, event: Step | ServiceError) -> None:
        if self._every_frame or isinstance(event, ServiceError) or event.frame.finish_reason:
            self._events.put(event)

    def hurry(self, deadline: float, error: ServiceError) -> None:
        if deadline < self._deadline:
            self._too_late, self._deadline = error, deadline

    def release(self) -> None:
        self._released = True
        self.outcome = self.outcome or "disconnected"
