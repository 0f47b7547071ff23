"""Prompts that nothing was tuned on."""

import json
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

CASES = Path(__file__).with_name("cases")
COUNT = 50
MAX_TOKENS = 128
SHORT_CHARACTERS = 400
LONG_WORDS = range(400, 600)
INSTRUCTIONS = (
    "Fix the spelling mistakes in this text. Reply with the corrected text only.",
    "Repeat this text with its grammar and spelling corrected.",
)


def own(name: str) -> list[str]:
    return _lines(CASES / f"{name}.txt")


def open_questions() -> list[str]:
    return own("questions")[:COUNT]


def short_prompts(data: Path) -> list[str]:
    """Of all Spec-Bench's categories."""
    return [first for first, *_ in spec_bench(data) if len(first) <= SHORT_CHARACTERS]


def chats(data: Path) -> list[str]:
    """The first turns of Spec-Bench's conversations, which are MT-Bench's."""
    return [first for first, *later in spec_bench(data) if later]


def long_prompts(data: Path) -> list[str]:
    """Spec-Bench's articles to summarise, and its questions about passages."""
    return [first for first, *_ in spec_bench(data) if len(first.split()) in LONG_WORDS]


def spread(rows: list[T], most: int | None) -> list[T]:
    """So many, from all over: the public sets are sorted by kind."""
    return rows if not most or most >= len(rows) else [rows[place * len(rows) // most] for place in range(most)]


def edits() -> list[str]:
    """Most of each answer stands in its prompt."""
    return [f"{instruction}\n\n{text}" for text in own("misspelt") for instruction in INSTRUCTIONS]


def spec_bench(data: Path) -> list[list[str]]:
    return [json.loads(line)["turns"] for line in _lines(data / "spec_bench" / "question.jsonl")]


def _lines(path: Path) -> list[str]:
    return path.read_text(encoding="utf-8").splitlines()
