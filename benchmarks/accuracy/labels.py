"""`classify` on SNIPS and banking77, beside a zero-shot classifier of the same size."""

import random
import time
import tomllib
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import NamedTuple

from benchmarks.accuracy.fields import SURE
from benchmarks.prompts import CASES, spread
from benchmarks.public_sets import PublicSets, Row, in_requests, percent
from benchmarks.subject import Subject
from lfm2_diffusion.engine.timing import Figures
from lfm2_diffusion.tasks.wording import in_words

PEER = "facebook/bart-large-mnli"
GROUP, EXAMPLES = 10, 2  # labels of banking77 at a time; examples of each
WANT, ABOUT = "What does the user want?", "What is this bank customer's message about?"
# By SNIPS's intent, what such a text does.
DOES = {
    "AddToPlaylist": "ask to add music to a playlist",
    "BookRestaurant": "ask to book a restaurant",
    "GetWeather": "ask about the weather",
    "PlayMusic": "ask to play music",
    "RateBook": "rate a book",
    "SearchScreeningEvent": "ask about cinema showings",
}
NAMED = ("BookRestaurant", "GetWeather", "RateBook")  # the rest are "other"

Labelled = tuple[str, float]  # the best label, and its score


class Quiz(NamedTuple):
    question: str
    labels: Sequence[str]
    rows: list[Row]
    examples: Sequence[Row] = ()  # the rows that they may come from
    claim: str = ""  # that "yes" stands for


def quizzes(sets: PublicSets, most: int | None) -> dict[str, list[Quiz]]:
    snips, banking = spread(sets.snips(), most), spread(sets.banking(), most)
    intents, topics = (sorted({row.label for row in rows}) for rows in (sets.snips(), sets.banking()))
    random.Random(0).shuffle(topics)
    groups = [
        Quiz(ABOUT, (topics * 2)[at : at + GROUP], _of(banking, topics[at : at + GROUP]), sets.banking("tune"))
        for at in range(0, len(topics), GROUP)
    ]
    others = [row if row.label in NAMED else row._replace(label="other") for row in snips]
    [(question, by_label)] = tomllib.loads((CASES / "labels.toml").read_text(encoding="utf-8")).items()
    opinions = [Row(text, label, {}) for label, texts in by_label.items() for text in texts]
    return {
        "SNIPS, 7 intents": [Quiz(WANT, intents, snips, sets.snips("tune"))],
        f"banking77, {GROUP} labels at a time": groups,
        "SNIPS, yes or no": [_yes_or_no(snips, intent) for intent in DOES],
        'SNIPS, 3 intents and "other"': [Quiz(WANT, [*NAMED, "other"], others)],
        'Our own opinions, with "neutral"': [Quiz(question, list(by_label), spread(opinions, most))],
    }


def _of(rows: Sequence[Row], labels: Sequence[str]) -> list[Row]:
    return [row for row in rows if row.label in labels]


def _yes_or_no(rows: list[Row], intent: str) -> Quiz:
    """Half are yes."""
    yes = [row._replace(label="yes") for row in _of(rows, [intent])]
    no = spread([row._replace(label="no") for row in rows if row.label != intent], len(yes))[: len(yes)]
    return Quiz(f"Does the writer {DOES[intent]}?", ["yes", "no"], yes + no, claim=f"They {DOES[intent]}.")


def measure(subject: Subject, sets: PublicSets, with_peer: bool = False) -> Figures:
    def ours(quiz: Quiz, shots: int) -> list[Labelled]:
        shown = [row for label in quiz.labels for row in _of(quiz.examples, [label])[:shots]]
        examples = [{"text": row.text, "label": row.label} for row in shown]
        results = in_requests(partial(engine.classify, quiz.question, quiz.labels, examples=examples), quiz.rows)
        return [(result["label"], max(result["scores"].values())) for result in results]

    engine, peer = subject.engine, {PEER: _peer(subject.engine.threads)} if with_peer else {}
    figures: Figures = {}
    for name, group in quizzes(sets, subject.prompts).items():
        shown = {"Ours, with examples": partial(ours, shots=EXAMPLES)} if group[0].examples else {}
        for contender, label in ({"Ours": partial(ours, shots=0)} | shown | peer).items():
            began = time.perf_counter()
            cases = [[*row[:2], *one] for quiz in group for row, one in zip(quiz.rows, label(quiz), strict=True)]
            figures.setdefault(name, {})[contender] = {"cases": cases, "seconds": time.perf_counter() - began}
    return figures


def _peer(threads: int) -> Callable[[Quiz], list[Labelled]]:
    """As `transformers` runs it, in float32, with a text's labels in one batch."""
    import torch
    from transformers import pipeline

    torch.set_num_threads(threads)
    classify = pipeline("zero-shot-classification", model=PEER, device="cpu")
    classify("Hello.", ["greeting"])

    def label(quiz: Quiz) -> list[Labelled]:
        if quiz.claim:
            results = (classify(row.text, [quiz.claim], hypothesis_template="{}") for row in quiz.rows)
            return [
                max(("yes", result["scores"][0]), ("no", 1 - result["scores"][0]), key=itemgetter(1))
                for result in results
            ]
        by_words = dict(zip(in_words(quiz.labels), quiz.labels, strict=True))
        results = (classify(row.text, [*by_words], batch_size=GROUP) for row in quiz.rows)
        return [(by_words[result["labels"][0]], result["scores"][0]) for result in results]

    return label


def table(figures: Figures) -> list[list[str]]:
    def cell(run: Figures | None) -> str:
        if not run or not run["cases"]:
            return ""
        right, sure = ([true == found for _, true, found, score in run["cases"] if score > bar] for bar in (0, SURE))
        return f"{percent(right)} ({percent(sure)}), {run['seconds'] / len(right):.2f} s"

    contenders = list(dict.fromkeys(contender for runs in figures.values() for contender in runs))
    rows = ([name, *(cell(runs.get(one)) for one in contenders)] for name, runs in figures.items())
    return [[f"Right (of scores over {SURE:.0%}), and time a text", *contenders], *rows]
