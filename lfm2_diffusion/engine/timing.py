"""Times an engine's passes and answers: for a first start, for `lfm2-diffusion bench`, and for the benchmarks."""

import random
import secrets
import statistics
import time
import timeit
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

from lfm2_diffusion.backends.backend import Backend
from lfm2_diffusion.backends.passes import Pass
from lfm2_diffusion.decoding.frame import Frame
from lfm2_diffusion.engine.engine import Engine
from lfm2_diffusion.request.request import Request
from lfm2_diffusion.settings import Mode

Name = TypeVar("Name")
Figures = dict[str, Any]

ROWS = (1, 8, 16, 32, 96, 192)
OUTPUT_ROWS, WIDE_ROWS = 16, 48
STEP_TO_READ = 1.5  # for a step's time outside the network, and as narrow drafts cost more than wide ones
PASS_ROUNDS = 5
SETTLE_SECONDS = 0.02  # for the threads of the last contender to stop spinning


def time_passes(engine: Engine) -> list[Figures]:
    backend, config = engine.backend, engine.config
    sizes = [rows for rows in ROWS if rows <= config.max_model_len]
    cache = backend.new_cache(max(sizes))
    calls = {rows: partial(backend.run, [(cache, random_pass(rows, config.vocab_size))]) for rows in sizes}
    for call in calls.values():
        call()
    return [{"rows": rows, "ms": round(1000 * seconds, 2)} for rows, seconds in medians(calls, PASS_ROUNDS).items()]


def ridge_rows(backend: Backend) -> float:
    """A pass of one row only reads the weights, and a wide one only multiplies. Other work can only add to a time."""
    cache = backend.new_cache(WIDE_ROWS)

    def seconds(rows: int) -> float:
        pass_ = Pass([0] * rows, 0, range(1, rows + 1), range(rows))
        return min(timeit.repeat(partial(backend.run, [(cache, pass_)]), number=1, repeat=3))

    return min(max(STEP_TO_READ * seconds(1) / seconds(WIDE_ROWS) * WIDE_ROWS, 2.0), WIDE_ROWS)


def time_answers(engine: Engine, prompt: str, max_tokens: int, rounds: int) -> list[Figures]:
    """One for each mode. Tokens are those of the answer, not the slots after its end."""
    last: dict[str, Frame] = {}

    def answer(mode: Mode) -> None:
        salt = secrets.token_hex()  # or it would find the prompt in the prefix cache
        request = Request(prompt=prompt, mode=mode, max_tokens=max_tokens, cache_salt=salt)
        last[mode] = engine.answer(request)

    return [
        {
            "mode": mode,
            "tokens": last[mode].completion_tokens,
            "passes": last[mode].step,
            "ms": round(1000 * seconds, 2),
            "tokens_per_second": round(last[mode].completion_tokens / seconds, 2),
        }
        for mode, seconds in medians(
            {mode: partial(answer, mode) for mode in engine.config.scheme.modes}, rounds
        ).items()
    ]


def random_pass(rows: int, vocab_size: int) -> Pass:
    """Rows that all see each other, with the last block of them as outputs."""
    ids = random.Random(rows).choices(range(vocab_size), k=rows)
    return Pass(ids, 0, [rows] * rows, range(max(rows - OUTPUT_ROWS, 0), rows))


def medians(calls: Mapping[Name, Callable[[], object]], rounds: int, seed: int = 0) -> dict[Name, float]:
    """In seconds. Each round makes every call once, in a new order, so that a machine that drifts slows all alike."""
    rng = random.Random(seed)
    seconds: dict[Name, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name in rng.sample(list(calls), len(calls)):
            time.sleep(SETTLE_SECONDS)
            start = time.perf_counter()
            calls[name]()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times) for name, times in seconds.items()}
