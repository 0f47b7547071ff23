"""A server's memory and time to start, and how a request grows with its prompt. Linux only."""

import re
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.peers import llama_cpp
from benchmarks.speed.serving import PROMPT_TOKENS, arithmetic_of, ask
from benchmarks.subject import Subject
from lfm2_diffusion.backends.network import Network
from lfm2_diffusion.engine.timing import Figures, medians
from lfm2_diffusion.request.request import Request
from tests.serving import Server

PROMPTS = (400, 4000)
INT16_COST = 2  # a vector holds twice as many int8


def measure_start(subject: Subject) -> Figures:
    """From starting gunicorn to `/api/ready`, with the checkpoint in the page cache."""
    request = subject.request(PROMPT_TOKENS)
    with tempfile.TemporaryDirectory() as empty:

        def start() -> Figures:
            started = time.perf_counter()
            with subject.serving(cache_dir=empty) as server:
                seconds = time.perf_counter() - started
                peak = _bytes(processes := _processes(server), "VmHWM")
                ask(server, request)
                return {"seconds": seconds, "peak_bytes": peak, "serving_bytes": _bytes(processes, "VmRSS")}

        first, later = start(), [start() for _ in range(subject.long_rounds)]
    figures = {"first": first, "second": _median(later)}
    if subject.llama_server:
        figures[llama_cpp.NAME] = _median([_start_peer(subject, request) for _ in range(subject.long_rounds)])
    importing = {"seconds": partial(subprocess.run, [sys.executable, "-c", "import torch"], check=True)}
    return figures | {"`import torch` alone": medians(importing, subject.long_rounds)}


def _start_peer(subject: Subject, request: Request) -> Figures:
    """From a GGUF that is already written."""
    serving, plan = subject.llama_cpp_serving(llama_cpp.Setting()), subject.engine.plan(request)
    started = time.perf_counter()
    with serving as server:
        seconds, processes = time.perf_counter() - started, [Path(f"/proc/{server.pid}")]
        peak = _bytes(processes, "VmHWM")
        llama_cpp.ask(server.url, plan.prompt.ids, len(plan.canvas))
        return {"seconds": seconds, "peak_bytes": peak, "serving_bytes": _bytes(processes, "VmRSS")}


def _median(starts: list[Figures]) -> Figures:
    return {name: statistics.median(one[name] for one in starts) for name in starts[0]}


def start_table(figures: Figures) -> list[list[str]]:
    rows = [["Start", "Seconds to ready", "Peak while loading, GB", "Resident after a request, GB"]]
    for name, one in figures.items():
        sizes = (f"{one[size] / 1e9:.2f}" if size in one else "" for size in ("peak_bytes", "serving_bytes"))
        rows.append([name, f"{one['seconds']:.1f}", *sizes])
    return rows


def measure_prompts(subject: Subject) -> Figures:
    """One block: a pass over everything, then seven over 16 rows. Without diffusion, 16 tokens in `ar`."""
    requests = {tokens: subject.request(tokens, max_tokens=16) for tokens in PROMPTS}
    server = subject.server
    peaks = {}
    for tokens, request in requests.items():
        for process in _processes(server):
            (process / "clear_refs").write_text("5")  # resets the peak
        _ask_anew(server, request)
        peaks[tokens] = _bytes(_processes(server), "VmHWM")
    calls = {tokens: partial(_ask_anew, server, request) for tokens, request in requests.items()}
    seconds = medians(calls, subject.long_rounds)
    counts = [arithmetic_of(subject, request) for request in requests.values()]
    return {
        "tokens": list(PROMPTS),
        "seconds": list(seconds.values()),
        "arithmetic": [sum(one.int8 + INT16_COST * one.int16 for one in passes) for passes in counts],
        "peak_bytes": list(peaks.values()),
        "needed_bytes": [tokens * _bytes_per_position(subject.checkpoint.network) for tokens in PROMPTS],
    }


def _ask_anew(server: Server, request: Request) -> None:
    ask(server, request.model_copy(update={"cache_salt": secrets.token_hex()}))


def prompts_table(figures: Figures) -> list[list[str]]:
    def times(name: str, key: str, unit: float) -> list[str]:
        short, long = figures[key]
        return [name, f"{short / unit:.2f}", f"{long / unit:.2f}", f"{long / short:.1f}x"]

    def more(name: str, key: str) -> list[str]:
        short, long = figures[key]
        return [name, f"{short / 1e6:.0f}", f"{long / 1e6:.0f}", f"{(long - short) / 1e6:+.0f}"]

    return [
        ["Prompt tokens", *(f"{tokens:,}" for tokens in figures["tokens"]), "Growth"],
        times("Seconds", "seconds", 1),
        times("Multiply-adds, trillions", "arithmetic", 1e12),
        more("Peak resident, MB", "peak_bytes"),
        more("Cache and one layer's rows, MB", "needed_bytes"),
    ]


def _bytes_per_position(network: Network) -> int:
    rows = max(2 * layer.down.outputs + layer.in_proj.outputs + layer.down.inputs for layer in network.layers)
    return 2 * network.cached_per_position + 4 * rows


def _processes(server: Server) -> list[Path]:
    """Gunicorn's master and its worker."""
    master = server.process.pid
    children = Path(f"/proc/{master}/task/{master}/children").read_text().split()
    return [Path(f"/proc/{pid}") for pid in (master, *children)]


def _bytes(processes: list[Path], field: str) -> int:
    statuses = "".join((process / "status").read_text() for process in processes)
    return 1024 * sum(map(int, re.findall(rf"{field}:\s*(\d+) kB", statuses)))
