"""On a few made-up rows in the formats of the public sets."""

import json

import pytest

from benchmarks.__main__ import main
from benchmarks.accuracy import fields, labels, whole_answers
from benchmarks.public_sets import PublicSets, Row


@pytest.fixture
def folder(tmp_path):
    def write(name, text):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)

    for intent in labels.DOES:
        rows = [{"data": [{"text": f"{number} in "}, {"text": "Rome", "entity": "city"}]} for number in range(4)]
        write(f"snips/validate_{intent}.json", json.dumps({intent: rows}))
    write("banking77/test.csv", "text,category\n" + "".join(f"Card {row},topic_{row // 4}\n" for row in range(40)))
    turns = [
        {"userInput": {"text": f"Al {row}"}, "labels": [{"slot": slot, "valueSpan": {"endIndex": 2}} for slot in slots]}
        for slots in fields.EXAMPLE_SLOTS
        for row in range(4)
    ]
    write("restaurant8k/test.json", json.dumps([*turns, turns[0] | {"context": {"requestedSlots": ["time"]}}]))
    write("spec_bench/question.jsonl", '{"turns": ["Hi"]}\n' * 4)
    return tmp_path


def test_the_parts_share_no_row_and_spans_are_read(folder):
    tune, test = (PublicSets(folder, part) for part in ("tune", "test"))
    assert {row.text for row in tune.banking()}.isdisjoint(row.text for row in test.banking())
    assert (len(tune.restaurant()), len(test.restaurant())) == (3, 9)
    assert (test.snips()[0].values, test.restaurant()[0].values) == (
        {"city": "Rome"},
        dict.fromkeys(["people", "time", "date"], "Al"),
    )


@pytest.mark.parametrize(("span", "found"), [((4, 12), True), ((0, 3), False), ((0, 25), False), (None, False)])
def test_a_value_is_found_if_it_overlaps_and_is_not_much_longer(span, found):
    result = {"spans": {"people": [span] if span else []}, "values": {"people": "?"}, "confidence": {"people": 1}}
    assert fields.marks(Row("for 5 people at nine o'clock", "", {"people": (4, 5)}), "people", result)["found"] is found


def test_a_loop_is_a_sentence_that_comes_three_times_outside_code():
    line = "Go for a walk in the park"
    assert whole_answers.loops(f"1. {line}\n2. Read\n3. {line}\n4. {line}.")
    assert not whole_answers.loops(f"{line}. Then rest. {line}.") and not whole_answers.loops(f"    {line}\n" * 3)


def test_the_measures_print_their_tables(folder, causal_folder, capsys):
    flags = ["--threads", "1", "--prompts", "2", "--data", str(folder), "--work", str(folder / "work")]
    main([str(causal_folder), "labels", "fields", "tools", "answers", *flags])
    shown = capsys.readouterr().out
    assert "| Everyday requests, `speculative` | 2 |" in shown
    for start in ("| SNIPS, 7 intents |", "| restaurant8k, three examples |", "| The right tool, under `auto` |"):
        assert "% of " in next(line for line in shown.splitlines() if line.startswith(start))
