"""Chat on the living canvas."""

import pytest
import requests
from playwright.sync_api import expect
from pytest import approx

from tests.page.visitor import BLUE, DATA, FRANCE, MARKUP, PARIS, SKY, dump, parse


def test_a_chat_carries_its_turns_until_a_new_one_starts(visitor):
    assert visitor.ask("My name is Ada.") == "Hello, Ada!"
    assert visitor.ask("What is my name?") == "Your name is Ada."
    assert [message["role"] for message in visitor.request()["messages"]] == ["user", "assistant", "user"]
    assert visitor.copied("Copy answer") == "Your name is Ada."

    visitor.button("New chat").click()
    expect(visitor.page.locator(".turn")).to_have_count(0)
    assert visitor.ask("Show a fox and a kanji.") == "🦊 語"
    assert len(visitor.request()["messages"]) == 1


def test_examples_are_the_servers_and_shift_enter_does_not_send(visitor, toy_server):
    examples = requests.get(f"{toy_server.url}/api/ready").json()["examples"]
    expect(visitor.page.locator(".example:visible")).to_have_text(examples[:4])
    visitor.prompt.press("Enter")
    visitor.prompt.fill("Hi")
    visitor.prompt.press("Shift+Enter")
    expect(visitor.prompt).to_have_value("Hi\n")
    expect(visitor.page.locator(".turn")).to_have_count(0)

    visitor.page.locator(".example").first.click()
    assert visitor.answer() == visitor.reply()[-1]["text"]
    assert visitor.request()["messages"] == [{"role": "user", "content": examples[0]}]


def test_frames_show_as_they_arrive_even_split_across_reads(visit, relay):
    relay.stall_at = 3
    visitor = visit(relay.url)
    visitor.set("Careful")
    visitor.send(SKY)
    expect(visitor.turn.locator(".position")).to_have_text("step 2 of 2")
    shown = visitor.canvas.evaluate("""canvas => [...canvas.children].map(slot => ({
        masked: slot.matches(".mask"), active: slot.matches(".active"),
        guess: getComputedStyle(slot, "::after").content,
    }))""")
    relay.resume.set()
    assert visitor.answer() == BLUE

    frame = visitor.reply()[2]
    assert [slot["masked"] for slot in shown] == [token is None for token in frame["tokens"][: frame["block"][1] + 16]]
    assert [index for index, slot in enumerate(shown) if slot["active"]] == list(range(*frame["block"]))
    guesses = {index: guess.strip() for index, guess in enumerate(frame["guesses"]) if guess}
    assert guesses
    assert all(shown[index]["guess"].startswith(f'"{guess}"') for index, guess in guesses.items())


def test_stop_hangs_up_and_keeps_what_was_written(visit, relay):
    relay.stall_at = 3
    visitor = visit(relay.url)
    visitor.set("Careful")
    visitor.send(SKY)
    expect(visitor.canvas.locator(".token")).to_have_count(2)
    with visitor.page.expect_event("requestfailed"):
        visitor.button("Stop").click()
    expect(visitor.turn).to_contain_text("Stopped.")
    expect(visitor.canvas.locator(".token")).to_have_count(2)
    expect(visitor.button("Send")).to_be_visible()


def test_paced_playback_shows_the_true_figures_and_real_time_catches_up(visit):
    visitor = visit(paced=True)
    visitor.set("Careful")
    visitor.stop_clock()
    visitor.send(SKY)
    done = visitor.reply()[-1]
    tokens, passes, ms = done["usage"]["completion_tokens"], done["usage"]["passes"], done["timing"]["total_ms"]
    expect(visitor.turn.locator(".answer.ended")).to_be_visible()
    figures = [float(text) for text in visitor.turn.locator(".figures b").all_text_contents()]
    assert figures == [tokens, passes, approx(tokens / passes, abs=0.006), approx(1000 * tokens / ms, abs=0.06)]

    visitor.page.clock.run_for(500)
    expect(visitor.slider).to_have_value("3")
    visitor.page.get_by_role("switch", name="Real time").check()
    visitor.page.clock.run_for(int(ms) + 200)
    assert visitor.answer() == BLUE


def test_regenerating_samples_anew_and_keeps_the_earlier_version(visitor):
    assert visitor.ask(FRANCE) == PARIS
    visitor.button("Regenerate").click()
    expect(visitor.turn.locator(".actions")).to_have_text("2/2")
    assert visitor.request()["temperature"] > 0
    assert "seed" not in visitor.request()
    expect(visitor.turn).to_contain_text(f"with seed {visitor.reply()[0]['seed']}")

    visitor.button("Previous version").click()
    expect(visitor.turn.locator(".actions")).to_have_text("1/2")
    expect(visitor.button("Next version")).to_be_focused()
    expect(visitor.turn).not_to_contain_text("with seed")


def test_markdown_has_lists_and_code_and_markup_stays_text(visitor):
    reading = visitor.turn.locator(".reading")

    def read(prompt):
        visitor.button("New chat").click()
        answer = visitor.ask(prompt)
        visitor.pick("Markdown")
        return answer

    read("List three animals.")
    expect(reading.locator("li")).to_have_text(["cat", "dog", "cow"])
    read("Write some code.")
    expect(reading.locator("pre code")).to_have_text("print(1 + 2)")
    html = "<b>bold</b> & <img src=x onerror=alert(1)>"
    assert read("Show some HTML.") == html
    expect(reading).to_have_text(html)
    visitor.ask(MARKUP)
    expect(visitor.page.locator("main :is(img, .prompt *, .reading b, .canvas b)")).to_have_count(0)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("2*3*4 and 2 * 3 * 4, a_b_c, __init__, x[0], $a$ and $5, C:\\*, ~5, a <br> b, `open", None),
        ("|x| is *unclosed, and so is [this", None),
        ("**Bold**, *slanted*, ~~gone~~ and `a*b_c`", "Bold, slanted, gone and a*b_c"),
        ("* one\n* **two** 2*3*4", "onetwo 2*3*4"),
        ("```py\nx[0] = a*b*c\n\n**y**\n```\nz_1_2", "x[0] = a*b*c **y**z_1_2"),
        ("| a | b |\n|---|---|\n| 2*3*4 | x[0] |", "a b 2*3*4 x[0]"),
        ("**x[0] and a_b_c**", "x[0] and a_b_c"),
    ],
)
def test_markdown_drops_no_mark_that_is_text(visitor, text, shown):
    *frames, done = parse((DATA / "run-v1.ndjson").read_text(encoding="utf-8"))
    visitor.open_run(dump([*frames, done | {"text": text}]))
    visitor.answer()
    visitor.pick("Markdown")
    assert " ".join(visitor.turn.locator(".reading").text_content().split()) == (shown or text)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("def f(xs):\n    for x in xs:\n        n += x\n\n    return n", None),
        ("    # first\n\tx = 1", None),
        ("```py\nif x:\n    y\n```", "if x:\n    y"),
        ("- a\n  - b\n    more\n- c", "a\nb\nmore\nc"),
    ],
)
def test_markdown_keeps_an_indent_that_is_no_markup(visitor, text, shown):
    *frames, done = parse((DATA / "run-v1.ndjson").read_text(encoding="utf-8"))
    visitor.open_run(dump([*frames, done | {"text": text}]))
    visitor.answer()
    visitor.pick("Markdown")
    assert visitor.turn.locator(".reading").inner_text().rstrip() == (shown or text)


def test_an_example_leaves_the_draft_and_a_double_click_sends_once(visit, relay):
    visitor = visit(relay.url)
    visitor.prompt.fill(SKY)
    visitor.page.locator(".example").first.click()
    visitor.answer()
    expect(visitor.prompt).to_have_value(SKY)

    relay.stall_at = 2
    visitor.button("Send").dblclick()
    expect(visitor.turn.locator(".position")).to_have_text("step 1 of 1")
    expect(visitor.button("Stop")).to_be_visible()
    expect(visitor.page.locator(".turn")).to_have_count(2)


def test_enter_leaves_a_running_answer_and_the_draft_alone(visit, relay):
    relay.stall_at = 2
    visitor = visit(relay.url)
    visitor.prompt.fill(SKY)
    visitor.button("Send").click()
    expect(visitor.canvas.locator(".token").first).to_be_visible()
    visitor.page.keyboard.type(f"{FRANCE}\n")
    expect(visitor.page.locator("#hint")).to_contain_text("not finished yet")
    relay.resume.set()
    assert visitor.answer() == BLUE
    expect(visitor.page.locator("#hint")).to_be_empty()
    visitor.page.keyboard.press("Enter")
    assert visitor.request(1)["messages"][-1]["content"] == FRANCE


def test_a_double_click_on_continue_goes_on_once_and_selects_nothing(visitor):
    visitor.set(Length=16)
    visitor.ask(SKY)
    box, mouse = visitor.button("Continue").bounding_box(), visitor.page.mouse
    mouse.click(box["x"] + 5, box["y"] + 5)
    assert visitor.version(2) == BLUE
    # The answer has grown under the pointer.
    box = visitor.slot(3).bounding_box()
    mouse.move(box["x"] + 5, box["y"] + 5)
    mouse.down(click_count=2)
    mouse.up(click_count=2)
    assert visitor.page.evaluate("String(getSelection())") == ""
    expect(visitor.card.get_by_role("button", name="Re-mask")).to_have_count(0)

    visitor.slot(3).dblclick()
    assert visitor.page.evaluate("String(getSelection())").strip() == "blue"


def test_a_pause_after_the_end_puts_stop_out(visit):
    visitor = visit(paced=True)
    visitor.set("Careful")
    visitor.stop_clock()
    visitor.send(SKY)
    expect(visitor.turn.locator(".answer.ended")).to_be_visible()
    visitor.page.clock.run_for(200)
    visitor.button("Pause").click()
    expect(visitor.button("Send")).to_be_visible()
    expect(visitor.button("Regenerate")).to_be_visible()
    expect(visitor.slider).to_have_value("1")
