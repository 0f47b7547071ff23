"""`lfm2-diffusion bench`"""

import json
import random
import statistics
import time
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, TypeVar

from rich import box
from rich.console import Console
from rich.table import Column, Table

from lfm2_diffusion.backends.passes import Pass, Sampling
from lfm2_diffusion.cli.status import showing_progress
from lfm2_diffusion.decoding.frame import Frame
from lfm2_diffusion.decoding.request import Request
from lfm2_diffusion.engine.engine import Engine
from lfm2_diffusion.engine.loading import Loader
from lfm2_diffusion.settings import Settings

Name = TypeVar("Name")
Figures = dict[str, Any]

NOT_OURS = "Another library runs this model, so its passes cannot be timed here: bench another model."
ROWS = (1, 8, 16, 32, 96, 192)
OUTPUT_ROWS = 16
PASS_ROUNDS, ANSWER_ROUNDS = 5, 3
SETTLE_SECONDS = 0.02  # for the threads of the last contender to stop spinning


def run(settings: Settings, arguments: Namespace) -> None:
    with showing_progress() as report:
        loader = Loader(settings, report)
        engine = loader.engine(loader.own_blueprint(NOT_OURS))
    card = engine.model.card
    with Console(stderr=True).status("Timing"):
        passes, answers = time_passes(engine), time_answers(engine, card.examples[0], card.max_tokens, ANSWER_ROUNDS)
    if arguments.json:
        subject = {"model": card.name, "backend": engine.backend, "kernel": engine.kernel, "threads": engine.threads}
        print(json.dumps(subject | {"passes": passes, "answers": answers}))
        return
    print(f"{card.name} on {engine.backend} ({engine.kernel}), threads: {engine.threads}")
    Console().print(_table(passes, {"rows": "Rows in a pass", "ms": "ms"}))
    print(f'"{card.examples[0]}", up to {card.max_tokens} tokens')
    headings = {"mode": "Mode", "tokens": "Tokens", "passes": "Passes", "ms": "ms"}
    Console().print(_table(answers, headings | {"tokens_per_second": "Tokens a second"}))


def time_passes(engine: Engine) -> list[Figures]:
    backend, card = engine.model.backend, engine.model.card
    sizes = [rows for rows in ROWS if rows <= card.context]
    cache = backend.new_cache(max(sizes))
    calls = {rows: partial(backend.choose, cache, random_pass(rows, card.vocabulary), Sampling()) for rows in sizes}
    for call in calls.values():
        call()
    return [{"rows": rows, "ms": round(1000 * seconds, 2)} for rows, seconds in medians(calls, PASS_ROUNDS).items()]


def time_answers(engine: Engine, prompt: str, max_tokens: int, rounds: int) -> list[Figures]:
    """One for each mode. Tokens are those of the answer, not the slots after its end."""
    last: dict[str, Frame] = {}

    def answer(mode: str) -> None:
        with engine.model.context(1) as context:
            context.causal_ids.clear()  # or the next mode would find the prompt already read
        request = Request.model_validate({"prompt": prompt, "mode": mode, "max_tokens": max_tokens})
        last[mode] = deque(engine.generate(request), maxlen=1).pop()

    return [
        {
            "mode": mode,
            "tokens": last[mode].completion_tokens,
            "passes": last[mode].step,
            "ms": round(1000 * seconds, 2),
            "tokens_per_second": round(last[mode].completion_tokens / seconds, 2),
        }
        for mode, seconds in medians({mode: partial(answer, mode) for mode in engine.model.card.modes}, rounds).items()
    ]


def random_pass(rows: int, vocabulary: int) -> Pass:
    """Rows that all see each other, with the last block of them as outputs."""
    ids = random.Random(rows).choices(range(vocabulary), k=rows)
    return Pass(ids, 0, [rows] * rows, range(max(rows - OUTPUT_ROWS, 0), rows))


def medians(calls: Mapping[Name, Callable[[], object]], rounds: int) -> dict[Name, float]:
    """In seconds. Each round makes every call once, in a new order, so that a machine that drifts slows all alike."""
    chance = random.Random(0)
    seconds: dict[Name, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name in chance.sample(list(calls), len(calls)):
            time.sleep(SETTLE_SECONDS)
            start = time.perf_counter()
            calls[name]()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times) for name, times in seconds.items()}


def _table(rows: Iterable[Figures], headings: Mapping[str, str]) -> Table:
    columns = (Column(heading, justify="left" if key == "mode" else "right") for key, heading in headings.items())
    table = Table(*columns, box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1))
    for row in rows:
        table.add_row(*(f"{row[key]:.2f}" if isinstance(row[key], float) else str(row[key]) for key in headings))
    return table
