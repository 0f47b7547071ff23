"""Fill, Extract and Classify."""

import json
import math

import pytest
from playwright.sync_api import expect
from pytest import approx

from tests.page.visitor import DATA, FRANCE, MARKUP, PARIS, dump, parse

SHARES = "rows => rows.map(row => +row.style.getPropertyValue('--share'))"


def test_gaps_of_any_width_are_filled_between_fixed_words(visitor):
    assert visitor.fill(FRANCE, "The ___ of France is ___.") == PARIS
    assert visitor.request()["template"] == "The ___ of France is ___."
    expect(visitor.canvas.locator(".token:not(:empty)")).to_have_text(["capital", "Paris"])
    expect(visitor.turn.locator(".figures")).to_contain_text("2 tokens")
    expect(visitor.turn.locator(".note")).to_have_count(0)

    visitor.button("Start over").click()
    assert visitor.fill(FRANCE, "  The capital\u00a0________ is \uff3f\uff3f\uff3f.\n") == PARIS

    visitor.field("Text with gaps").fill("No gap __ here")
    visitor.button("Send").click()
    expect(visitor.page.locator("#hint")).to_contain_text("three underscores")
    expect(visitor.prompt).to_have_value(FRANCE)


def test_a_link_and_regenerate_keep_the_gaps(visit):
    visitor = visit()
    visitor.fill(FRANCE, "The ___ is Paris.")
    guest = visit(visitor.copied("Copy link"), paced=True)
    assert guest.answer() == visitor.answer()
    guest.press("Regenerate")
    guest.version(2)
    assert guest.request()["template"] == "The ___ is Paris."


def test_a_model_without_shapes_takes_a_slot_an_underscore(visit, toy_server):
    ready = toy_server.get("/api/ready").json() | {"shapes": False}
    visitor = visit(routes={"**/api/ready": lambda route: route.fulfill(json=ready)})
    visitor.pick("Fill")
    expect(visitor.page.get_by_text("cannot find a length")).to_be_visible()
    assert visitor.fill(FRANCE, "The capital ____ is ___.") == PARIS
    assert visitor.request()["canvas"] == ["The capital", None, None, " is", None, "."]


def test_typed_fields_become_a_schema_and_faults_keep_the_text(visitor):
    visitor.pick("Extract")
    visitor.prompt.fill("Ada is 36.")
    for fields, cause in [("", "Name the fields"), ("age: years", "“years” is no type"), ("{x", "is not JSON")]:
        visitor.field("Fields").fill(fields)
        visitor.button("Send").click()
        expect(visitor.page.locator("#hint")).to_contain_text(cause)
    expect(visitor.prompt).to_have_value("Ada is 36.")

    visitor.field("Fields").fill(" known (Boolean),\nis old : boolean; ")
    visitor.button("Send").click()
    assert json.loads(visitor.answer()).keys() == {"known", "is old"}
    assert "Ada is 36." in visitor.contents()[0]
    expect(visitor.turn.locator(".meter")).to_have_count(2)


def test_a_pasted_schema_is_kept_to_or_refused_by_its_keyword(visit):
    visitor = visit(refused=[400])
    visitor.pick("Extract")
    for schema in ({"type": "array", "unevaluatedItems": False}, {"type": "array", "const": [MARKUP]}):
        visitor.field("Fields").fill(json.dumps(schema, indent=2))
        visitor.prompt.fill("Anything")
        visitor.button("Send").click()
        visitor.answer()
    expect(visitor.earlier(0).turn.locator(".failure")).to_contain_text("unevaluatedItems")
    assert json.loads(visitor.answer()) == [MARKUP]
    expect(visitor.page.locator("main img")).to_have_count(0)


def test_a_values_confidence_is_that_of_its_tokens_and_comes_when_it_is_whole(visitor):
    first, *_, done = parse((DATA / "run-v1.ndjson").read_text(encoding="utf-8"))
    tokens, sure = ['{"a":', ' "x', ", y", '", "n":', " 3", "6", "}"], [0.1, 0.5, 0.8, 0.9, 0.6, 0.5, 0.2]
    frames = [
        {"step": step, "tokens": tokens[:count] + [None] * (7 - count), "revealed": [], "confidence": sure}
        for step, count in [(1, 3), (2, 7)]
    ]
    first |= {"tokens": [None] * 7, "response_format": {"type": "json_object"}}
    visitor.open_run(dump([first, *frames, done | {"text": "".join(tokens)}]))
    visitor.answer()
    rows = visitor.turn.locator(".meter")
    expect(rows.locator("span")).to_have_text(['a: "x, y"', "n: 36"])
    assert rows.evaluate_all(SHARES) == approx([math.prod(sure[1:4]), math.prod(sure[4:6])])
    visitor.slider.press("ArrowLeft")
    expect(rows).to_have_count(0)


def test_each_label_gets_a_bar_of_its_score(visitor):
    visitor.pick("Classify")
    visitor.field("Labels").fill("green")
    visitor.prompt.fill("grass")
    visitor.button("Send").click()
    expect(visitor.page.locator("#hint")).to_contain_text("two labels or more")

    visitor.field("Labels").fill(f"green, red,\n{MARKUP}, red")
    visitor.field("Question").fill("What colour is it?")
    visitor.button("Send").click()
    rows = visitor.turn.locator(".meter")
    expect(rows).to_have_count(3)
    asked = visitor.request()
    assert asked.pop("cache_salt") and asked == {
        "question": "What colour is it?",
        "labels": ["green", "red", MARKUP],
        "texts": ["grass"],
    }
    scores = visitor.reply()[0]["results"][0]["scores"]
    ranked = sorted(scores, key=scores.get, reverse=True)
    expect(rows.locator("span")).to_have_text(ranked)
    assert rows.evaluate_all(SHARES) == approx([scores[label] for label in ranked])


@pytest.mark.parametrize(("view", "field"), [("Extract", "Fields"), ("Classify", "Labels"), ("Fill", "Text with gaps")])
def test_an_example_runs_on_one_click_and_leaves_its_fields_to_vary(visitor, view, field):
    visitor.pick(view)
    visitor.page.locator(".example:visible").first.click()
    reply = visitor.reply()[-1]
    assert "done" in reply or "results" in reply
    expect(visitor.field(field)).not_to_be_empty()
