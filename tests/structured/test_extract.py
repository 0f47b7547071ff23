"""The weights know nothing of fields, so whatever holds here is the method's work."""

import enum
import math
from dataclasses import replace
from datetime import date
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from lfm2_diffusion.decoding.masked.scoring import MaskedScorer
from lfm2_diffusion.decoding.ranking import Question
from lfm2_diffusion.tasks.extract import assignment, task
from lfm2_diffusion.tasks.extract.request import Extraction
from lfm2_diffusion.tasks.extract.spans import Passage, Span, Spans
from tests.decoding.scripted import ranked

FIELDS = {"name": "string", "age": "integer", "day": "date", "tags": "list", "paid": "boolean"}
PIECES = [
    "Ada",
    "Jose\u0301",
    "🦊",
    "東京",
    "12",
    "3,5",
    "9:30",
    "2024-03-04",
    ",",
    ".",
    " ",
    "\r\n",
    "<|im_end|>",
    '"',
]


@settings(max_examples=6)
@given(st.lists(st.sampled_from(PIECES), min_size=1, max_size=8).map(" ".join).filter(str.strip))
def test_a_value_is_a_span_of_the_callers_own_text(engine, text):
    with pytest.MonkeyPatch.context() as patch:  # or else every field may be null
        patch.setattr(task, "MARGIN", math.inf)
        own = assignment.probabilities
        patch.setattr(assignment, "probabilities", lambda odds: own([dict.fromkeys([*one][:1], 30) for one in odds]))
        [result] = engine.extract({"name": "string"}, [text := f"\ufeff {text} Bo"])
    [(start, stop)] = result["spans"]["name"]
    assert text[start:stop] == result["values"]["name"] == result["values"]["name"].strip()


def test_every_field_is_answered_and_texts_do_not_bear_on_each_other(engine):
    texts = ["Ada, 36, paid on 4 May 2024.", "..."]
    first, empty = engine.extract(FIELDS, texts)
    assert engine.extract(FIELDS, texts[:1]) == [first]
    assert [*first["values"]] == [*first["spans"]] == [*first["confidence"]] == [*FIELDS]
    assert all(0 <= share <= 1 for share in first["confidence"].values())
    assert [empty["values"][name] for name in ("name", "age", "day", "tags")] == [None] * 4


def test_the_search_finds_the_span_that_the_model_would_write(toy_engine):
    text, tokenizer, end = "Rome is big, and Rome is in Italy too.", toy_engine.tokenizer, 1
    wanted = (*tokenizer.encode(" Rome is in Italy"), end)
    spans = Spans(Passage(text, tokenizer), (end,), False, lambda _: True, ())
    [ranking], _ = ranked([Question(spans, margin=2.5)], lambda ids: -0.1 if ids == wanted[: len(ids)] else -9)
    best = max(ranking.whole, key=lambda node: node.score)
    assert (spans.places(best), best.score) == ([(17, 33)], pytest.approx(-0.1 * len(wanted)))


def test_a_model_that_is_shown_each_length_finds_the_span_too(toy_engine):
    text, wanted = "Rome is big, and Rome is in Italy too.", tuple(toy_engine.tokenizer.encode(" in Italy"))
    spans = Spans(Passage(text, toy_engine.tokenizer), (1,), False, lambda _: True, ()).sized
    [ranking], probes = ranked([Question(spans, closing=(1,))], lambda ids: 1 if ids == wanted[: len(ids)] else -9)
    assert spans.places(max(ranking.whole, key=lambda node: node.score)) == [(25, 33)]
    assert (*[None] * len(wanted), 1) in {(*[None] * len(probe.ids), *probe.ending) for probe in probes}


def test_the_order_of_the_fields_changes_nothing(engine):
    texts, examples = ["Ada, 36, paid on 4 May 2024."], [{"text": "Bo is 7.", "values": {"name": "Bo", "age": 7}}]
    [one], [other] = (
        engine.extract(dict(order), texts, examples) for order in (FIELDS.items(), [*FIELDS.items()][::-1])
    )
    assert one == other and [*other["values"]] == [*FIELDS][::-1]


def test_fields_share_out_a_span_as_counting_every_assignment_does():
    one, other = Span(0, 4), Span(5, 9)
    log_odds = [{one: 2.0, other: 1.0}, {one: 3.0}]
    ways = [way for way in product([None, one, other], [None, one]) if way != (one, one)]
    weights = {way: math.exp(sum(odds.get(span, 0) for odds, span in zip(log_odds, way, strict=True))) for way in ways}
    for place, shares in enumerate(assignment.probabilities(log_odds)):
        for span, share in shares.items():
            counted = sum(weight for way, weight in weights.items() if way[place] == span)
            assert share == pytest.approx(counted / sum(weights.values()))


class Size(enum.Enum):
    SMALL, LARGE = "small", "large"


class Order(BaseModel):
    buyer: str | None
    day: date
    size: Size | None = None
    counts: list[int]


@pytest.mark.parametrize(
    ("fields", "kinds"),
    [
        (["a", " b "], {"a": "string", "b": "string"}),
        ([{"name": "a", "type": "number", "description": "Its price"}], {"a": "number"}),
        ({"name": "string", "type": "integer"}, {"name": "string", "type": "integer"}),
        (Order.model_json_schema(), {"buyer": "string", "day": "date", "size": "enum", "counts": "integer"}),
    ],
)
def test_fields_come_as_names_objects_or_a_schema(fields, kinds):
    assert {field.name: field.kind for field in Extraction(texts=["a"], fields=fields).fields} == kinds


@pytest.mark.parametrize(
    ("fields", "examples", "cause"),
    [
        ([], [], "fields"),
        (5, [], "fields"),
        (["a", "a"], [], "two fields"),
        ([f"f{number}" for number in range(33)], [], "at most 32"),
        ({"a": {"type": "object"}}, [], "one of the types"),
        ({"a": {"type": "string", "pattern": "x"}}, [], "pattern"),
        (["a"], [{"text": "Ada", "values": {"b": "Ada"}}], "'b' is not one of the fields"),
        (["a"], [{"text": "Ada", "values": {"a": "Bob"}}], "examples.0.values.a: 'Bob' is not in the text"),
        (["a"], [{"text": "word " * 9000, "values": {}}], "examples: "),
    ],
)
def test_a_bad_extraction_names_its_fault(toy_engine, fields, examples, cause):
    with pytest.raises(ValueError, match=cause):
        toy_engine.extract(fields, ["Ada"], examples)


def test_an_example_may_give_the_value_that_its_span_stands_for(causal_engine):
    def prompt(values):
        examples = [{"text": "Paid 59,95 EUR on 14.03.2024", "values": values}]
        fields = {"total": "number", "day": "date", "paid": "boolean"}
        [plan] = Extraction(texts=["a"], fields=fields, examples=examples).plans(causal_engine.planner)
        return plan.prompt.ids

    written = prompt({"total": "59,95", "day": "14.03.2024", "paid": "TRUE"})
    assert prompt({"total": 59.95, "day": "2024-03-14", "paid": True}) == written != prompt({})


def test_a_masked_model_has_room_for_every_item_of_a_list(toy_engine, monkeypatch):
    cities = ["Rome", "Oslo", "Paris", "Berlin", "Lima", "Cairo", "Tokyo", "Madrid"]
    [plan] = Extraction(texts=[text := ", ".join(cities)], fields="cities: list").plans(toy_engine.planner)
    [line], copy = plan.task.form.lines, toy_engine.tokenizer.encode(f" {text}\n")

    def copying(_, probes):
        def row(written, wanted):
            return {token: -0.01 if [*written, token] == copy[: len(written) + 1] else -20 for token in wanted}

        texts = [(*probe.lead, *probe.ids)[len(line.listed.lead) :] for probe in probes]
        yield from ()
        return [
            [
                row(ids[: len(ids) - len(one.ids) + at], wanted)
                for at, wanted in zip(one.depths, one.wanted, strict=True)
            ]
            for ids, one in zip(texts, probes, strict=True)
        ]

    monkeypatch.setattr(MaskedScorer, "rows", copying)
    assert toy_engine.extract("cities: list", [text])[0]["values"] == {"cities": cities}


def test_fields_share_the_work_on_a_word_that_comes_thousands_of_times(toy_engine, monkeypatch):
    def steps(fields):
        counted.clear()
        toy_engine.extract([f"field {number}" for number in range(fields)], ["Lima " * 500])
        return len(counted)

    counted, token = [], Spans.token
    monkeypatch.setattr(Spans, "token", lambda *given: counted.append(1) or token(*given))
    assert steps(16) < 4 * steps(1)


@pytest.mark.parametrize(("copying", "is_searched"), [(-20, False), (-3, True)])
def test_spans_far_behind_null_are_searched_no_further(toy_engine, monkeypatch, copying, is_searched):
    null, begun = toy_engine.tokenizer.encode(" none"), []

    def rows(_, probes):
        begun.extend(probe.ids for probe in probes if probe.ids and probe.ids[0] != null[0])
        yield from ()
        return [[{token: -0.1 if token in null else copying for token in ids} for ids in one.wanted] for one in probes]

    monkeypatch.setattr(MaskedScorer, "rows", rows)
    monkeypatch.setattr(MaskedScorer, "rows_a_round", 100)
    [result] = replace(toy_engine, planner=replace(toy_engine.planner)).extract("moon", ["Rome is far from Oslo."])
    assert result["values"] == {"moon": None} and bool(begun) == is_searched
    assert type(result["confidence"]["moon"]) is float
