"""`deploy/ray_serve.py` on a real cluster. test_ray.py runs these in a network of their own."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
import requests

from lfm2_diffusion.settings import Settings
from lfm2_diffusion.web.server import gunicorn_options
from tests.serving import ROOT, Server, eventually

PORT, QUEUE_SIZE, PASSES = 7860, 2, 250
# A pass for each mask, as the canvas cannot end before its last word. The prompt makes each slow on any CPU.
LONG = {"prompt": "Hello? " * 150, "canvas": [*[None] * PASSES, "."], "steps": 512, "threshold": 1, "cache": "none"}


@pytest.fixture(scope="module")
def cluster(toy_folder):
    assert [name for _, name in socket.if_nameindex() if name.startswith(("e", "w"))] == [], "Run test_ray.py."
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:  # short: it holds sockets
        # Without this file Ray asks the clouds' metadata addresses where it runs, even with usage statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        variables = {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_ADDRESS": "local",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: take loopback for the node's address
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_OVERRIDE_RESOURCES": '{"CPU": 2}',
            "RAY_DEDUP_LOGS": "0",
            "PYTHONUNBUFFERED": "1",
            "LFM2_MODEL": str(toy_folder),
            "LFM2_THREADS": "1",
            "LFM2_QUEUE_SIZE": str(QUEUE_SIZE),
            "LFM2_MAX_ANSWERS": "1",
            "LFM2_PER_ADDRESS": "100",
            "PORT": str(PORT),
        }
        log = Path(home, "log")
        command = [sys.executable, ROOT / "deploy/ray_serve.py", "--min-replicas", "2", "--max-replicas", "2"]
        with log.open("w") as file:
            process = subprocess.Popen(command, cwd=home, env=os.environ | variables, stdout=file, stderr=file)
        server = Server(PORT, process, log)
        try:
            eventually(lambda: "is ready at" in server.log or process.poll() is not None, seconds=300)
            assert len(replicas(server)) == 2, server.log
            yield server
        finally:
            print(server.log)
            process.terminate()
            process.wait()


def replicas(server):
    """The process ids of those that have become ready."""
    return [int(pid) for pid in re.findall(r"\[(\d+)\] \[INFO\] Ready: ", server.log)]


def logged_passes(server, outcome):
    return [int(passes) for passes in re.findall(rf"/api/generate 200 {outcome} .* passes=(\d+)", server.log)]


def open_stream(server):
    response = server.post("/api/generate", LONG, stream=True)
    return response, (json.loads(line) for line in response.iter_lines(chunk_size=None))


def wait_until_idle(server):
    eventually(lambda: not any(server.metric("lfm2_open_requests") for _ in range(20)))


def test_it_is_the_same_app_on_a_replicas_share_of_cores(cluster, client_of):
    assert cluster.get("/api/ready").json()["threads"] == 1
    assert cluster.get("/").content == (ROOT / "lfm2_diffusion/static/index.html").read_bytes()
    assert cluster.generate(prompt="Where is Paris?")[-1]["text"] == "Paris is in France."
    client = client_of(cluster)
    messages = [{"role": "user", "content": "Where is Rome?"}]
    chunks = client.chat.completions.create(model="toy-lfm2", messages=messages, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "Rome is in Italy."


def test_a_prompt_in_the_query_stays_out_of_rays_logs(cluster):
    assert cluster.get("/api/generate?prompt=xyzzy").status_code == 200
    eventually(lambda: "GET /api/generate 200" in cluster.log)
    logs = list(cluster.log_file.parent.rglob("serve/*.log"))
    assert logs and not any("xyzzy" in path.read_text() for path in [cluster.log_file, *logs])


def test_a_chunked_body_is_read_and_an_oversized_one_refused(cluster):
    url = f"{cluster.url}/api/generate"
    assert "Paris is in France." in requests.post(url, iter([b'{"prompt": "Where', b' is Paris?"}']), timeout=60).text
    assert requests.post(url, iter([b" " * 2**20, b"{}"]), timeout=60).status_code == 413


def test_frames_come_while_the_model_writes_and_leaving_stops_it(cluster):
    response, lines = open_stream(cluster)
    assert [next(lines)["step"] for _ in range(4)] == [0, 1, 2, 3]
    response.close()
    [passes] = eventually(lambda: logged_passes(cluster, "disconnected"))
    assert passes < PASSES / 2
    wait_until_idle(cluster)


def test_uploads_that_break_off_hold_no_thread(cluster):
    for _ in range(3 * gunicorn_options(Settings(queue_size=QUEUE_SIZE, max_answers=1))["threads"]):
        with socket.create_connection(("127.0.0.1", PORT)) as connection:
            connection.sendall(b"POST /api/generate HTTP/1.1\r\nHost: test\r\nContent-Length: 99\r\n\r\n{")
            assert cluster.get("/health").status_code == 200


def test_a_crowd_is_told_its_place_and_then_refused(cluster):
    with ExitStack() as stack:
        streams = [open_stream(cluster) for _ in range(4 * (QUEUE_SIZE + 1))]
        for response, _ in streams:
            stack.enter_context(response)
        assert {response.status_code for response, _ in streams} == {200, 429}
        assert {next(lines).get("queue", 0) for response, lines in streams if response.ok} == {0, 1, 2}
    wait_until_idle(cluster)


def test_killing_a_replica_loses_its_open_request_alone_and_it_is_replaced(cluster):
    running = []  # one on each: a second on the same replica would have to wait
    while len(running) < 2:
        response, lines = open_stream(cluster)
        if "queue" in next(lines):
            response.close()
        else:
            running.append(lines)
    os.kill(replicas(cluster)[0], signal.SIGKILL)

    finished = 0
    for lines in running:
        with suppress(requests.exceptions.ChunkedEncodingError):
            finished += any("done" in line for line in lines)
    assert finished == 1
    for _ in range(6):
        assert cluster.generate(prompt="Where is Paris?")[-1]["text"] == "Paris is in France."
    eventually(lambda: len(replicas(cluster)) == 3, seconds=200)
