"""The model is sent what the screen shows."""

import pytest
from playwright.sync_api import expect

from tests.page.visitor import BLUE, DATA, FRANCE, PARIS, SKY, dump, parse

SAVED = (DATA / "run-v1.ndjson").read_text(encoding="utf-8")
OUTDATED = "was not written after the turns now shown"


def choose_another(visitor):
    visitor.slot(1).click()
    visitor.card.locator(".alternative:enabled").first.click()


@pytest.mark.parametrize(
    "change", [lambda turn: turn.press("Continue"), lambda turn: turn.press("Regenerate"), choose_another]
)
def test_the_next_question_follows_a_change_to_an_earlier_turn(visitor, change):
    visitor.set(Length=16)
    old = visitor.ask(SKY)
    visitor.set(Length=48)
    second = visitor.ask("Hi")
    first = visitor.earlier(0)
    change(first)
    new = first.version(2)
    assert new != old and visitor.contents() == [SKY]
    expect(visitor.turn).to_contain_text(OUTDATED)

    visitor.press("Regenerate")
    second = visitor.version(2)
    assert visitor.contents() == [SKY, new, "Hi"]
    expect(visitor.turn).not_to_contain_text(OUTDATED)

    first.press("Previous version")
    visitor.ask(FRANCE)
    assert visitor.contents() == [SKY, old, "Hi", second, FRANCE]


def test_an_opened_run_and_a_retried_turn_take_their_places(visit):
    visitor = visit(refused=[502])
    visitor.page.route("**/api/generate", lambda route: route.fulfill(status=502), times=1)
    visitor.send(SKY)
    expect(visitor.turn.locator(".failure")).to_contain_text("502")
    first, *rest = parse(SAVED)
    past = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello!"}]
    visitor.open_run(dump([first | {"messages": past + first["messages"]}, *rest]))
    expect(visitor.canvas).to_have_text(PARIS)
    visitor.earlier(0).press("Retry")
    expect(visitor.earlier(0).turn.locator(".settled .canvas")).to_have_text(BLUE)
    visitor.ask("Thanks")
    assert visitor.contents() == [SKY, BLUE, "Hi", "Hello!", FRANCE, PARIS, "Thanks"]


@pytest.mark.parametrize("change", [lambda turn: turn.press("Regenerate"), choose_another])
@pytest.mark.parametrize("frames", [0, 2])
def test_a_failed_try_leaves_the_old_answer_with_the_error_beside_it(visit, change, frames):
    visitor = visit()
    visitor.ask(FRANCE)
    visitor.press("Regenerate")
    old = visitor.version(2)
    broken = dump([*parse(SAVED)[:frames], {"error": "It broke.", "code": "internal"}])
    visitor.page.route("**/api/generate", lambda route: route.fulfill(body=broken), times=1)
    change(visitor)
    expect(visitor.turn.locator(".failure p")).to_have_text("It broke.")
    assert visitor.version(2) == old
    visitor.ask("Hi")
    assert visitor.contents() == [FRANCE, old, "Hi"]

    visitor.earlier(0).press("Retry")
    visitor.earlier(0).version(3)
    assert visitor.request().get("canvas") == visitor.request(2).get("canvas")
    expect(visitor.page.locator(".failure")).to_have_count(0)


def test_another_model_is_named_and_gets_no_ids_of_the_old(visit, relay, causal_server):
    visitor = visit(relay.url)
    visitor.ask(FRANCE)
    relay.upstream = causal_server.url
    choose_another(visitor)
    expect(visitor.turn.locator(".failure p")).to_contain_text("now runs random-nemotron")
    expect(visitor.page.locator("#model")).to_contain_text("random-nemotron")
    expect(visitor.turn).to_contain_text("Written by toy-lfm2")
    assert visitor.answer() == PARIS and visitor.page.evaluate("exchanges.length") == 1

    visitor.press("Regenerate")
    visitor.version(2)
    assert visitor.request()["block_size"] == causal_server.get("/api/ready").json()["defaults"]["block_size"]


def test_regenerate_takes_the_present_settings_and_drops_a_pick(visitor):
    visitor.ask(FRANCE)
    choose_another(visitor)
    visitor.version(2)
    visitor.set(Length=24)
    visitor.press("Regenerate")
    assert visitor.version(3) == PARIS
    assert {"max_tokens": 24, "temperature": 0}.items() <= visitor.request().items()
    assert "canvas" not in visitor.request()


def test_a_stopped_answer_keeps_the_words_after_its_masks(visitor):
    first, second, *_ = parse(SAVED)
    tokens = ["The", None, None, " France", None, " Paris", *[None] * 10]
    visitor.open_run(dump([first, second | {"tokens": tokens}, {"error": "Stopped.", "code": "stopped"}]))
    visitor.answer()
    text = "The … France … Paris"
    assert visitor.copied("Copy answer") == text
    visitor.pick("Markdown")
    expect(visitor.turn.locator(".reading")).to_have_text(text)
    visitor.ask("Hi")
    assert visitor.contents() == [FRANCE, text, "Hi"]
