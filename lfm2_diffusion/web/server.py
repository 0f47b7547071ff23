"""Runs the app under gunicorn."""

import json
import os
import socket
import subprocess
import sys
from typing import Any

from flask import Flask
from gunicorn.app.base import BaseApplication

from lfm2_diffusion.engine.scheduler import most_open_jobs
from lfm2_diffusion.engine.service import Load, load_engine
from lfm2_diffusion.settings import Settings
from lfm2_diffusion.web.app import create_app
from lfm2_diffusion.web.worker import DRAIN_SECONDS, Worker

SPARE_THREADS = 112  # for the page, probes and refusals; a thread is made only when it is needed


def gunicorn_options(settings: Settings) -> dict[str, Any]:
    host = settings.host.strip("[]")
    return {
        "bind": f"[{host}]:{settings.port}" if ":" in host else f"{host}:{settings.port}",
        "workers": 1,  # each would hold a model
        "worker_class": f"{Worker.__module__}.{Worker.__name__}",
        "threads": most_open_jobs(settings) + SPARE_THREADS,
        "preload_app": False,  # neither the model's thread nor torch's survive a fork
        "graceful_timeout": DRAIN_SECONDS + 3,
        "keepalive": 75,  # longer than a load balancer keeps an idle connection
        "limit_request_line": 8190,  # the most it allows
        "worker_tmp_dir": "/dev/shm" if os.access("/dev/shm", os.W_OK) else None,
        "control_socket_disable": True,
        "on_starting": lambda _: spare_workers_the_proxy_lookup(),
    }


def spare_workers_the_proxy_lookup() -> None:
    """On macOS, asking the system for its proxies can crash a forked process. So a fresh one asks, for all."""
    if sys.platform == "darwin":
        asking = "import json, urllib.request; print(json.dumps(urllib.request.getproxies()))"
        proxies = json.loads(subprocess.check_output([sys.executable, "-I", "-c", asking]))
        # With any such variable set, Python does not ask. The Hub's Xet client would all the same.
        for scheme, address in ({"no": "localhost"} | proxies).items():
            os.environ[f"{scheme}_proxy"] = address
        os.environ.setdefault("HF_HUB_DISABLE_XET", "1")


def serve(settings: Settings, load: Load = load_engine) -> None:
    """Serves until a signal ends the process."""
    host = settings.host.strip("[]")
    try:  # gunicorn would try for five seconds, and name no setting
        socket.create_server((host, settings.port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        sys.exit(f"{error.strerror}: change LFM2_HOST or PORT.")

    class Application(BaseApplication):  # type: ignore[misc]
        def load_config(self) -> None:
            for name, value in gunicorn_options(settings).items():
                self.cfg.set(name, value)

        def load(self) -> Flask:
            return create_app(settings, load=load)

    Application().run()
