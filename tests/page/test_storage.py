"""The chat across a reload. data/chat-v1.json was written by version 1 and must open forever: never edit it."""

import pytest
from playwright.sync_api import expect

from tests.page.visitor import BLUE, DATA, FRANCE, SKY, Visitor

KEY = "lfm2-diffusion chat /"
STORED = f"[sessionStorage, localStorage].map(store => store.getItem('{KEY}'))"


def store(visitor, text):
    visitor.page.evaluate("([key, text]) => localStorage.setItem(key, text)", [KEY, text])
    visitor.page.reload()


def test_a_chat_comes_back_with_its_versions_until_it_is_cleared(visitor, toy_server):
    visitor.set(Length=16)
    start = visitor.ask(SKY)
    visitor.press("Continue")
    visitor.version(2)
    visitor.press("Previous version")
    second = visitor.ask("Hi")
    visitor.page.reload()
    assert visitor.earlier(0).version(1, of=2) == start
    expect(visitor.earlier(0).turn.get_by_role("button", name="Continue")).to_be_visible()
    visitor.earlier(0).press("Next version")
    visitor.ask(FRANCE)
    assert visitor.contents() == [SKY, BLUE, "Hi", second, FRANCE]

    other = Visitor(visitor.page.context.new_page())
    other.page.goto(toy_server.url)
    expect(other.page.locator(".turn")).to_have_count(3)
    other.button("New chat").click()
    assert other.page.evaluate(STORED) == [None, None]
    other.ask("Hello")
    visitor.page.reload()
    expect(visitor.page.locator(".turn")).to_have_count(3)


def test_a_question_that_a_reload_cut_short_can_be_retried(visit, relay):
    relay.stall_at = 2
    visitor = visit(relay.url)
    visitor.send(SKY)
    expect(visitor.canvas.locator(".token").first).to_be_visible()
    visitor.page.reload()
    relay.stall_at = None
    expect(visitor.turn).to_contain_text("This was not answered.")
    visitor.press("Retry")
    expect(visitor.canvas).to_have_text(BLUE)


def test_a_version_1_chat_opens(visitor):
    store(visitor, (DATA / "chat-v1.json").read_text(encoding="utf-8"))
    assert visitor.earlier(0).version(2) == BLUE
    expect(visitor.earlier(0).canvas.locator(".changed").first).to_be_visible()
    visitor.ask("Thanks")
    assert visitor.contents()[:3] == [SKY, BLUE, "Hi"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"version": 2}', "it has version 2"),
        ('{"version": 1, "tu', "it is damaged"),
        ('{"version": 1, "turns": [0]}', "it is damaged"),
    ],
)
def test_what_cannot_be_read_is_named_and_left_until_it_is_cleared(visitor, text, cause):
    store(visitor, text)
    expect(visitor.notices).to_contain_text(f"The stored chat cannot be opened: {cause}.")
    visitor.ask(FRANCE)
    assert visitor.page.evaluate(STORED) == [None, text]
    visitor.button("New chat").click()
    visitor.ask(FRANCE)
    assert all(FRANCE in stored for stored in visitor.page.evaluate(STORED))


def test_a_full_storage_is_reported(visitor):
    visitor.page.evaluate("""() => {
        for (let size = 2 ** 23; size > 8; size /= 2) try { localStorage.setItem(size, "x".repeat(size)) } catch {}
    }""")
    visitor.ask(FRANCE)
    expect(visitor.notices).to_contain_text("storage is full")
