"""Extract and Classify, and what they share with Fill. The samples in data/ must open forever: never edit them."""

import json

import pytest
from playwright.sync_api import expect
from pytest import approx

from tests.page.visitor import DATA, MARKUP

SHARES = "rows => rows.map(row => +row.style.getPropertyValue('--share'))"
MARKS = "marks => marks.map(mark => [mark.textContent, mark.title])"
TYPED = {
    "Extract": {"Text": "Ada is 36.\nShe lives in Rome.", "Fields": "name, age: integer"},
    "Classify": {"Text": "grass", "Labels": "green, red", "Question": "What colour?", "Examples": "blood -> red"},
}
BOXES = TYPED | {"Fill": {"Text with gaps": "The ___ is Paris.", "Prompt": "What is it?"}}


def shown(visitor):
    """The result, once it has come."""
    expect(visitor.turn.get_by_role("button", name="Download result")).to_be_visible()
    return visitor.turn.locator(".prompt, .source, .meter").all_text_contents()


def test_extract_asks_its_route_and_shows_what_that_found(visitor):
    text = TYPED["Extract"]["Text"]
    visitor.submit("Extract", Text=text, Fields='{"name": "string", "age": "int", "days": ["date"], "size": "S | M"}')
    shown(visitor)
    expect(visitor.turn.locator("dt small")).to_have_text(["text", "integer", "list[date]", "one of S, M"])
    expect(visitor.turn.locator(".prompt")).to_have_text("name, age, days, size")
    [found] = visitor.reply()[0]["results"]
    expect(visitor.turn.locator("dt span")).to_have_text(list(found["values"]))
    expect(visitor.turn.get_by_text("not found")).to_have_count(list(found["values"].values()).count(None))
    assert visitor.turn.locator(".meter").evaluate_all(SHARES) == approx(list(found["confidence"].values()))
    assert json.loads(visitor.copied("Copy answer")) == found["values"]


def test_values_are_marked_in_the_text_by_code_points_even_where_they_overlap(visitor):
    text = f"🦊🦊 Ada King, {MARKUP}, 03/04/2024, tea and 🍰"
    words = {"name": ["Ada King"], "surname": ["King"], MARKUP: [MARKUP], "day": ["03/04/2024"], "food": ["tea", "🍰"]}
    spans = {name: [[text.index(one), text.index(one) + len(one)] for one in found] for name, found in words.items()}
    values = {name: found if name == "food" else found[0] for name, found in words.items()}
    values |= {"paid": False, "count": 0, "email": None}
    found = {"values": values, "spans": dict.fromkeys(values, ()) | spans, "confidence": dict.fromkeys(values, 0.5)}
    reply = {"model": "toy-lfm2", "results": [found | {"ambiguous": {"day": "It may be March or April."}}]}
    visitor.page.route("**/api/extract", lambda route: route.fulfill(json=reply))
    visitor.submit("Extract", Text=text, Fields="name")
    assert text in shown(visitor)

    marks = visitor.turn.locator("mark")
    assert marks.evaluate_all(MARKS) == [
        *(["Ada ", "name"], ["King", "name, surname"], [MARKUP, MARKUP]),
        *(["03/04/2024", "day"], ["tea", "food"], ["🍰", "food"]),
    ]
    rows = ["Ada King", "King", MARKUP, "03/04/2024", "tea · 🍰", "no", "0", "not found"]
    expect(visitor.turn.locator("dd span")).to_have_text(rows)
    expect(visitor.turn.locator("dd").nth(3)).to_contain_text("It may be March or April.")
    visitor.turn.locator("dd button").first.hover()
    expect(visitor.turn.locator("mark.lit")).to_have_text(["Ada", "King"])
    expect(visitor.page.locator("main img")).to_have_count(0)


def test_each_label_gets_a_bar_of_its_score(visitor):
    labels = ["over $1,000", "red", MARKUP]
    boxes = {"Labels": ", ".join([*labels, "red"]), "Question": "Which?", "Examples": "a car -> over $1,000"}
    visitor.submit("Classify", Text="grass", **boxes)
    shown(visitor)
    asked = visitor.request()
    assert asked.pop("cache_salt")
    assert asked == {"texts": ["grass"]} | {name.lower(): typed for name, typed in boxes.items()}
    expect(visitor.turn.locator(".prompt")).to_have_text("Which? (1 example)")
    [found] = visitor.reply()[0]["results"]
    ranked, rows = sorted(labels, key=found["scores"].get, reverse=True), visitor.turn.locator(".meter")
    expect(rows.locator("span")).to_have_text(ranked)
    assert rows.evaluate_all(SHARES) == approx([found["scores"][label] for label in ranked])
    assert visitor.copied("Copy answer") == found["label"]


def test_of_256_labels_all_but_the_best_are_folded_away(visitor):
    visitor.submit("Classify", Text="grass", Labels="\n".join(map(str, range(256))))
    expect(visitor.turn.locator(".meter:visible")).to_have_count(8)
    visitor.turn.get_by_text("248 more labels").click()
    expect(visitor.turn.locator(".meter:visible")).to_have_count(256)


@pytest.mark.parametrize("view", TYPED)
def test_a_result_opens_in_its_own_view_by_link_and_by_file(visit, view):
    visitor = visit()
    visitor.submit(view, **TYPED[view])
    result = shown(visitor)
    by_link, by_file = visit(visitor.copied("Copy link")), visit()
    by_file.open_run(b"\xef\xbb\xbf" + visitor.downloaded("Download result").read_bytes().replace(b"\n", b"\r\n"))
    for guest in (by_link, by_file):
        assert shown(guest) == result
        expect(guest.page.get_by_role("radio", name=view)).to_be_checked()
        assert {name: guest.field(name).input_value() for name in TYPED[view]} == TYPED[view]
    assert by_file.page.evaluate("exchanges.length") == 0


def test_the_samples_of_a_result_open(visit, toy_server):
    visitor = visit(f"{toy_server.url}/{(DATA / 'link-v2-classify.txt').read_text().strip()}")
    assert shown(visitor)[:2] == ["What colour? (1 example)", "grass"]
    visitor.open_run((DATA / "result-v1-classify.json").read_bytes())
    expect(visitor.turn.locator(".meter span").first).to_have_text("billing")
    visitor.open_run((DATA / "result-v1-extract.json").read_bytes())
    expect(visitor.turn.locator("mark").first).to_have_text("Maria Gomez")
    expect(visitor.turn.locator("dd").last).to_contain_text("not found")


def test_a_damaged_result_gets_its_cause(visitor):
    whole = (DATA / "result-v1-extract.json").read_text(encoding="utf-8")
    saved = json.loads(whole)
    for number, (content, cause) in enumerate(
        [
            (whole[:-20], "it is damaged or cut short"),
            (json.dumps(saved | {"version": 2}), "it has version 2, and this page reads version 1"),
            (json.dumps(saved | {"view": "classify"}), 'it has no valid "request"'),
            (json.dumps(saved | {"reply": {"model": "", "results": [{}]}}), 'it has no valid "reply"'),
            ('{"version": "1.0", "name": "package"}', "it is no saved run or result"),
        ]
    ):
        visitor.open_run(content, name=f"{number}.json")
        expect(visitor.notices).to_contain_text(f"{number}.json cannot be opened: {cause}.")
    expect(visitor.page.locator(".turn")).to_have_count(0)


@pytest.mark.parametrize("view", BOXES)
def test_on_a_phone_the_main_box_comes_first_takes_lines_and_keeps_its_text(visit, view):
    visitor = visit(has_touch=True, is_mobile=True, viewport={"width": 360, "height": 720})
    (main, text), *others = BOXES[view].items()
    visitor.submit(view, **dict(others))
    expect(visitor.page.locator("#hint")).to_contain_text("text")
    box = visitor.field(main)
    expect(box).to_be_focused()
    assert all(box.bounding_box()["y"] < visitor.field(name).bounding_box()["y"] for name, _ in others)

    visitor.page.keyboard.type(f"{text}\nMore")
    expect(visitor.page.locator(".turn")).to_have_count(0)
    visitor.button("Send").tap()
    expect(visitor.turn.get_by_role("button", name="Copy link")).to_be_visible()
    expect(box).to_have_value(f"{text}\nMore")
    visitor.pick("Chat")
    expect(visitor.prompt).to_be_empty()


def test_errors_are_in_the_pages_words(visit):
    visitor, long = visit(refused=[400]), "x " * 5000
    nested = json.dumps({"properties": {"home": {"type": "object"}}})
    for view, boxes, error in [
        ("Fill", {"Text with gaps": "a ___ " * 33}, "The text has 33 gaps; the limit is 32."),
        ("Fill", {"Text with gaps": f"{long} ___"}, "The text has "),
        ("Extract", {"Text": long}, "The text has "),
        ("Extract", {"Fields": "n" * 200}, "Field 1 should have at most 128 characters."),
        ("Extract", {"Fields": ", ".join(map(str, range(33)))}, "The list of fields should have at most 32 items"),
        ("Extract", {"Fields": nested}, "The list of fields: home needs one of the types"),
        ("Extract", {"Fields": "total: numbr"}, "The list of fields: “numbr” is no type."),
        ("Classify", {"Labels": "red"}, "The list of labels: give two labels or more"),
        ("Classify", {"Text": long}, "The text has "),
        ("Classify", {"Labels": "red, " + "n" * 300}, "Label 2 should have at most 256 characters."),
        ("Classify", {"Question": long}, "The question has "),
        ("Classify", {"Examples": f"{long} -> red"}, "The list of examples has "),
    ]:
        visitor.submit(view, **BOXES[view] | boxes)
        note = visitor.turn.locator(".failure p")
        expect(note).to_contain_text(error)
        assert note.text_content().startswith(error)
        assert not any(word in note.text_content() for word in ("texts", "template", "prompt", "slots", "validation"))


@pytest.mark.parametrize(("view", "box"), [("Extract", "Fields"), ("Classify", "Labels"), ("Fill", "Text with gaps")])
def test_an_example_runs_on_one_click_and_leaves_its_boxes_to_vary(visitor, view, box):
    visitor.pick(view)
    offered = set()
    for index in (0, 1):
        visitor.page.locator(".example:visible").nth(-index).click()
        reply = visitor.reply(index)[-1]
        assert "done" in reply or "results" in reply
        offered.add(visitor.field(box).input_value())
        visitor.button("Start over").click()
    assert all(offered) and len(offered) == 2
