"""What outlasts a reload. data/chat-v1.json and data/tab-v1.json must open forever: never edit them."""

import json

import pytest
from playwright.sync_api import expect

from tests.page.visitor import BLUE, DATA, FRANCE, PARIS, SKY

KEY = "lfm2-diffusion chat /"
SHARED = "Object.values(localStorage)"


def with_stored(visitor, url, text):
    visitor.page.evaluate("([key, text]) => localStorage.setItem(key, text)", [KEY, text])
    return visitor.another_tab(url)


def shows(visitor, *prompts):
    expect(visitor.page.locator("#model")).not_to_be_empty()
    expect(visitor.page.locator("#chat .prompt")).to_have_text(list(prompts))


def test_a_chat_comes_back_with_its_versions_until_it_is_cleared(visitor):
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
    assert len(visitor.page.evaluate(SHARED)) == 1

    visitor.button("New chat").click()
    visitor.page.reload()
    shows(visitor)
    assert "sky" not in visitor.page.evaluate("JSON.stringify([localStorage, sessionStorage])")


def test_a_reload_during_playback_keeps_the_finished_answer_and_the_draft(visit):
    visitor = visit(paced=True)
    visitor.stop_clock()
    visitor.send(SKY)
    expect(visitor.turn.locator(".answer.ended:not(.settled)")).to_be_visible()
    visitor.prompt.fill("And at\nnight?")
    visitor.page.reload()
    assert visitor.answer() == BLUE
    expect(visitor.prompt).to_have_value("And at\nnight?")


def test_two_tabs_never_swap_their_chats(visitor, toy_server):
    visitor.ask(SKY)
    other = visitor.another_tab(toy_server.url)
    shows(other, SKY)
    visitor.button("New chat").click()
    visitor.ask("Hi")
    other.page.reload()
    shows(other, SKY)

    visitor.button("New chat").click()
    other.ask(FRANCE)
    visitor.page.reload()
    shows(visitor)


def test_the_chats_of_two_closed_tabs_both_come_back(visitor, toy_server):
    visitor.ask(SKY)
    other = visitor.another_tab(toy_server.url)
    other.button("New chat").click()
    other.ask("Hi")
    other.page.wait_for_function(f"() => {SHARED}.length === 2")
    visitor.page.close()
    other.page.close()

    later = visitor.another_tab(toy_server.url)
    shows(later, "Hi")
    later.button("New chat").click()
    later.page.get_by_text("1 chat from other tabs").click()
    later.page.locator("#other-chats").get_by_text(SKY).click()
    assert later.answer() == BLUE
    later.ask(FRANCE)
    assert later.contents() == [SKY, BLUE, FRANCE] and len(later.page.evaluate(SHARED)) == 1


@pytest.mark.parametrize(("line", "begun", "note"), [(1, ".mask", "This was not answered."), (2, ".token", "Stopped.")])
def test_a_question_that_a_reload_cut_short_keeps_its_words_and_can_be_retried(visit, relay, line, begun, note):
    relay.stall_at = line
    visitor = visit(relay.url)
    visitor.send(SKY)
    expect(visitor.canvas.locator(begun).first).to_be_visible()
    words = visitor.canvas.locator(".token").all_text_contents()
    visitor.page.reload()
    relay.stall_at = None
    expect(visitor.turn).to_contain_text(note)
    assert visitor.canvas.locator(".token").all_text_contents() == words
    visitor.press("Retry")
    expect(visitor.canvas).to_have_text(BLUE)


def test_a_version_1_chat_opens(visitor, toy_server):
    visitor = with_stored(visitor, toy_server.url, (DATA / "chat-v1.json").read_text(encoding="utf-8"))
    assert visitor.earlier(0).version(2) == BLUE
    expect(visitor.earlier(0).canvas.locator(".changed").first).to_be_visible()
    visitor.ask("Thanks")
    assert visitor.contents()[:3] == [SKY, BLUE, "Hi"]
    [stored] = visitor.page.evaluate(SHARED)
    assert "Thanks" in stored


def test_the_other_views_outlast_a_reload_but_not_the_tab(visitor):
    visitor.fill(FRANCE, "The ___ of France is ___.")
    visitor.submit("Classify", Text="a secret", Labels="green, red")
    expect(visitor.turn.locator(".meter")).to_have_count(2)
    visitor.page.reload()
    expect(visitor.turn.locator(".meter")).to_have_count(2)
    expect(visitor.field("Text")).to_have_value("a secret")
    visitor.pick("Fill")
    assert visitor.answer() == PARIS
    assert visitor.page.evaluate(SHARED) == [] and visitor.page.evaluate("exchanges.length") == 0


def test_a_version_1_tab_opens(visitor):
    tab = json.dumps((DATA / "tab-v1.json").read_text(encoding="utf-8"))
    visitor.page.add_init_script(f"sessionStorage.setItem('lfm2-diffusion tab /', {tab})")
    visitor.page.reload()
    expect(visitor.turn.locator(".meter span")).to_have_text(["red", "green"])
    expect(visitor.field("Labels")).to_have_value("green, red")
    visitor.pick("Fill")
    assert visitor.answer() == PARIS
    visitor.pick("Chat")
    visitor.button("Send").click()
    assert visitor.contents() == [SKY] and visitor.request()["max_tokens"] == 24


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"version": 3}', "it has version 3"),
        ('{"version": 1, "tu', "it is damaged"),
        ('{"version": 1, "turns": [0]}', "it is damaged"),
    ],
)
def test_what_cannot_be_read_is_named_and_left_until_it_is_deleted(visitor, toy_server, text, cause):
    visitor = with_stored(visitor, toy_server.url, text)
    expect(visitor.notices).to_contain_text(f"A stored chat cannot be opened: {cause}.")
    visitor.ask(FRANCE)
    visitor.page.reload()
    assert visitor.answer() == PARIS
    visitor.button("New chat").click()
    assert visitor.page.evaluate(SHARED) == [text]
    visitor.page.get_by_text("1 chat from other tabs").click()
    visitor.button("Delete chat").click()
    assert visitor.page.evaluate(SHARED) == []


def test_a_full_storage_is_reported_and_keeps_what_it_had(visitor):
    visitor.ask("Hi")
    visitor.page.evaluate("""() => {
        for (let size = 2 ** 23; size > 8; size /= 2) try { localStorage.setItem(size, "x".repeat(size)) } catch {}
    }""")
    visitor.ask(FRANCE)
    expect(visitor.notices).to_contain_text("storage is full")
    assert visitor.page.evaluate(f"{SHARED}.filter(text => text.includes('Hello!')).length") == 1
