"""How a short question fares beside a request that is at all of its route's limits, and the memory that takes."""

import http.client
import json
import re
import statistics
import time
from contextlib import closing
from pathlib import Path

from benchmarks.speed.batching import SHORT
from benchmarks.speed.modes import ours
from benchmarks.subject import Subject
from lfm2_diffusion.engine.timing import Figures
from lfm2_diffusion.structured.spec import MAX_LABEL_CHARACTERS, MAX_LABELS
from lfm2_diffusion.tasks.decide import MAX_QUESTIONS
from lfm2_diffusion.tasks.extract.fields import MAX_FIELDS
from lfm2_diffusion.tasks.texts import MAX_TEXTS
from lfm2_diffusion.web.openai.reads import MAX_CHOICES
from lfm2_diffusion.web.openai.tools import MAX_TOOLS
from tests.serving import eventually

WORDS, SECONDS = 3000, 10  # of a text; for which each large request is watched


def largest() -> dict[str, Figures]:
    text = "big " * WORDS
    texts = [f"{number} {text}" for number in range(MAX_TEXTS)]
    labels = [f"{number} {text}"[:MAX_LABEL_CHARACTERS] for number in range(MAX_LABELS)]
    tools = [{"function": {"name": f"tool_{number}", "description": label}} for number, label in enumerate(labels)]
    questions = {f"q{at}": {"type": "score", "criteria": labels[4 * at : 4 * at + 4]} for at in range(MAX_QUESTIONS)}
    return {
        "/api/extract": {"texts": texts, "fields": {f"field {number}": "list" for number in range(MAX_FIELDS)}},
        "/api/classify": {"texts": texts, "labels": labels},
        "/v1/systemone": {"state": text, "questions": questions},
        "/v1/chat/completions": {"messages": [{"role": "user", "content": text}], "tools": tools[:MAX_TOOLS]},
        "/v1/completions": {"prompt": texts[:MAX_CHOICES]},
        "/api/generate": {"prompt": text, "template": "It is ___ and " * 32},
    }


def measure(subject: Subject) -> Figures:
    server, figures = subject.server, {}

    def short() -> float:
        start = time.perf_counter()
        ours(subject, SHORT)
        return time.perf_counter() - start

    for path, body in largest().items():
        alone, times = statistics.median(short() for _ in range(5)), []
        with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
            connection.request("POST", path, json.dumps(body))
            while sum(times) < SECONDS and (not times or server.metric("lfm2_open_requests")):
                times.append(short())
        left = time.perf_counter()
        eventually(lambda: not server.metric("lfm2_open_requests") + server.metric("lfm2_busy"), 120)
        [worker] = Path(f"/proc/{server.process.pid}/task/{server.process.pid}/children").read_text().split()
        peak = int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{worker}/status").read_text())[0]) * 1024
        figures[path] = {"ratios": [one / alone for one in times], "idle": time.perf_counter() - left, "peak": peak}
    return figures


def table(figures: Figures) -> list[list[str]]:
    rows = [["A short question beside", "Against alone", "At worst", "Seconds to stop", "Peak so far, GB"]]
    for path, one in figures.items():
        usual, worst = statistics.median(one["ratios"]), max(one["ratios"])
        rows.append([f"`{path}`", f"{usual:.1f}x", f"{worst:.1f}x", f"{one['idle']:.1f}", f"{one['peak'] / 1e9:.2f}"])
    return rows
