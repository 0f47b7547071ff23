"""What a new visitor runs into."""

import json
from urllib.parse import unquote_plus

import pytest
from playwright.sync_api import expect

from tests.page.visitor import BLUE, FRANCE, PARIS, SKY, dump, parse

PHONE = {"has_touch": True, "is_mobile": True, "viewport": {"width": 360, "height": 640}}
IS_ON_TOP = """node => {
    const { left, top, right, bottom } = node.getBoundingClientRect();
    const corners = [[left + 12, top + 4], [right - 12, bottom - 4]];
    return corners.every(at => node.contains(document.elementFromPoint(...at)));
}"""


def is_readable(locator):
    """It waits until all of it is on the screen, and behind nothing."""
    return locator.page.wait_for_function(IS_ON_TOP, arg=locator.element_handle(), timeout=2000)


def run_of(text, tokens=None, **last):
    """A saved run that writes the text in one step."""
    tokens = tokens or [text]
    first = {"format": 1, "model": "other", "messages": [{"role": "user", "content": "Hi"}], "seed": 1, "step": 0}
    first |= {"settings": {"max_tokens": len(tokens)}, "tokens": [None] * len(tokens), "revealed": []}
    done = {
        "done": True,
        "text": text,
        "usage": {"completion_tokens": len(tokens), "passes": 1},
        "timing": {"total_ms": 1},
    }
    return [first, {"step": 1, "tokens": tokens, "revealed": [*range(len(tokens))]} | last, done]


def test_a_link_holds_earlier_turns_only_if_the_visitor_says_so(visitor):
    visitor.ask(FRANCE)
    visitor.ask(SKY)
    visitor.press("Copy link")
    expect(visitor.turn).to_contain_text("This link would hold 2 earlier messages.")
    assert visitor.page.evaluate("navigator.clipboard.readText()") == ""
    assert "France" not in visitor.copied("Copy link", "Copy without them")
    assert "France" in visitor.copied("Copy link", "Copy with them")


def test_neither_a_link_nor_a_file_holds_the_words_that_were_masked(visitor, toy_engine):
    visitor.fill(FRANCE, "The ___ of France is Oslo.")
    visitor.remask("Oslo")
    visitor.version(2)
    link = json.loads(unquote_plus(visitor.copied("Copy link").partition("&request=")[2]))
    for shared in (link, parse(visitor.downloaded("Download run").read_text())[0]):
        [gap] = (item for item in shared["canvas"] if isinstance(item, dict))
        assert toy_engine.detokenize(gap["replaces"]) == "x"


def test_an_opened_run_is_stored_as_compactly_as_a_live_one(visit, toy_server):
    visitor, size = visit(), "Object.values(localStorage).join().length"
    visitor.ask(SKY)
    guest = visit()
    guest.open_run(dump(visitor.reply()))
    assert guest.answer() == BLUE and guest.page.evaluate(size) < 1.05 * visitor.page.evaluate(size)
    guest.page.reload()
    assert guest.answer() == BLUE


def test_a_dismissed_notice_stays_away_and_nothing_scrolls_for_it(visit):
    def with_notice(route):
        route.fulfill(json=route.fetch().json() | {"notice": "This is another model."})

    visitor = visit(routes={"**/api/ready": with_notice})
    for prompt in (FRANCE, SKY, FRANCE):
        visitor.ask(prompt)
    visitor.page.reload()
    expect(visitor.notices).to_contain_text("This is another model.")
    expect(visitor.turn.locator(".prompt")).to_be_in_viewport()
    visitor.button("Dismiss").click()
    visitor.ask(SKY)
    expect(visitor.notices).to_be_empty()


def test_a_card_has_one_figure_for_its_token(visitor):
    listed = {"0": [{"id": 5, "token": "Saturn", "probability": 0.1}]}
    visitor.open_run(dump(run_of("Saturn", ids=[5], confidence=[0.3], alternatives=listed)))
    visitor.answer()
    visitor.slot(0).click()
    expect(visitor.card).to_contain_text("10% sure")


def test_a_link_to_a_stopped_run_stops_there_and_an_edit_of_it_says_so(visit):
    visitor = visit()
    visitor.set(Threshold=1)
    visitor.ask(SKY)
    stopped = visit()
    stopped.open_run(dump([*visitor.reply()[:13], {"code": "stopped", "error": "Stopped."}]))
    seen = stopped.answer()
    assert visit(stopped.copied("Copy link")).answer() == seen != BLUE
    stopped.set(Temperature=2)
    stopped.remask("sky")
    stopped.version(2)
    expect(stopped.turn).to_contain_text("Cut off")


def test_regenerate_leaves_a_fixed_seed(visitor):
    visitor.page.locator("#open-settings").click()
    visitor.page.get_by_role("spinbutton", name="Seed").fill("7")
    visitor.button("Done").click()
    visitor.ask(SKY)
    visitor.press("Regenerate")
    visitor.version(2)
    assert visitor.request(0)["seed"] == 7 and "seed" not in visitor.request(1)


@pytest.mark.parametrize("code", ["# Add them\nx = a + b", "Run:\n\n# install it\npip install x", "## a\n\nprint(a)"])
def test_markdown_keeps_the_comments_of_unfenced_code(visitor, code):
    for number, (text, headings) in enumerate([(code, 0), ("# Title\n\nSome text.", 1)]):
        visitor.open_run(dump(run_of(text)), name=f"{number}.ndjson")
        expect(visitor.page.locator(".settled")).to_have_count(number + 1)
        visitor.pick("Markdown")
        reading = visitor.turn.locator(".reading")
        expect(reading.locator("h1, h2")).to_have_count(headings)
        assert headings or reading.text_content().count("#") == text.count("#")
        expect(visitor.turn.get_by_text("choose Plain")).to_be_visible()


def test_new_chat_can_be_undone(visitor):
    visitor.ask(FRANCE)
    visitor.button("New chat").click()
    expect(visitor.page.locator(".turn")).to_have_count(0)
    visitor.button("Undo").click()
    expect(visitor.notices).to_be_empty()
    visitor.page.reload()
    assert visitor.answer() == PARIS


def test_start_over_empties_the_boxes_and_a_file_fills_them_alone(visitor):
    visitor.submit("Classify", Text="grass", Labels="green, red")
    saved = visitor.downloaded("Download result").read_bytes()
    visitor.button("Start over").click()
    visitor.page.locator(".example:visible").nth(2).click()
    visitor.button("Start over").click()
    for box in ("Text", "Labels", "Question", "Examples"):
        expect(visitor.field(box)).to_be_empty()
    visitor.field("Examples").fill("mine -> a")
    visitor.open_run(saved)
    expect(visitor.field("Labels")).to_have_value("green, red")
    expect(visitor.field("Examples")).to_be_empty()


def test_on_a_phone_examples_cards_and_receipts_are_readable(visit):
    visitor = visit(**PHONE)
    assert is_readable(visitor.page.locator(".example:visible").first)
    visitor.prompt.fill(SKY)
    visitor.button("Send").tap()
    visitor.answer()
    visitor.slot(18).tap()
    assert is_readable(visitor.card)
    visitor.submit("Classify", Text="grass", Labels="a, b, c, d, e, f, g, h")
    visitor.button("Copy answer").tap()
    assert is_readable(visitor.turn.locator(".receipt"))


def test_a_phone_held_sideways_shows_the_result(visit):
    visitor = visit(**PHONE | {"viewport": {"width": 640, "height": 340}})
    visitor.submit("Classify", Text="grass", Labels="green, red")
    assert is_readable(visitor.turn.locator(".meter").first)


def test_a_temperature_shows_beside_the_settings(visitor):
    for temperature, word in [(2, "high temperature"), (0.5, "custom"), (0, "balanced")]:
        visitor.set(Temperature=temperature)
        expect(visitor.page.locator("#preset")).to_have_text(word)


def test_an_edit_that_ends_the_sentence_is_not_cut_off_and_one_that_only_deletes_has_no_rate(visitor):
    first, frame, done = run_of("It is.", ["It", " is", "."])
    first |= {"tokens": frame["tokens"], "canvas": [1, 2, 3], "edit": {"cutOff": True, "kept": [3, 0]}}
    visitor.open_run(dump([first, frame | {"revealed": []}, done]))
    assert visitor.answer() == "It is."
    expect(visitor.turn).not_to_contain_text("Cut off")
    expect(visitor.turn.locator(".figures")).to_have_text("1 pass")


def test_the_key_box_goes_with_the_servers_key(visit):
    def ready(route):
        route.fulfill(json=route.fetch().json() | {"auth": bool(keys)})

    keys = ["key"]
    visitor = visit(routes={"**/api/ready": ready})
    expect(visitor.page.locator("#key")).to_contain_text("API key")
    keys.clear()
    assert visitor.ask(FRANCE) == PARIS
    expect(visitor.page.locator("#key")).to_be_empty()


def test_escape_stops_from_anywhere(visit):
    visitor = visit(routes={"**/api/generate": lambda route: None}, refused=["network"])
    visitor.send(SKY)
    visitor.request()
    visitor.page.locator("h1").click()
    visitor.page.keyboard.press("Escape")
    expect(visitor.turn).to_contain_text("Stopped.")


def test_a_struck_out_word_is_shown_once(visitor):
    first, frame, done = run_of("Right")
    visitor.open_run(dump([first, frame | {"tokens": ["Wrong"]}, frame | {"step": 2, "corrected": [0]}, done]))
    expect(visitor.canvas.locator(".corrected.seen")).to_have_count(1)
    for view in ("Markdown", "Confidence", "Plain"):
        visitor.pick(view)
    assert visitor.slot(0).evaluate("node => node.getAnimations({ subtree: true }).length") == 0


def test_a_chosen_alternative_is_highlighted(visitor):
    visitor.ask(FRANCE)
    visitor.slot(1).click()
    visitor.card.locator(".alternative:enabled").first.click()
    visitor.version(2)
    expect(visitor.slot(1)).to_contain_class("changed")


def test_a_race_survives_a_reload(visitor):
    visitor.pick("Race")
    visitor.send(FRANCE)
    expect(visitor.button("Replay")).to_be_visible()
    shown = visitor.turn.text_content()
    visitor.page.reload()
    expect(visitor.turn).to_have_text(shown)


def test_a_thought_is_folded_and_is_no_part_of_the_answer(visitor):
    visitor.open_run(dump(run_of("Yes.", ["<think>", "Hmm", "</think>", "Yes", "."], reasoning_tokens=3)))
    assert visitor.answer() == visitor.copied("Copy answer") == "Yes."
    visitor.turn.get_by_text("The model's thought").click()
    expect(visitor.canvas).to_have_text("<think>Hmm</think>Yes.")


def test_a_gif_follows_its_prompts_direction_and_marks_what_it_leaves_out(visitor):
    first, frame, done = run_of("word\n" * 20, ["word\n"] * 20)
    first["messages"] = [{"role": "user", "content": "שלום"}]
    visitor.open_run(dump([first, frame, done | {"finish_reason": "length"}]))
    visitor.answer()
    visitor.page.evaluate("""() => {
        const pen = CanvasRenderingContext2D.prototype, { fillText } = pen;
        window.written = {};
        pen.fillText = function (text, ...at) { written[text] = this.direction; fillText.call(this, text, ...at) };
    }""")
    visitor.downloaded("Export GIF")
    written = visitor.page.evaluate("written")
    assert written["שלום"] == "rtl" and "… 6 lines above" in written and any("cut off" in text for text in written)
