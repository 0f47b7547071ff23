"""gunicorn's threaded worker, mended for long streams and careless clients."""

import gc
import logging
import os
import resource
import socket
import struct
import threading
from contextlib import suppress
from typing import Any

from gunicorn.workers.gthread import ThreadWorker

from lfm2_diffusion.engine.service import Service
from lfm2_diffusion.errors import LoadError

SILENCE_SECONDS = 20  # a client that neither sends nor reads for this long is dropped
DRAIN_SECONDS = 5  # after SIGTERM; Docker kills at 10
SPARE_FILES = 64  # for the model, the Hub and the logs
FAREWELL_SECONDS = 2  # after SIGINT, for streams to send their last line


class Worker(ThreadWorker):  # type: ignore[misc]
    def run(self) -> None:
        self.log.error_log.addFilter(_without_client_text)
        # gunicorn dies if `accept` finds no file left. Past this many, connections wait in the backlog.
        if (files := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) != resource.RLIM_INFINITY:
            files = max(files - SPARE_FILES, files // 2)
            # A thread that waits for a connection's first bytes holds a second file.
            self.worker_connections = min(self.cfg.worker_connections, max(files - self.cfg.threads, files // 2))
            self.max_keepalived = max(self.worker_connections - self.cfg.threads, self.worker_connections // 2)
        threading.Thread(target=freeze_once_loaded, args=[self.wsgi.extensions["service"]], daemon=True).start()
        super().run()
        # A normal exit would wait for a download, and can crash under a native pass. Nothing is left to save.
        os._exit(0)

    def handle_exit(self, *signal: Any) -> None:
        self._stop(DRAIN_SECONDS)

    def handle_quit(self, *signal: Any) -> None:
        self._stop(0)
        deadline = threading.Timer(FAREWELL_SECONDS, os._exit, [0])
        deadline.daemon = True
        deadline.start()

    def _stop(self, seconds: float) -> None:
        super().handle_exit(None, None)
        if app := getattr(self, "wsgi", None):
            app.extensions["service"].scheduler.drain(seconds)

    def set_accept_enabled(self, enabled: bool) -> None:
        """While the server stops, a new connection gets its 503. gunicorn would leave it waiting for a reset."""
        super().set_accept_enabled(enabled or not self.alive)

    def handle(self, connection: Any) -> Any:
        if not connection.initialized:
            # The kernel's timeouts: under Python's own, a peek at the socket would block.
            for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
                connection.sock.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", SILENCE_SECONDS, 0))
            # That timeout starts again whenever the kernel finds room for a few more bytes. This one does not.
            with suppress(AttributeError, OSError):  # not Linux, or not TCP
                connection.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * SILENCE_SECONDS)
        keep = super().handle(connection)
        if not keep:
            # This waits up to 2 s for the client to close. gunicorn would do so on the thread that accepts everyone.
            connection.close(graceful=True)
        return keep

    def finish_request(self, connection: Any, future: Any) -> None:
        if connection.sock.fileno() < 0:
            self.nr_conns -= 1
        else:
            super().finish_request(connection, future)


def freeze_once_loaded(service: Service) -> None:
    """Each full collection would walk all that loading has left, and stall every answer for a tenth of a second."""
    with suppress(LoadError):
        service.wait()
        gc.freeze()


def _without_client_text(record: logging.LogRecord) -> bool:
    """gunicorn quotes malformed request lines and headers, which may hold a prompt or a key."""
    message = str(record.msg)
    if message.startswith("Invalid request from"):
        record.msg, record.args = "Refused a request that is not valid HTTP, or too long", ()
    elif message.startswith("Error handling request"):
        record.msg, record.args = "Error handling request", ()
    timed_out = record.exc_info and isinstance(record.exc_info[1], BlockingIOError | TimeoutError)
    return not timed_out
