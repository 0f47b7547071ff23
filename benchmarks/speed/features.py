"""What each feature costs on a new text, in plain reads of that: a prefill and one token."""

import json
import statistics
import tempfile
import time
from collections.abc import Callable
from itertools import count
from pathlib import Path

from benchmarks.accuracy import tools
from benchmarks.prompts import spec_bench, spread
from benchmarks.public_sets import RESTAURANT_SLOTS, SUMMARIZE, PublicSets
from benchmarks.subject import Subject
from lfm2_diffusion.cli import parser
from lfm2_diffusion.cli.batch.answers import answer_rows, planner_of_rows
from lfm2_diffusion.cli.batch.defaults import read_defaults
from lfm2_diffusion.cli.batch.rows import read_rows
from lfm2_diffusion.engine.timing import Figures
from lfm2_diffusion.request.request import Request

READ, WORDS, QUESTION = "One plain read", (30, 300), "What is this text about?"
SCHEMA = {"type": "object", "properties": {"topic": {"enum": ["sport", "crime", "other"]}, "good": {"type": "boolean"}}}
SCHEMA |= {"required": ["topic", "good"], "additionalProperties": False}
SUBJECTS = ("sport", "crime", "money", "health", "music", "travel", "a child", "an animal", "a court", "a war")
SEARCH = {"type": "function", "function": {"name": "search_works", "description": "Find a book or a film."}}

Ask = Callable[[str], object]


def measure(subject: Subject, sets: PublicSets) -> Figures:
    articles = [
        first.removeprefix(SUMMARIZE).split() for first, *_ in spec_bench(sets.folder) if first.startswith(SUMMARIZE)
    ]
    articles = spread([words for words in articles if len(words) >= max(WORDS)], subject.long_rounds + 1)
    figures, numbers = Figures(), count()
    for interface, asks in _interfaces(subject, sets).items():
        for size in WORDS:
            seconds: dict[str, list[float]] = {name: [] for name in asks}
            for words in articles:
                for name, ask in asks.items():
                    # Its own first word keeps a text out of the prefix cache.
                    text = " ".join([f"{next(numbers)}:", *words[1:size]])
                    start = time.perf_counter()
                    ask(text)
                    seconds[name].append(time.perf_counter() - start)
            figures[f"{interface}, {size} words"] = {
                name: statistics.median(all_[1:]) for name, all_ in seconds.items()
            }
    return figures


def table(figures: Figures) -> list[list[str]]:
    def cell(name: str, seconds: Figures) -> str:
        return (
            ""
            if name not in seconds
            else f"{seconds[READ]:.3f} s"
            if name == READ
            else f"{seconds[name] / seconds[READ]:.1f}"
        )

    rows = ([name, *(cell(name, seconds) for seconds in figures.values())] for name in next(iter(figures.values())))
    return [["In plain reads", *figures], *rows]


def _with_gaps(text: str) -> str:
    words = text.split()
    return " ".join(
        "___" if place in (len(words) // 3, 2 * len(words) // 3) else word for place, word in enumerate(words)
    )


def _interfaces(subject: Subject, sets: PublicSets) -> dict[str, dict[str, Ask]]:
    engine, server, fields = subject.engine, subject.server, ", ".join(RESTAURANT_SLOTS)
    labels = {
        f"{len(own)} labels": own
        for own in (sorted({row.label for row in rows}) for rows in (sets.snips(), sets.banking()))
    }
    requests: dict[str, Callable[[str], Figures]] = {
        READ: lambda text: {"prompt": text, "max_tokens": 1},
        "2 gaps": lambda text: {"template": _with_gaps(text)},
        "JSON of two fields": lambda text: {"prompt": text, "structured_outputs": {"json": SCHEMA}},
    }
    nouls = [
        (f"q{place}", {"type": "noul", "instructions": f"Is it about {one}?"}) for place, one in enumerate(SUBJECTS)
    ]
    decisions = {"1 decision": dict(nouls[:1]), "10 decisions": dict(nouls)}

    def with_tools(text: str) -> Figures:
        offered = [*map(tools.declared, tools.TOOLS), SEARCH]
        return {"messages": [{"role": "user", "content": text}], "tools": offered, "max_tokens": 1}

    def post(path: str, body: Callable[[str], Figures]) -> Ask:
        return lambda text: server.post(path, body(text)).raise_for_status()

    def batch(row: Callable[[str], Figures], *flags: str) -> Ask:
        """As the command runs once the model has loaded."""
        plan_row = planner_of_rows(engine, read_defaults(parser().parse_args(["batch", "in", "out", *flags])))

        def ask(text: str) -> object:
            with tempfile.TemporaryDirectory() as folder:
                (path := Path(folder, "in.jsonl")).write_text(json.dumps(row(text)))
                return [*answer_rows(engine, read_rows(path, None), plan_row)]

        return ask

    http = {
        name: post("/api/generate", lambda text, own=own: own(text) | {"stream": False})
        for name, own in requests.items()
    }
    python = {name: lambda text, own=own: engine.answer(Request(**own(text))) for name, own in requests.items()}
    rows = {name: batch(own) for name, own in requests.items()}
    for name, own in labels.items():
        http[name] = post("/api/classify", lambda text, own=own: {"labels": own, "texts": [text]})
        python[name] = lambda text, own=own: engine.classify(QUESTION, own, [text])
        rows[name] = batch(lambda text: {"prompt": text}, "--labels", json.dumps(own))
    http["5 fields"] = post("/api/extract", lambda text: {"fields": fields, "texts": [text]})
    python["5 fields"] = lambda text: engine.extract(fields, [text])
    rows["5 fields"] = batch(lambda text: {"prompt": text}, "--fields", fields)
    http["A choice among 7 tools"] = post("/v1/chat/completions", with_tools)
    rows["A choice among 7 tools"] = batch(
        lambda text: {"custom_id": 1, "url": "/v1/chat/completions", "body": with_tools(text)}
    )
    for name, questions in decisions.items():
        http[name] = post("/v1/systemone", lambda text, own=questions: {"state": text, "questions": own})
        python[name] = lambda text, own=questions: engine.decide(text, own)
    return {"HTTP": http, "Python": python, "`batch`": rows}
