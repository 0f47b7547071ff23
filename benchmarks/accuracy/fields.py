"""`extract` on restaurant8k's slots, and on those of SNIPS."""

import time
from statistics import fmean

from benchmarks.prompts import spread
from benchmarks.public_sets import RESTAURANT_SLOTS, PublicSets, Row, in_requests, percent
from benchmarks.subject import Subject
from lfm2_diffusion.engine.timing import Figures

MAX_EXTRA_CHARACTERS = 10  # of a value that counts as found
SURE = 0.9
EXAMPLE_SLOTS = ({"people", "time", "date"}, {"date"}, {"time", "first_name", "last_name"})
SNIPS_SLOTS = {
    "AddToPlaylist": ("artist", "playlist", "entity_name"),
    "BookRestaurant": ("restaurant_name", "party_size_number", "city", "timeRange", "cuisine"),
    "GetWeather": ("city", "country", "timeRange", "condition_description"),
    "PlayMusic": ("artist", "album", "year", "service"),
    "RateBook": ("object_name", "rating_value", "best_rating"),
}


def measure(subject: Subject, sets: PublicSets) -> Figures:
    def marked(slots: tuple[str, ...], rows: list[Row], shown: list[Row]) -> list[Figures]:
        examples = [{"text": row.text, "values": row.values} for row in shown]
        began = time.perf_counter()
        results = in_requests(lambda texts: engine.extract(slots, texts, examples), rows)
        timed = {"seconds": (time.perf_counter() - began) / max(len(rows), 1)}
        return [marks(row, slot, result) | timed for row, result in zip(rows, results, strict=True) for slot in slots]

    engine = subject.engine
    shown = [next(row for row in sets.restaurant("tune") if row.slots.keys() == slots) for slots in EXAMPLE_SLOTS]
    turns = spread([row for row in sets.restaurant() if row not in shown], subject.prompts)
    sentences = spread([row for row in sets.snips() if row.label in SNIPS_SLOTS], subject.prompts)
    return {
        "restaurant8k": marked(RESTAURANT_SLOTS, turns, []),
        "restaurant8k, three examples": marked(RESTAURANT_SLOTS, turns, shown),
        "SNIPS": [
            mark
            for intent, slots in SNIPS_SLOTS.items()
            for mark in marked(slots, [row for row in sentences if row.label == intent], [])
        ],
    }


def marks(row: Row, slot: str, result: Figures) -> Figures:
    """A value is found if it overlaps the true one, and is not much longer."""
    true, [span] = row.slots.get(slot), result["spans"][slot] or [None]
    overlaps = bool(true and span and span[0] < true[1] and true[0] < span[1])
    return {
        "text": row.text,
        "field": slot,
        "true": row.values.get(slot),
        "value": result["values"][slot],
        "confidence": result["confidence"][slot],
        "found": overlaps and span[1] - span[0] <= true[1] - true[0] + MAX_EXTRA_CHARACTERS,
    }


def table(figures: Figures) -> list[list[str]]:
    rows = [["", "Stated values found", "Exactly", "Absent fields left null", f"Found, of values over {SURE:.0%}"]]
    rows[0].append("Time a text")
    for name, cases in figures.items():
        stated, absent = ([case for case in cases if bool(case["true"]) == wanted] for wanted in (True, False))
        shares = (
            [case["found"] for case in stated],
            [case["value"] == case["true"] for case in stated],
            [case["value"] is None for case in absent],
            [case["found"] for case in cases if case["value"] and case["confidence"] > SURE],
        )
        rows.append([name, *map(percent, shares), f"{fmean(case['seconds'] for case in cases):.2f} s"])
    return rows
