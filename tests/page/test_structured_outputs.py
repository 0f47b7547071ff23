"""Fill, and runs that a grammar has shaped."""

import json

from playwright.sync_api import expect

from tests.page.visitor import FRANCE, MARKUP, PARIS, dump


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


def test_a_fill_and_its_edit_open_in_fill_and_regenerate_keeps_the_gaps(visit):
    visitor, template = visit(), "The ___ is Paris."
    visitor.fill(FRANCE, template)
    for is_edit in (False, True):
        if is_edit:
            visitor.canvas.locator(".token:not(:empty)").first.click()
            visitor.card.locator(".alternative:enabled").first.click()
            visitor.version(2)
        by_link, by_file = visit(visitor.copied("Copy link")), visit()
        by_file.open_run(visitor.downloaded("Download run").read_bytes())
        for guest in (by_link, by_file):
            assert guest.answer() == visitor.answer()
            expect(guest.field("Text with gaps")).to_have_value(template)
            guest.press("Regenerate")
            guest.version(2)
            assert guest.request()["template"] == template


def test_a_model_without_shapes_takes_a_slot_an_underscore(visit, toy_server):
    ready = toy_server.get("/api/ready").json() | {"shapes": False}
    visitor = visit(routes={"**/api/ready": lambda route: route.fulfill(json=ready)})
    visitor.pick("Fill")
    expect(visitor.page.get_by_text("cannot find a length")).to_be_visible()
    assert visitor.fill(FRANCE, "The capital ____ is ___.") == PARIS
    assert visitor.request()["canvas"] == ["The capital", None, None, " is", None, "."]


def test_a_gap_inside_a_word_is_filled_with_part_of_it(visitor):
    assert visitor.fill(FRANCE, "The capital of France is Pa___s.").startswith("The capital of France is Pa")
    assert visitor.request()["template"] == "The capital of France is Pa___s."


def test_a_saved_run_under_a_schema_opens_and_is_regenerated_under_it(visitor, toy_server):
    shape = {"json": {"type": "array", "const": [MARKUP]}}
    visitor.open_run(dump(toy_server.generate(prompt="Anything", structured_outputs=shape, details=True)))
    assert json.loads(visitor.answer()) == [MARKUP]
    visitor.press("Regenerate")
    assert json.loads(visitor.version(2)) == [MARKUP]
    expect(visitor.page.locator("main img")).to_have_count(0)


def test_several_gaps_are_seen_to_fill_together(visitor):
    assert visitor.fill(FRANCE, "The ___ of ___ is ___.") == PARIS
    visitor.slider.press("End")
    visitor.slider.press("ArrowLeft")
    expect(visitor.canvas.locator(".token:not(:empty)")).to_have_count(0)
    guesses = visitor.canvas.locator(".mask").evaluate_all("masks => masks.map((mask) => mask.dataset.guess)")
    assert [*filter(None, guesses)] == ["capital", "France", "Paris"]
