"""Inspecting, choosing an alternative, re-masking and filling blanks."""

from itertools import pairwise

from playwright.sync_api import expect

from tests.page.visitor import BLUE, DATA, FRANCE, PARIS, SKY, dump, parse


def reveal_of(slot, frames):
    return next(frame for frame in frames if slot in frame["revealed"])


def test_hovering_tells_when_how_sure_and_what_else(visitor):
    visitor.ask("Pick a colour.")
    *frames, done = visitor.reply()
    slot = min(range(done["usage"]["completion_tokens"]), key=frames[-1]["confidence"].__getitem__)
    reveal = reveal_of(slot, frames)
    visitor.slot(slot).hover()
    expect(visitor.card).to_contain_text(f"{reveal['confidence'][slot]:.0%} sure")
    expect(visitor.card).to_contain_text(f"Revealed at step {reveal['step']}")
    assert {"red", "green", "blue"} == set(visitor.card.locator(".alternative span").all_text_contents()[:3])

    visitor.slider.press("Home")
    visitor.slot(slot).click()
    expect(visitor.card).to_contain_text("No guess at step 0")


def test_a_revised_token_has_the_card_of_the_step_on_show(visitor):
    first, *_, done = parse((DATA / "run-v1.ndjson").read_text(encoding="utf-8"))
    twins = [{"id": 1, "token": " Ray", "probability": 0.3}, {"id": 2, "token": "Ray", "probability": 0.2}]
    draft = {"step": 1, "tokens": [" Ray"], "revealed": [0], "confidence": [0.3], "alternatives": {0: twins}}
    revised = {"step": 2, "tokens": ["Light"], "revealed": [0], "confidence": [0.8]}
    visitor.open_run(dump([first | {"tokens": [None]}, draft, revised, done]))
    assert visitor.answer() == "Light"
    visitor.slot(0).hover()
    expect(visitor.card).to_contain_text("80% sureRevealed at step 2")
    visitor.slider.press("ArrowLeft")
    visitor.slot(0).click()
    expect(visitor.card).to_contain_text("30% sureRevealed at step 1")
    expect(visitor.card.locator(".alternative span")).to_have_text(["Ray", "…Ray"])


def test_a_tapped_alternative_goes_back_to_its_step_and_rewrites_the_rest(visit):
    visitor = visit(has_touch=True, is_mobile=True, viewport={"width": 360, "height": 720})
    visitor.set("Careful")
    visitor.ask(SKY)
    *frames, done = visitor.reply()
    length = done["usage"]["completion_tokens"]
    # A slot that was revealed while one to its right stood already.
    before, reveal = next(
        (before, frame)
        for before, frame in pairwise(frames)
        if frame["revealed"] and any(before["tokens"][frame["revealed"][0] + 1 : length])
    )
    [slot] = reveal["revealed"]
    rank, other = next((rank, a) for rank, a in enumerate(reveal["alternatives"][str(slot)]) if rank and a["token"])
    visitor.slot(slot).tap()
    visitor.card.locator(".alternative").nth(rank).tap()
    expect(visitor.turn.locator(".actions")).to_have_text("2/2")

    known = {index: id for index, id in enumerate(before["ids"][:length]) if id is not None}
    sent = {index: id for index, id in enumerate(visitor.request()["canvas"]) if id is not None}
    assert sent == known | {slot: other["id"]}
    expect(visitor.slot(slot)).to_have_text(other["token"].strip())


def test_only_the_selected_words_are_written_anew(visitor):
    visitor.ask(SKY)
    *frames, done = visitor.reply()
    ids = frames[-1]["ids"][: done["usage"]["completion_tokens"]]
    visitor.select(2, 4)
    visitor.button("Re-mask 3 tokens").click()
    expect(visitor.turn.locator(".actions")).to_have_text("2/2")
    assert visitor.request()["canvas"] == [*ids[:2], None, None, None, *ids[5:]]
    expect(visitor.canvas.locator(".token")).to_have_count(3)
    assert visitor.answer().endswith("".join(frames[-1]["tokens"][5:]))
    expect(visitor.turn.locator(".figures")).to_contain_text("3 tokens")
    expect(visitor.turn).not_to_contain_text("Cut off")


def test_a_character_split_over_slots_is_masked_whole(visitor):
    visitor.ask("Show a fox and a kanji.")
    tokens = visitor.reply()[-2]["tokens"]
    fox = next(slot for slot, token in enumerate(tokens) if "🦊" in token)
    visitor.slot(fox).click()
    visitor.card.get_by_role("button", name="Re-mask").click()
    expect(visitor.turn.locator(".actions")).to_have_text("2/2")
    assert visitor.request()["canvas"][:5] == [None] * 4 + visitor.reply(0)[-2]["ids"][4:5]


def test_the_keyboard_alone_asks_inspects_selects_and_remasks(visitor):
    keyboard = visitor.page.keyboard
    assert visitor.ask(SKY) == BLUE
    for _ in range(12):
        if visitor.canvas.evaluate("canvas => canvas === document.activeElement"):
            break
        keyboard.press("Shift+Tab")
    keyboard.press("ArrowRight")
    expect(visitor.card.locator("strong")).to_have_text(visitor.slot(1).text_content())
    expect(visitor.page.locator("#announcer")).to_contain_text("Revealed at step")
    keyboard.press("Escape")
    expect(visitor.card).to_be_hidden()

    keyboard.press("Shift+ArrowRight")
    expect(visitor.button("Re-mask 2 tokens")).to_be_visible()
    keyboard.press("Tab")
    keyboard.press("Enter")
    expect(visitor.turn.locator(".actions")).to_have_text("2/2")
    assert [slot for slot, id in enumerate(visitor.request()["canvas"]) if id is None] == [1, 2]
    expect(visitor.canvas).to_be_focused()


def test_gaps_are_filled_between_fixed_words(visitor):
    assert visitor.fill(FRANCE, "The ___ of France is ___.") == PARIS
    assert visitor.request()["canvas"] == ["The", None, " of France is", None, "."]
    expect(visitor.canvas.locator(".token")).to_have_text(["capital", "Paris"])
    expect(visitor.turn).not_to_contain_text("sees only")

    visitor.button("Start over").click()
    assert visitor.fill(FRANCE, "  The capital\u00a0____\n") == PARIS
    assert visitor.request()["canvas"] == ["The capital", None, None]

    visitor.page.get_by_role("textbox", name="Text with gaps").fill("No gap __ here")
    visitor.button("Send").click()
    expect(visitor.page.locator("#hint")).to_contain_text("three underscores")
    expect(visitor.prompt).to_have_value(FRANCE)


def test_a_model_that_sees_only_its_block_says_so(visit, causal_server):
    visitor = visit(causal_server.url)
    visitor.pick("Fill the blanks")
    expect(visitor.page.get_by_text("only as far as the end of its block")).to_be_visible()
    visitor.fill("Hi", "one ___ three")
    expect(visitor.turn).to_contain_text("sees only the rest of its block")
