"""A whole request, through the real server."""

import http.client
import json
import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

from benchmarks.speed.floor import Arithmetic
from benchmarks.speed.passes import BASELINE, OURS, PRODUCTS
from benchmarks.subject import Subject
from lfm2_diffusion.backends.passes import Pass, SampledToken
from lfm2_diffusion.engine.timing import Figures, medians, random_pass
from lfm2_diffusion.request.request import Request
from tests.serving import Server

PROMPT_TOKENS = 32
POLLERS, POLL_SECONDS = 20, 0.1
ALONE, POLLED, POLLED_ELSEWHERE = "alone", "20 clients poll this server", "20 clients poll another server"


def measure_request(subject: Subject) -> Figures:
    """Ours goes through HTTP. The baseline is spared that."""
    engine, request = subject.engine, subject.request(PROMPT_TOKENS)
    slow = replace(engine, backend=subject.baseline)
    products = sum(arithmetic.int8 for arithmetic in arithmetic_of(subject, request))
    work: dict[str, Figures] = {}

    def baseline() -> None:
        last = slow.answer(request)
        work[BASELINE] = {"completion_tokens": last.completion_tokens, "passes": last.step}

    server = subject.server
    calls = {
        OURS: lambda: work.update({OURS: ask(server, request)}),
        BASELINE: baseline,
        PRODUCTS: lambda: subject.floor.multiply(products),
    }
    seconds = medians(calls, subject.long_rounds)
    return {"seconds": seconds, "work": work}


def request_table(figures: Figures) -> list[list[str]]:
    seconds, work = figures["seconds"], figures["work"]
    rates = {name: work[name]["completion_tokens"] / seconds[name] for name in work}
    rows = [["Request", "Seconds", "Passes", "Tokens a second", "Against the baseline"]]
    for name in (BASELINE, OURS):
        speed = f"{rates[name] / rates[BASELINE]:.2f}x"
        rows.append([name, f"{seconds[name]:.2f}", str(work[name]["passes"]), f"{rates[name]:.1f}", speed])
    return [*rows, [PRODUCTS, f"{seconds[PRODUCTS]:.2f}", "", "", f"{seconds[BASELINE] / seconds[PRODUCTS]:.2f}x"]]


def measure_overhead(subject: Subject) -> Figures:
    """A server with next to no network spends its time on all the rest, so that needs no timers inside it."""
    backend, request = subject.engine.backend, subject.request(PROMPT_TOKENS)
    detailed = request.model_copy(update={"details": True})
    cache, pass_ = backend.new_cache(16), random_pass(16, subject.checkpoint.config.vocab_size)
    server = subject.hollow_server
    passes = ask(server, detailed)["passes"]
    calls = {"request": lambda: ask(server, detailed), "step": lambda: backend.run([(cache, pass_)])}
    seconds = medians(calls, subject.rounds)
    return {"outside_ms": 1000 * seconds["request"] / passes, "step_ms": 1000 * seconds["step"]}


def overhead_table(figures: Figures) -> list[list[str]]:
    outside, step = figures["outside_ms"], figures["step_ms"]
    return [
        ["Outside the network, ms a step", "A pass of 16 rows, ms", "Share"],
        [f"{outside:.2f}", f"{step:.1f}", f"{outside / step:.1%}"],
    ]


def measure_pollers(subject: Subject) -> Figures:
    """Polling another process takes as much of the CPU but none of this one's GIL."""
    request = subject.request(PROMPT_TOKENS)
    rates: list[float] = []
    server, other = subject.server, subject.hollow_server

    def ask_while_polling(polled: Server) -> None:
        with _polling(polled, rates):
            ask(server, request)

    calls = {
        ALONE: lambda: ask(server, request),
        POLLED: lambda: ask_while_polling(server),
        POLLED_ELSEWHERE: lambda: ask_while_polling(other),
    }
    seconds = medians(calls, subject.long_rounds)
    return {"seconds": seconds, "fewest_polls_per_second": min(rates)}


def pollers_table(figures: Figures) -> list[list[str]]:
    seconds = figures["seconds"]
    rows = [[name, f"{value:.2f}", f"{value / seconds[ALONE]:.2f}x"] for name, value in seconds.items()]
    return [["The request", "Seconds", "Time against alone"], *rows]


def ask(server: Server, request: Request) -> Figures:
    return dict(last_line(server, request)["usage"])


def last_line(server: Server, request: Request) -> Figures:
    """Reads the stream as it comes."""
    with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        body = request.model_dump_json(exclude_unset=True)
        connection.request("POST", "/api/generate", body.encode(), {"Content-Type": "application/json"})
        last = json.loads(deque(connection.getresponse(), maxlen=1).pop())
    if "usage" not in last:
        raise RuntimeError(f"The server did not finish the answer: {last}")
    return dict(last)


def arithmetic_of(subject: Subject, request: Request) -> list[Arithmetic]:
    """Of each pass that the decoder asks for, when no token ends the answer. The network is not run."""
    engine, counted = subject.engine, []
    [word] = engine.tokenizer.encode(" a")

    class Counter:
        traits = engine.backend.traits

        def new_cache(self, positions: int) -> None: ...

        def run(self, batch: list[tuple[None, Pass]]) -> list[list[SampledToken]]:
            [(_, pass_)] = batch
            counted.append(Arithmetic(subject.checkpoint.network, pass_))
            return [[SampledToken(word, -1.0)] * len(pass_.outputs)]

    counter: Any = Counter()
    deque(replace(engine, backend=counter).generate(request), maxlen=0)
    return counted


@contextmanager
def _polling(server: Server, rates: list[float]) -> Iterator[None]:
    """Adds to `rates` how many polls were answered a second."""
    done, start = threading.Event(), time.perf_counter()

    def poll(client: int) -> int:
        due, count = start + POLL_SECONDS * client / POLLERS, 0
        with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
            while not done.wait(due + count * POLL_SECONDS - time.perf_counter()):
                connection.request("GET", "/api/ready")
                if not json.load(connection.getresponse())["ready"]:
                    raise RuntimeError("The polled server is not ready.")
                count += 1
        return count

    with ThreadPoolExecutor(POLLERS) as pool:
        clients = pool.map(poll, range(POLLERS))
        try:
            yield
        finally:
            done.set()
        rates.append(sum(clients) / (time.perf_counter() - start))
