"""An answer of some hundred tokens, and a chat that outgrows the model."""

import json

import pytest
from playwright.sync_api import expect

from tests.page.visitor import DATA, FRANCE, PARIS, SKY, dump, parse

WORDS, SLOTS, BLOCK = 500, 1024, 8
FIRST, *REST = parse((DATA / "run-v1.ndjson").read_text(encoding="utf-8"))
TOO_LONG = "has grown too long"


def long_run():
    """One word a step, as the server sends it with details and deltas."""
    nothing, words = [None] * SLOTS, [f" word{slot}" for slot in range(WORDS)]
    lines = [FIRST | dict.fromkeys(("tokens", "ids", "confidence", "guesses"), nothing)]
    for slot, word in enumerate(words):
        ahead = {str(at): f" guess{slot * at % 97}" for at in range(slot + 1, slot + BLOCK)}
        changed = {"tokens": {slot: word}, "ids": {slot: 300}, "guesses": {str(slot): None} | ahead}
        changed["confidence"] = {at: slot * int(at) % 997 / 1000 for at in ahead}
        others = [{"id": rank + slot, "token": words[slot - rank], "probability": 0.1234} for rank in range(5)]
        frame = {"step": slot + 1, "revealed": [slot], "block": [slot, slot + BLOCK], "ms": 10 * slot}
        lines.append(frame | {"changed": changed, "alternatives": {slot: others}})
    return dump([*lines, REST[-1] | {"text": "".join(words), "usage": {"completion_tokens": WORDS, "passes": WORDS}}])


def step_of(visitor):
    return int(visitor.slider.input_value())


@pytest.mark.parametrize("viewport", [{"width": 1280, "height": 720}, {"width": 360, "height": 640}])
def test_the_page_follows_the_writing_until_the_visitor_scrolls_away(visit, viewport):
    visitor = visit(viewport=viewport, paced=True)
    visitor.stop_clock()
    visitor.open_run(long_run())
    expect(visitor.slider).to_be_visible()
    visitor.page.clock.run_for(9000)
    assert 250 < step_of(visitor) < 400 and visitor.canvas.locator(".mask").count() <= BLOCK + 16
    newest, timeline = visitor.slot(step_of(visitor)).bounding_box(), visitor.slider.bounding_box()
    assert newest["y"] > 0 and newest["y"] + newest["height"] < timeline["y"]
    expect(visitor.slider).to_be_in_viewport(ratio=1)

    visitor.page.evaluate("scrollTo(0, 0)")
    visitor.page.clock.run_for(20_000)
    assert visitor.answer().endswith("word499") and visitor.page.evaluate("scrollY") == 0

    for step in (480, 20):
        visitor.slider.fill(str(step))
        expect(visitor.slot(step)).to_be_in_viewport()
        expect(visitor.slider).to_be_in_viewport(ratio=1)
        assert visitor.canvas.locator(".mask:visible").count() <= BLOCK + 16


def test_the_canvas_of_a_new_answer_is_a_short_tail(visit, relay):
    relay.stall_at = 1
    visitor = visit(relay.url)
    visitor.send(SKY)
    expect(visitor.canvas.locator(".mask")).to_have_count(16)


def test_long_answers_are_stored_and_saved_small_and_come_back_whole(visitor):
    run = long_run()
    visitor.page.route("**/api/generate", lambda route: route.fulfill(body=run))
    visitor.send(SKY)
    expect(visitor.turn.locator(".ended")).to_be_visible()
    [stored] = visitor.page.evaluate("Object.values(localStorage)")
    assert len(stored) < len(run) / 8
    visitor.page.reload()
    assert visitor.answer().endswith("word499")
    assert parse(visitor.downloaded("Download run").read_text(encoding="utf-8")) == parse(run)


def test_a_chat_that_outgrows_the_model_drops_its_oldest_turns_and_says_so(visit):
    visitor = visit(refused=[400])
    visitor.open_run(dump([FIRST | {"messages": [{"role": "user", "content": "x " * 5000}]}, *REST]))
    visitor.answer()
    assert visitor.ask("Hi") == "Hello!"
    expect(visitor.turn).to_contain_text("so it reads nothing above this prompt")

    visitor.page.reload()
    expect(visitor.turn).to_contain_text(TOO_LONG)
    visitor.ask(FRANCE)
    assert visitor.contents() == ["Hi", "Hello!", FRANCE] and visitor.page.evaluate("exchanges.length") == 1


def test_only_the_oldest_go_and_the_system_message_stays(visit):
    visitor = visit(refused=[400])
    texts = ["Be brief.", "x " * 5000, "Yes.", "Hi", "Hello!", "Thanks", "Welcome.", FRANCE]
    roles = ["system", *["user", "assistant"] * 4]
    visitor.open_run(
        dump([FIRST | {"messages": [{"role": a, "content": b} for a, b in zip(roles, texts, strict=False)]}, *REST])
    )
    visitor.answer()
    visitor.ask(SKY)
    assert visitor.contents() == [texts[0], *texts[3:], PARIS, SKY]
    expect(visitor.turn).to_contain_text("only the 3 turns before this one")


def test_a_chat_that_leaves_too_little_room_drops_them_too(visitor):
    visitor.ask("Hi")
    cramped = dump([FIRST | {"settings": FIRST["settings"] | {"max_tokens": 40}}])
    visitor.page.route("**/api/generate", lambda route: route.fulfill(body=cramped), times=1)
    assert visitor.ask(FRANCE) == PARIS and visitor.contents() == [FRANCE]
    expect(visitor.turn).to_contain_text(TOO_LONG)


def test_a_prompt_that_is_too_long_by_itself_costs_no_earlier_turn(visit):
    visitor = visit(refused=[400])
    visitor.ask("Hi")
    visitor.send("x " * 5000 + "?")
    expect(visitor.turn.locator(".failure")).to_contain_text("the limit is")
    expect(visitor.page.get_by_text(TOO_LONG).locator("visible=true")).to_have_count(0)
    visitor.ask(FRANCE)
    assert visitor.contents() == ["Hi", "Hello!", FRANCE]


def test_a_version_1_chat_that_started_over_still_does(visitor, toy_server):
    chat = json.loads((DATA / "chat-v1.json").read_text(encoding="utf-8"))
    chat["turns"][1]["startsOver"] = True
    visitor.page.evaluate("text => localStorage.setItem('lfm2-diffusion chat /', text)", json.dumps(chat))
    later = visitor.another_tab(toy_server.url)
    later.ask("Thanks")
    assert later.contents()[0] == "Hi"
