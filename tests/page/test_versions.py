"""What an edit keeps, and which attempts become versions."""

import random
import re

import pytest
from playwright.sync_api import expect

from tests.page.visitor import BLUE, DATA, FRANCE, PARIS, SKY, dump, parse, units

CODE = "def add(numbers):\n    total = 0\n\tif x:\n        return total"
TEXTS = [CODE, "One,  two:\n\n- three (four)\n  - five. Six", "Un café 🦊 語語, שלום!"]
CHANGED = "nodes => nodes.map(node => node.textContent)"


@pytest.fixture
def author(visit, causal_server):
    """Before a model of random weights, which never writes the same words twice."""
    return visit(causal_server.url)


def given(visitor, server, text, **fields):
    """Opens a run whose answer is `text`."""
    visitor.page.evaluate("document.getElementById('new').click()")
    ids = server.post("/tokenize", {"prompt": text, "add_special_tokens": False}).json()["tokens"]
    visitor.open_run(dump(server.generate(prompt=FRANCE, canvas=ids, details=True, **fields)))
    assert visitor.answer() == text


def answer_with(visitor, server, words, tries=1):
    """The gap of a re-mask gets these words, at that try. Until then, the old ones come back."""
    seen = []

    def reply(route):
        body = route.request.post_data_json
        seen.append(body)
        if len(seen) == tries:
            body["canvas"] = [
                {"choice": [words], "max_tokens": 16} if isinstance(item, dict) else item for item in body["canvas"]
            ]
        route.fulfill(body=dump(server.generate(**body)))

    visitor.page.route("**/api/generate", reply, times=tries)


def cut_off_and_edited(visitor, server):
    visitor.set(Length=16)
    visitor.ask(SKY)
    answer_with(visitor, server, "sea", tries=3)
    visitor.remask("sky")
    return visitor.version(2)


@pytest.mark.parametrize("text", TEXTS)
def test_a_remask_keeps_every_character_outside_any_selection(author, causal_server, text):
    draw = random.Random(text)
    words = [match.span() for match in re.finditer(r"\S+", text)]
    whole = [(one[0], other[1]) for one, other in (sorted(draw.choices(words, k=2)) for _ in range(4))]
    anywhere = [sorted(draw.sample(range(len(text) + 1), 2)) for _ in range(5)]
    given(author, causal_server, text)
    versions = 1
    for start, stop in [(words[-2][0], len(text)), *whole, *anywhere]:
        if not (selected := text[start:stop].strip()):
            continue
        before, _, after = text[start:].partition(selected)
        before = text[:start] + before
        author.select_text(units(text[:start]), units(text[:stop]))
        author.card.get_by_role("button", name="Re-mask").click()
        author.version(versions := versions + 1)
        edited = author.canvas.text_content()
        assert edited.startswith(before) and edited.endswith(after) and len(edited) > len(before + after), selected
        for _ in range(versions - 1):
            author.press("Previous version")


def test_a_remask_at_the_start_of_a_line_keeps_its_indent(author, causal_server):
    given(author, causal_server, CODE)
    author.remask("return total")
    assert re.fullmatch(re.escape(CODE.removesuffix("return total")) + r"\S.*", author.version(2))


def test_continue_after_a_bold_remask_takes_the_visitors_settings(visitor, toy_server):
    start = cut_off_and_edited(visitor, toy_server)
    assert visitor.request()["temperature"] == 1.5
    visitor.press("Continue")
    assert visitor.version(3).startswith(start)
    assert visitor.request()["temperature"] == 0
    # The slots that the gap did not use are no part of the next edit.
    assert len(visitor.request()["canvas"]) == visitor.reply(-2)[-1]["usage"]["completion_tokens"]


def test_continue_after_a_remask_that_changed_nothing_goes_on_from_the_first_answer(visitor):
    visitor.set(Length=16)
    visitor.ask(SKY)
    visitor.remask("sky")
    expect(visitor.turn).to_contain_text("The model is sure of these words")
    visitor.press("Continue")
    assert visitor.version(2) == BLUE
    assert visitor.request()["temperature"] == 0


def test_an_alternative_in_a_remask_finds_its_own_length(visitor, toy_server):
    given(visitor, toy_server, "The dog France is Paris.")
    visitor.remask("dog")
    assert visitor.version(2) == PARIS
    expect(visitor.canvas.locator(".token:not(:empty)")).to_have_text(["capital", "of"])
    visitor.slot(1).click()
    expect(visitor.card).to_contain_text(re.compile(r"Revealed at step \d+, with 1 other(?!s)"))
    expect(visitor.turn.locator(".map .reveal")).to_have_count(2)

    old, (before, _, *after) = visitor.reply()[-2]["ids"][1], visitor.request()["canvas"]
    visitor.card.locator(".alternative:enabled").first.click()
    assert visitor.version(3).endswith(" France is Paris.")
    first, chosen, gap, *rest = visitor.request()["canvas"]
    assert (first, rest) == (before, after) and chosen != old
    assert gap["min_tokens"] == 0 and gap["max_tokens"] > 8 and visitor.request()["temperature"] == 0


def test_an_alternative_in_a_remask_of_the_last_words_is_written_to_its_end(author, causal_server):
    given(author, causal_server, "one two three")
    author.remask("three")
    author.version(2)
    author.canvas.locator(".token:not(:empty)").first.click()
    author.card.locator(".alternative:enabled").first.click()
    author.version(3)
    canvas = author.request()["canvas"]
    assert all(isinstance(id, int) for id in canvas) and author.request()["max_tokens"] > len(canvas) + 16
    is_cut_off = author.reply()[-1]["finish_reason"] == "length"
    expect(author.turn.get_by_role("button", name="Continue")).to_have_count(int(is_cut_off))


def test_a_remask_that_only_deletes_highlights_the_words_on_either_side(visitor, toy_server):
    given(visitor, toy_server, "The big old dog sat.")
    answer_with(visitor, toy_server, "big")
    visitor.remask("big old")
    assert visitor.version(2) == "The big dog sat."
    assert "".join(visitor.canvas.locator(".changed").evaluate_all(CHANGED)) == "bigdog"


def is_the_edit_of_a_cut_off_answer(guest):
    assert guest.answer().startswith("The sea is blue")
    assert guest.canvas.locator(".changed").evaluate_all(CHANGED) == ["sea"]
    expect(guest.turn).to_contain_text("Cut off, like the answer that it edits.")
    guest.press("Continue")
    return guest.version(2).startswith("The sea is blue") and guest.request()["temperature"] == 0


def test_an_edit_is_saved_and_shared_as_it_was_but_without_the_old_words(visit, toy_server):
    visitor = visit()
    cut_off_and_edited(visitor, toy_server)
    link, saved = visitor.copied("Copy link"), visitor.downloaded("Download run").read_text(encoding="utf-8")
    assert "The+sky" not in link and "The sky" not in saved
    assert is_the_edit_of_a_cut_off_answer(visit(link))
    guest = visit()
    guest.open_run(saved)
    guest.answer()
    guest.page.reload()
    assert is_the_edit_of_a_cut_off_answer(guest)


def test_the_samples_of_an_edit_open(visit, toy_server):
    assert is_the_edit_of_a_cut_off_answer(visit(f"{toy_server.url}/{(DATA / 'link-v2-edit.txt').read_text().strip()}"))
    guest = visit()
    guest.open_run((DATA / "run-v1-edit.ndjson").read_bytes())
    assert is_the_edit_of_a_cut_off_answer(guest)


def test_failures_add_no_version_and_retry_repeats_the_action(visitor, toy_server):
    def break_off(route):
        frames = toy_server.generate(**route.request.post_data_json)[:2]
        route.fulfill(body=dump([*frames, {"error": "It broke.", "code": "internal"}]))

    visitor.set(Length=16)
    start = visitor.ask(SKY)
    visitor.page.route("**/api/generate", break_off, times=2)
    for attempt, button in enumerate(("Continue", "Retry"), 1):
        visitor.press(button)
        visitor.reply(attempt)
        expect(visitor.turn.locator(".failure p")).to_have_text("It broke.")
        assert visitor.answer() == start
        expect(visitor.turn.locator(".actions")).to_have_text("")
    visitor.press("Retry")
    assert visitor.version(2) == BLUE
    assert visitor.request()["canvas"] == visitor.request(1)["canvas"]


def test_a_retry_takes_the_place_of_a_first_answer_that_broke_off(visitor):
    broken = [*parse((DATA / "run-v1.ndjson").read_text(encoding="utf-8"))[:2], {"error": "It broke."}]
    visitor.page.route("**/api/generate", lambda route: route.fulfill(body=dump(broken)), times=1)
    assert visitor.ask(FRANCE)
    visitor.press("Retry")
    expect(visitor.turn.locator(".settled .canvas")).to_have_text(PARIS)
    expect(visitor.turn.locator(".actions")).to_have_text("")


def test_a_stopped_edit_is_retried_as_that_edit_after_a_reload(visit, relay):
    visitor = visit(relay.url)
    visitor.set("Careful", Length=16)
    visitor.ask(SKY)
    relay.stall_at = 3
    visitor.press("Continue")
    expect(visitor.canvas.locator(".token:not(:empty)").first).to_be_visible()
    visitor.button("Stop").click()
    visitor.version(2)
    canvas, relay.stall_at = visitor.request()["canvas"], None
    visitor.page.reload()
    visitor.press("Retry")
    assert visitor.version(3) == BLUE and visitor.request()["canvas"] == canvas
