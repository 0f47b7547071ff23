"""`lfm2-diffusion bench`"""

import json
from argparse import Namespace
from collections.abc import Iterable, Mapping

from rich import box
from rich.console import Console
from rich.table import Column, Table

from lfm2_diffusion.cli.status import showing_progress
from lfm2_diffusion.engine.loading import Loader
from lfm2_diffusion.engine.timing import Figures, time_answers, time_passes
from lfm2_diffusion.settings import Settings

ANSWER_ROUNDS = 3
MOST_TOKENS = 256  # a model that thinks has room for far more by default


def run(settings: Settings, arguments: Namespace) -> None:
    with showing_progress() as report:
        loader = Loader(settings, report)
        engine = loader.engine(loader.checkpoint("bench"))
    config = engine.config
    max_tokens = min(config.max_tokens, MOST_TOKENS)
    with Console(stderr=True).status("Timing"):
        passes = time_passes(engine)
        answers = time_answers(engine, config.examples[0], max_tokens, ANSWER_ROUNDS)
    if arguments.json:
        subject = {
            "model": config.name,
            "backend": engine.backend_name,
            "kernel": engine.kernel,
            "threads": engine.threads,
        }
        print(json.dumps(subject | {"passes": passes, "answers": answers}))
        return
    print(f"{config.name} on {engine.backend_name} ({engine.kernel}), threads: {engine.threads}")
    Console().print(_table(passes, {"rows": "Rows in a pass", "ms": "ms"}))
    print(f'"{config.examples[0]}", up to {max_tokens} tokens')
    headings = {"mode": "Mode", "tokens": "Tokens", "passes": "Passes", "ms": "ms"}
    Console().print(_table(answers, headings | {"tokens_per_second": "Tokens a second"}))


def _table(rows: Iterable[Figures], headings: Mapping[str, str]) -> Table:
    columns = (Column(heading, justify="left" if key == "mode" else "right") for key, heading in headings.items())
    table = Table(*columns, box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1))
    for row in rows:
        table.add_row(*(f"{row[key]:.2f}" if isinstance(row[key], float) else str(row[key]) for key in headings))
    return table
