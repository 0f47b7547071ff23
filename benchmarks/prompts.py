"""Prompts that nothing was tuned on."""

import json
from pathlib import Path

CASES = Path(__file__).with_name("cases")
COUNT = 50
MAX_TOKENS = 128
SHORT_CHARACTERS = 400
INSTRUCTIONS = (
    "Fix the spelling mistakes in this text. Reply with the corrected text only.",
    "Repeat this text with its grammar and spelling corrected.",
)


def open_questions() -> list[str]:
    return _lines(CASES / "questions.txt")[:COUNT]


def spec_bench(path: Path) -> list[str]:
    """Short first turns of Spec-Bench's `question.jsonl`, spread evenly over the file and so over its categories."""
    firsts = (json.loads(line)["turns"][0] for line in _lines(path))
    short = [prompt for prompt in firsts if len(prompt) <= SHORT_CHARACTERS]
    return [short[place] for place in sorted({turn * len(short) // COUNT for turn in range(COUNT)})]


def edits() -> list[str]:
    """Most of each answer stands in its prompt."""
    texts = _lines(CASES / "misspelt.txt")
    return [f"{instruction}\n\n{text}" for text in texts for instruction in INSTRUCTIONS]


def _lines(path: Path) -> list[str]:
    return path.read_text(encoding="utf-8").splitlines()
