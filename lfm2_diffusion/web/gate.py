"""The way to the model for the current request: its key, its allowance and its place in the queue."""

import hmac
import ipaddress
import socket
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from flask import Response, g, request
from werkzeug.datastructures import WWWAuthenticate
from werkzeug.exceptions import Unauthorized

from lfm2_diffusion.decoding.plan import Plan
from lfm2_diffusion.engine.engine import Engine
from lfm2_diffusion.engine.job import Job, Step
from lfm2_diffusion.engine.service import Service
from lfm2_diffusion.settings import Settings

PUBLIC_ALLOWANCE = 16
LARGE_BODY_BYTES = 8192
STREAM_HEADERS = {"Cache-Control": "no-cache, no-transform", "X-Accel-Buffering": "no"}

Planned = TypeVar("Planned")


class Gate:
    def __init__(self, settings: Settings, service: Service) -> None:
        self._settings, self._service = settings, service
        self._large_bodies = ThreadPoolExecutor(1, "large bodies")

    def check_key(self) -> None:
        key = self._settings.api_key
        if key is None or request.method == "OPTIONS":  # a browser's preflight carries no key
            return
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        # A proxy may want Authorization for itself, as that of a private Space does.
        offered = (given if scheme.lower() == "bearer" else "", request.headers.get("X-API-Key", ""))
        wanted = key.get_secret_value().encode()
        if not any(hmac.compare_digest(one.strip().encode(errors="replace"), wanted) for one in offered):
            message = "This server needs its API key, as Authorization: Bearer KEY or as X-API-Key: KEY."
            raise Unauthorized(message, www_authenticate=WWWAuthenticate("bearer"))

    def engine(self) -> Engine:
        return self._service.engine()

    def plan(self, make: Callable[[], Planned]) -> Planned:
        """Large bodies take turns on one thread.

        Tokenising takes a core and hundreds of times the text's size, which malloc then keeps for that thread.
        """
        large = g.get("body_bytes", 0) > LARGE_BODY_BYTES
        return self._large_bodies.submit(make).result() if large else make()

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
        job = g.job = self._service.scheduler.submit(
            plans, visitor=visitor, allowance=allowance, gone=_watch_client(), every_frame=every_frame
        )
        return job


def allowance_of(address: str, settings: Settings) -> tuple[str, int]:
    """Who is asking, and how many requests they may have open.

    A private address is a local client or a proxy with many visitors behind it, so it gets most of the queue.
    """
    shared = settings.max_answers + settings.queue_size * 3 // 4
    host = address.partition(":")[0] if address.count(":") == 1 else address.lstrip("[").partition("]")[0]
    try:
        parsed = ipaddress.ip_address(host)
    except ValueError:
        return "unknown", settings.per_address or shared
    parsed = getattr(parsed, "ipv4_mapped", None) or parsed
    # One subscriber has a whole IPv6 /64.
    visitor = parsed.packed[:8].hex()
    return visitor, settings.per_address or (min(PUBLIC_ALLOWANCE, shared) if parsed.is_global else shared)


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
