"""The labelled public sets, from a folder that has `snips`, `banking77`, `restaurant8k` and `spec_bench`.

Every fourth row is for tuning, and supplies the examples. The figures in the docs come from the others.
"""

import csv
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

from benchmarks.prompts import spec_bench
from lfm2_diffusion.tasks.texts import MAX_TEXTS

Part = Literal["tune", "test"]
T = TypeVar("T")

RESTAURANT_SLOTS = ("people", "time", "date", "first_name", "last_name")
LONGEST_CHAT = 300  # characters
SUMMARIZE, SENTENCE_WORDS = "Summarize: ", range(12, 31)


class Row(NamedTuple):
    text: str
    label: str
    slots: dict[str, tuple[int, int]]

    @property
    def values(self) -> dict[str, str]:
        return {slot: self.text[start:stop] for slot, (start, stop) in self.slots.items()}


def part_of(rows: list[T], part: Part) -> list[T]:
    return [row for place, row in enumerate(rows) if (place % 4 == 0) == (part == "tune")]


def in_requests(ask: Callable[[list[str]], list[T]], rows: Sequence[Row]) -> list[T]:
    texts = [row.text for row in rows]
    return [result for first in range(0, len(texts), MAX_TEXTS) for result in ask(texts[first : first + MAX_TEXTS])]


def percent(marks: Sequence[bool]) -> str:
    return f"{sum(marks) / len(marks):.1%} of {len(marks)}" if marks else ""


@dataclass(frozen=True)
class PublicSets:
    folder: Path
    part: Part = "test"

    def snips(self, part: Part | None = None) -> list[Row]:
        rows = []
        for path in sorted((self.folder / "snips").glob("validate_*.json")):
            [(intent, sentences)] = json.loads(path.read_text(encoding="utf-8", errors="replace")).items()
            for sentence in sentences:
                text, slots = "", {}
                for piece in sentence["data"]:
                    if "entity" in piece:
                        slots.setdefault(piece["entity"], (len(text), len(text) + len(piece["text"])))
                    text += piece["text"]
                rows.append(Row(text, intent, slots))
        return part_of(rows, part or self.part)

    def banking(self, part: Part | None = None) -> list[Row]:
        with (self.folder / "banking77/test.csv").open(encoding="utf-8", newline="") as file:
            rows = [Row(row["text"], row["category"], {}) for row in csv.DictReader(file)]
        return part_of(rows, part or self.part)

    def restaurant(self, part: Part | None = None) -> list[Row]:
        """Without the turns that answer a question, which the text does not hold."""
        rows = []
        for turn in json.loads((self.folder / "restaurant8k/test.json").read_text(encoding="utf-8")):
            spans = {label["slot"]: label["valueSpan"] for label in turn.get("labels", ())}
            slots = {slot: (span.get("startIndex", 0), span["endIndex"]) for slot, span in spans.items()}
            if not turn.get("context", {}).get("requestedSlots"):
                rows.append(Row(turn["userInput"]["text"], "", slots))
        return part_of(rows, part or self.part)

    def chat(self) -> list[str]:
        """Spec-Bench's short first turns."""
        turns = part_of([first for first, *_ in spec_bench(self.folder)], self.part)
        return [turn for turn in turns if len(turn) < LONGEST_CHAT]

    def news(self) -> list[str]:
        """The sentences of middling length in Spec-Bench's articles."""
        articles = [
            first.removeprefix(SUMMARIZE) for first, *_ in spec_bench(self.folder) if first.startswith(SUMMARIZE)
        ]
        sentences = (
            one for text in part_of(articles, self.part) for one in re.split(r"(?<=[a-z][.?!]) +(?=[A-Z])", text)
        )
        return [sentence for sentence in sentences if len(sentence.split()) in SENTENCE_WORDS]
