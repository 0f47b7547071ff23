"""A crowd against a server on this machine: readers, leavers, clients that never read, and junk.

    LFM2_MODEL=smol lfm2-diffusion serve &
    python benchmarks/load.py --port 7860

It prints its figures as JSON, and exits with 1 if a target is missed. The server must have no other clients.
"""

import argparse
import http.client
import json
import random
import statistics
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

PROMPTS = (
    "Why is the sky blue?",
    "Give three tips for sleeping better.",
    "What is the capital of France?",
    "Explain what a compiler does.",
)
JUNK = (
    ("/api/generate", b'{"prompt": '),
    ("/api/generate", b'{"prompt": "hi", "max_tokens": -1}'),
    ("/api/generate", b"\xff\xfe\x00"),
    ("/api/generate", json.dumps({"prompt": "word " * 6000}).encode()),
    ("/v1/chat/completions", b'{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}'),
    ("/v1/completions", b"[" * 5000),
    ("/v1/completions", b" " * (2**20 + 1)),
    ("/nowhere", b"{}"),
)
STALL_SECONDS = 120  # a client that never reads gives up after this long, and asks again
MAX_HEALTH_MS = 100
MAX_MEMORY_GROWTH = 0.05
MIN_THROUGHPUT_SHARE = 0.9

Act = Callable[[random.Random], None]


@dataclass(frozen=True)
class Server:
    port: int

    def send(self, path: str, body: bytes | None = None) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=600)
        with suppress(BrokenPipeError, ConnectionResetError):  # a large body is refused before it is all sent
            connection.request("GET" if body is None else "POST", path, body)
        return connection

    def ask(self, prompt: str) -> http.client.HTTPConnection:
        return self.send("/api/generate", json.dumps({"prompt": prompt, "details": True}).encode())

    def metrics(self) -> dict[str, float]:
        with closing(self.send("/metrics")) as connection:
            families = text_string_to_metric_families(connection.getresponse().read().decode())
        totals: Counter[str] = Counter()
        for sample in (sample for family in families for sample in family.samples):
            totals[sample.name] += sample.value  # type: ignore[assignment]
        return dict(totals)


class Crowd:
    def __init__(self, server: Server, answers: dict[str, str], seconds: float) -> None:
        self.server, self.answers = server, answers
        self.end = time.monotonic() + seconds
        self.counts: Counter[str] = Counter()
        self.health_ms: list[float] = []
        self.memory: list[float] = []
        self._lock = threading.Lock()

    def count(self, name: str, amount: int = 1) -> None:
        with self._lock:
            self.counts[name] += amount

    def pause(self, seconds: float) -> None:
        time.sleep(max(0, min(seconds, self.end - time.monotonic())))

    def repeat(self, act: Act, seed: int) -> None:
        rng = random.Random(seed)
        while time.monotonic() < self.end:
            try:
                act(rng)
            except (OSError, http.client.HTTPException):
                self.count("broken")
                self.pause(1)

    def read(self, rng: random.Random) -> None:
        self.stream(rng.choice(list(self.answers)), leave_at=None)

    def leave(self, rng: random.Random) -> None:
        self.stream(rng.choice(list(self.answers)), leave_at=rng.randint(1, 8))

    def stall(self, rng: random.Random) -> None:
        with closing(self.server.ask(rng.choice(list(self.answers)))):
            self.count("never_read")
            self.pause(STALL_SECONDS)

    def send_junk(self, rng: random.Random) -> None:
        with closing(self.server.send(*rng.choice(JUNK))) as connection:
            status = self._response(connection).status
        self.count("junk_refused" if 400 <= status < 500 else "junk_not_refused")
        self.pause(rng.uniform(0, 2))

    def probe_health(self, _: random.Random) -> None:
        began = time.perf_counter()
        with closing(self.server.send("/health")) as connection:
            self._response(connection).read()
        self.health_ms.append(1000 * (time.perf_counter() - began))
        self.pause(0.2)

    def probe_memory(self, _: random.Random) -> None:
        self.memory.append(self.server.metrics()["process_resident_memory_bytes"])
        self.pause(2)

    def _response(self, connection: http.client.HTTPConnection) -> http.client.HTTPResponse:
        response = connection.getresponse()
        self.count("status_5xx", response.status >= 500)
        return response

    def stream(self, prompt: str, leave_at: int | None) -> None:
        with closing(self.server.ask(prompt)) as connection:
            response = self._response(connection)
            if response.status != 200:
                self.count("status_429" if response.status == 429 else "refused")
                self.pause(float(response.getheader("Retry-After", "1")))
                return
            line: dict[str, Any] = {}
            for line in map(json.loads, response):
                if line.get("step") and time.monotonic() < self.end:
                    self.count("steps_read")
                if "queue" in line and time.monotonic() > self.end:
                    self.count("queued_at_the_end")
                    return
                if leave_at and line.get("step") == leave_at:
                    self.count("left")
                    return
            self.count("done" if line.get("text") == self.answers[prompt] else "wrong" if "done" in line else "cut")


def alone(server: Server, prompts: Sequence[str], seconds: float) -> tuple[dict[str, str], float]:
    """One client's answers, and its steps a second over whole rounds of the prompts."""
    answers: dict[str, str] = {}
    steps, began = 0, time.monotonic()
    while not answers or time.monotonic() - began < seconds:
        for prompt in prompts:
            with closing(server.ask(prompt)) as connection:
                *_, done = map(json.loads, connection.getresponse())
            if "done" not in done:
                sys.exit(f"The server did not answer one client: {done['error']}")
            answers[prompt], steps = done["text"], steps + done["usage"]["passes"]
    return answers, steps / (time.monotonic() - began)


def measure(server: Server, clients: int, seconds: float, prompts: Sequence[str] = PROMPTS) -> dict[str, Any]:
    answers, rate_before = alone(server, prompts, seconds / 20)
    crowd = Crowd(server, answers, seconds)
    few = max(clients // 16, 1)
    acts: list[Act] = [crowd.stall, crowd.send_junk] * few
    acts += [crowd.leave] * round(clients / 3)
    acts += [crowd.read] * (clients - len(acts))
    random.Random(0).shuffle(acts)
    acts += [crowd.probe_health, crowd.probe_memory]
    passes_before = server.metrics()["lfm2_passes_total"]
    with ThreadPoolExecutor(len(acts)) as pool:
        running = pool.map(crowd.repeat, acts, range(len(acts)))
        crowd.pause(seconds)
        passes = server.metrics()["lfm2_passes_total"] - passes_before
        list(running)
    stuck = _open_requests_once_settled(server)
    # Before and after, since a shared machine's speed drifts.
    rate_alone = (rate_before + alone(server, prompts, seconds / 20)[1]) / 2

    fifth = max(len(crowd.memory) // 5, 1)
    early, late = statistics.median(crowd.memory[:fifth]), statistics.median(crowd.memory[-fifth:])
    rate = crowd.counts["steps_read"] / seconds
    return {
        "clients": clients,
        "seconds": seconds,
        "counts": dict(sorted(crowd.counts.items())),
        "stuck": stuck,
        "health_ms_p99": round(statistics.quantiles(crowd.health_ms, n=100, method="inclusive")[98], 1),
        "memory_mb": [round(early / 1e6), round(late / 1e6)],
        "memory_growth": round(late / early - 1, 3),
        "steps_per_second_alone": round(rate_alone, 2),
        "steps_read_per_second": round(rate, 2),
        "passes_per_second": round(passes / seconds, 2),
        "pass_share": round(passes / seconds / rate_alone, 3),
        "throughput_share": round(rate / rate_alone, 3),
    }


def _open_requests_once_settled(server: Server) -> float:
    deadline = time.monotonic() + 10
    while True:
        metrics = server.metrics()
        remaining = metrics["lfm2_open_requests"] + metrics["lfm2_busy"]
        if not remaining or time.monotonic() > deadline:
            return remaining
        time.sleep(0.1)


def faults(report: dict[str, Any]) -> Iterator[str]:
    """What is wrong at any speed."""
    for name in ("status_5xx", "refused", "broken", "wrong", "cut", "junk_not_refused"):
        if report["counts"].get(name):
            yield f"{name}: {report['counts'][name]}"
    if report["stuck"]:
        yield "requests were still open after the crowd had gone"


def misses(report: dict[str, Any]) -> Iterator[str]:
    """The targets that depend on the machine."""
    if report["health_ms_p99"] > MAX_HEALTH_MS:
        yield f"/health took over {MAX_HEALTH_MS} ms at p99"
    if report["memory_growth"] > MAX_MEMORY_GROWTH:
        yield f"memory grew by over {MAX_MEMORY_GROWTH:.0%}"
    if report["throughput_share"] < MIN_THROUGHPUT_SHARE:
        yield f"useful throughput was under {MIN_THROUGHPUT_SHARE:.0%} of one client's"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--port", type=int, default=7860, help="of the server, on 127.0.0.1")
    parser.add_argument("--clients", type=int, default=50, choices=range(5, 201), metavar="5..200")
    parser.add_argument("--seconds", type=int, default=300, choices=range(2, 3601), metavar="2..3600")
    arguments = parser.parse_args()
    try:
        report = measure(Server(arguments.port), arguments.clients, arguments.seconds)
    except ConnectionRefusedError:
        sys.exit(f"No server is listening on port {arguments.port}.")
    print(json.dumps(report, indent=2))
    sys.exit("\n".join([*faults(report), *misses(report)]) or None)


if __name__ == "__main__":
    main()
