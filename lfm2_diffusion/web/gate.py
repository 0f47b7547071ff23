"""The way to the model for the current request: its salt, its allowance and its place in the queue."""

import socket
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from operator import call
from typing import TypeVar

from flask import Response, g, request

from lfm2_diffusion.decoding.plan import Plan
from lfm2_diffusion.engine.engine import Engine
from lfm2_diffusion.engine.job import LEFT, Job, ServiceError, Step
from lfm2_diffusion.engine.service import Service
from lfm2_diffusion.settings import Settings
from lfm2_diffusion.web.callers import allowance_of, default_salt

LARGE_BODY_BYTES = 8192
STREAM_HEADERS = {"Cache-Control": "no-cache, no-transform", "X-Accel-Buffering": "no"}

Planned = TypeVar("Planned")


class Gate:
    def __init__(self, settings: Settings, service: Service) -> None:
        self._settings, self._service = settings, service
        self._large_bodies = ThreadPoolExecutor(1, "large bodies")

    def engine(self) -> Engine:
        return self._service.engine()

    def plan(self, make: Callable[[], Planned]) -> Planned:
        return self.plan_each(map(call, [make]))[0]

    def plan_each(self, parts: Iterator[Planned]) -> list[Planned]:
        """It counts against the caller's allowance, and ends when they leave. Large bodies take turns, part by part.

        Tokenising takes a core and hundreds of times the text's size, which malloc then keeps for that thread.
        """
        is_large, gone, planned = g.get("body_bytes", 0) > LARGE_BODY_BYTES, _watch_client(), list[Planned]()

        def next_part() -> list[Planned]:
            if gone():
                raise ServiceError(LEFT.code, str(LEFT))
            return [*islice(parts, 1)]

        with self._service.scheduler.planning(*allowance_of(request.remote_addr or "", self._settings)):
            while part := self._large_bodies.submit(next_part).result() if is_large else next_part():
                planned += part
        return planned

    def finish(self, plans: Sequence[Plan], write: Callable[[Iterator[Step]], bytes]) -> bytes:
        """What `write` makes of the answers' last frames. Until it is done, the request counts as open."""
        job = self._submit(plans, every_frame=False)
        try:
            return write(job.last_frames())
        finally:
            self._service.scheduler.release(job)

    def stream(self, plans: Sequence[Plan], write: Callable[[Job], Iterator[bytes]], mimetype: str) -> Response:
        """A response of what `write` makes of the job. A refusal is raised here, ahead of the first byte."""
        response = Response(iter(()), mimetype=mimetype, headers=STREAM_HEADERS)
        if request.method == "HEAD":
            return response
        job = self._submit(plans, every_frame=True)
        release = partial(self._service.scheduler.release, job)

        def chunks() -> Iterator[bytes]:
            yield from write(job)
            release()  # before the client sees the end and sends its next request

        response.response = chunks()
        response.call_on_close(release)
        return response

    def _submit(self, plans: Sequence[Plan], every_frame: bool) -> Job:
        visitor, allowance = allowance_of(request.remote_addr or "", self._settings)
        salt = default_salt(request)
        plans = [plan if plan.prompt.cache_salt else plan.with_salt(salt) for plan in plans]
        job = g.job = self._service.scheduler.submit(
            plans, visitor=visitor, allowance=allowance, gone=_watch_client(), every_frame=every_frame
        )
        return job


def _watch_client() -> Callable[[], bool]:
    """Tells whether the client has left, without a write. It never blocks, and is safe on any thread."""
    if event := request.environ.get("asgi.scope", {}).get("client_gone"):
        return lambda: bool(event.is_set())
    connection = request.environ.get("gunicorn.socket")

    def gone() -> bool:
        try:
            # Through the base class, which under TLS peeks at the raw bytes.
            return connection is not None and not socket.socket.recv(
                connection, 1, socket.MSG_PEEK | socket.MSG_DONTWAIT
            )
        except BlockingIOError:
            return False
        except OSError:
            return True

    return gone
