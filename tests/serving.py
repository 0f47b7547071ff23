"""The real server in a process of its own: `gunicorn app:app` on a free loopback port."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import requests
from prometheus_client.parser import text_string_to_metric_families

from lfm2_diffusion.settings import Settings, variable_name

ROOT = Path(__file__).parent.parent


def eventually(probe, seconds=60, pause=0.02):
    """The first true value of `probe`."""
    deadline = time.monotonic() + seconds
    while not (value := probe()):
        assert time.monotonic() < deadline, f"Not true within {seconds} seconds."
        time.sleep(pause)
    return value


@dataclass(frozen=True)
class Server:
    port: int
    process: subprocess.Popen
    log_file: Path

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def log(self):
        return self.log_file.read_text()

    def get(self, path, **options):
        return requests.get(self.url + path, timeout=120, **options)

    def post(self, path, body=None, **options):
        return requests.post(self.url + path, json=body, timeout=120, **options)

    def generate(self, **body):
        """The lines of one `POST /api/generate`."""
        response = self.post("/api/generate", body)
        assert response.status_code == 200, response.text
        return [json.loads(line) for line in response.iter_lines()]

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        families = text_string_to_metric_families(self.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def settled(self):
        """The body of `/api/ready`, once loading has ended one way or the other."""

        def probe():
            assert self.process.poll() is None, self.log
            with suppress(requests.RequestException):  # a worker that is starting or dying
                state = requests.get(f"{self.url}/api/ready", timeout=5).json()
                return (state["ready"] or state["stage"] == "failed") and state
            return None

        return eventually(probe, seconds=550, pause=0.1)


@contextmanager
def serve(model=None, *, ready=True, app="app:app", arguments=(), environment=None, **settings):
    """`settings` are fields of `Settings`. With `ready=False` it yields at once, while the model loads."""
    ours = {variable_name(field) for field in Settings.model_fields} - {"LFM2_CACHE_DIR"}
    variables = {name: value for name, value in os.environ.items() if name not in ours} | (environment or {})
    for field, value in ({"model": model} | settings).items():
        assert field in Settings.model_fields, f"{field} is no setting."
        if value is not None:
            variables[variable_name(field)] = str(value)

    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
            command = [sys.executable, "-m", "gunicorn", "--bind", f"fd://{listener.fileno()}", *arguments, app]
            process = subprocess.Popen(
                command, cwd=ROOT, env=variables, stdout=log, stderr=log, pass_fds=[listener.fileno()], process_group=0
            )
            server = Server(listener.getsockname()[1], process, Path(log.name))
        try:
            if ready:
                assert server.settled()["ready"], server.log
            yield server
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
