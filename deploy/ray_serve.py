"""Autoscaled replicas of the server on Ray Serve: on the cluster at RAY_ADDRESS, or else on this machine.

The settings are the server's, read here and sent to each replica. LFM2_THREADS is a replica's share of cores.
"""

import argparse
import asyncio
import atexit
import math
import os
import secrets
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import ray
from a2wsgi import WSGIMiddleware
from ray import serve
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lfm2_diffusion.settings import SettingError, Settings
from lfm2_diffusion.web import create_app
from lfm2_diffusion.web.server import gunicorn_options

DEFAULT_CORES = 2


def to_asgi(app: Any, threads: int) -> ASGIApp:
    """Ray cancels a request whose client leaves. That would strand a2wsgi's thread, so the app is told instead."""

    def whole_body(environ: Any, start_response: Any) -> Iterable[bytes]:
        return app(environ | {"wsgi.input_terminated": True}, start_response)  # type: ignore[no-any-return]

    inner: Any = WSGIMiddleware(whole_body, workers=threads)

    async def asgi(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await inner(scope, receive, send)
            return
        body, more = bytearray(), True
        while more and len(body) <= app.config["MAX_CONTENT_LENGTH"]:  # here, where an upload can be cancelled
            message = await receive()
            if message["type"] == "http.disconnect":
                return
            body += message.get("body", b"")
            more = message.get("more_body", False)
        gone = threading.Event()

        async def replay() -> Message:
            return {"type": "http.request", "body": body}

        async def forward(message: Message) -> None:
            if not gone.is_set():
                await send(message)

        try:
            await asyncio.shield(inner({**scope, "client_gone": gone}, replay, forward))
        finally:
            gone.set()

    return asgi


class Replica:
    def __init__(self, settings: Settings, threads: int) -> None:
        self._flask, self._threads = create_app(settings, wait=True), threads

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return to_asgi(self._flask, self._threads)

    def check_health(self) -> None:
        self._flask.extensions["service"].engine()


def application(settings: Settings, min_replicas: int, max_replicas: int) -> serve.Application:
    settings = settings.model_copy(update={"threads": settings.threads or DEFAULT_CORES})
    threads = gunicorn_options(settings)["threads"]
    deployment = serve.deployment(
        ray_actor_options={"num_cpus": settings.threads, "num_gpus": int(settings.backend == "cuda")},
        # Requests wait in the app's queue, which tells them their place and refuses the surplus. Ray's is silent.
        max_ongoing_requests=threads,
        max_queued_requests=threads,
        graceful_shutdown_timeout_s=settings.deadline_seconds,
        autoscaling_config={
            "min_replicas": min_replicas,
            "max_replicas": max_replicas,
            "target_ongoing_requests": math.ceil(settings.max_answers / 2),
        },
        logging_config={"enable_access_log": False},  # the app writes its own, without the client's text
    )
    return deployment(serve.ingress()(Replica)).bind(settings, threads)


def start_ray() -> None:
    """A cluster asks the clouds' metadata addresses where it runs, unless its home folder has a config file.

    That is so even with usage statistics off. One that starts here gets a home of its own, and its replicas ours.
    """
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if os.environ.get("RAY_ADDRESS", "local") != "local":
        ray.init()
        return
    home, scratch = str(Path.home()), tempfile.mkdtemp()
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    Path(scratch, "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex())  # Ray's own would be in a home that replicas lack
    os.environ["HOME"] = scratch
    try:
        ray.init(include_dashboard=False, runtime_env={"env_vars": {"HOME": home}})
    finally:
        os.environ["HOME"] = home


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--min-replicas", type=int, default=1)
    parser.add_argument("--max-replicas", type=int, default=8)
    arguments = parser.parse_args()
    if not 1 <= arguments.min_replicas <= arguments.max_replicas:
        parser.error("--min-replicas must be from 1 to --max-replicas")
    try:
        settings = Settings.read()
    except SettingError as error:
        sys.exit(str(error))
    start_ray()
    serve.start(http_options={"host": settings.host, "port": settings.port})
    serve.run(application(settings, arguments.min_replicas, arguments.max_replicas), blocking=True)


if __name__ == "__main__":
    main()
