"""Inspecting, choosing an alternative, re-masking and filling blanks."""

from itertools import pairwise

from playwright.sync_api import expect

from tests.page.visitor import BLUE, DATA, FRANCE, PARIS, SKY, dump, parse
from tests.serving import eventually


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


def test_a_selection_becomes_a_gap_and_words_that_come_back_are_called_sure(visitor):
    visitor.ask(FRANCE)
    *frames, done = visitor.reply()
    ids = frames[-1]["ids"][: done["usage"]["completion_tokens"]]
    visitor.select(2, 3)
    visitor.button("Re-mask 2 tokens").click()
    expect(visitor.turn).to_contain_text("The model is sure of these words")
    assert visitor.answer() == PARIS
    expect(visitor.turn.locator(".actions")).to_have_text("")
    tries = [visitor.request(index) for index in (1, 2, 3)]
    gap = {"replaces": ids[2:4], "min_tokens": 1, "max_tokens": 8}
    assert [one["canvas"] for one in tries] == [[*ids[:2], gap, *ids[4:]]] * 3
    assert [one["temperature"] for one in tries] == [0.7, 1.1, 1.5]


def test_other_words_stand_out_and_are_brought_into_sight(visit, causal_server):
    visitor = visit(causal_server.url, viewport={"width": 320, "height": 480}, reduced_motion="reduce")
    visitor.set(Length=150)
    old = visitor.ask("Hi")
    visitor.ask(SKY)
    visitor.ask(FRANCE)
    page, edited = visitor.page, visitor.earlier(0)
    token = edited.canvas.locator(".token:not(:empty)").nth(2)
    slot = int(token.get_attribute("data-slot"))
    token.click()
    held = []
    page.route("**/api/generate", lambda route: held.append(route), times=1)
    edited.card.get_by_role("button", name="Re-mask").click()
    eventually(lambda: page.evaluate("exchanges.length") == 4 and held)
    visitor.canvas.scroll_into_view_if_needed()
    expect(edited.turn).not_to_be_in_viewport()

    held[0].continue_()
    assert edited.version(2) != old
    changed = edited.canvas.locator(".changed")
    expect(changed.first).to_be_in_viewport()
    slots = changed.evaluate_all("nodes => nodes.map(node => +node.dataset.slot)")
    assert slots and slot - 4 <= min(slots) <= max(slots) < slot + 12
    expect(edited.turn).not_to_contain_text("is sure of")


def test_a_drawn_token_is_among_its_alternatives_and_raw_ones_are_named(visitor):
    first, *_, done = parse((DATA / "run-v1.ndjson").read_text(encoding="utf-8"))
    listed = [
        {"id": id, "token": token, "probability": 0.3} for id, token in enumerate(["<|im_end|>", " \\x8a", "<b>"])
    ]
    frame = {"step": 1, "tokens": ["Rare"], "ids": [9], "revealed": [0], "confidence": [0.02]}
    visitor.open_run(dump([first | {"tokens": [None]}, frame | {"alternatives": {0: listed}}, done]))
    visitor.answer()
    visitor.slot(0).click()
    names = ["(end of answer) 30%", "(part of a character) 30%", "<b> 30%", "Rare 2%"]
    expect(visitor.card.locator(".alternative")).to_have_text(names)


def test_the_card_of_a_split_character_names_whole_characters(visitor):
    first, *_, done = parse((DATA / "run-v1.ndjson").read_text(encoding="utf-8"))
    pieces = {"\\x80": 0.4, "\\x8a": 0.2, "\\xf0\\x9f": 0.1, "!": 0.08, "\\xe2": 0.05}
    listed = [{"id": id, "token": token, "probability": share} for id, (token, share) in enumerate(pieces.items())]
    frame = {"step": 1, "tokens": ["", "", "😀"], "ids": [7, 8, 0], "revealed": [0, 1, 2], "alternatives": {2: listed}}
    visitor.open_run(dump([first | {"tokens": [None] * 3}, frame, done | {"text": "😀"}]))
    visitor.answer()
    visitor.slot(2).click()
    names = ["😀 40%", "😊 20%", "(part of a character) 15%", "! 8%"]
    expect(visitor.card.locator(".alternative")).to_have_text(names)


def test_a_character_split_over_slots_is_masked_whole(visitor):
    visitor.ask("Show a fox and a kanji.")
    tokens, ids = (visitor.reply()[-2][name] for name in ("tokens", "ids"))
    visitor.slot(tokens.index("🦊")).click()
    visitor.card.get_by_role("button", name="Re-mask").click()
    assert visitor.request(1)["canvas"][:2] == [{"replaces": ids[:4], "min_tokens": 2, "max_tokens": 12}, ids[4]]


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
    expect(visitor.turn).to_contain_text("The model is sure of these words")
    assert [slot for slot, id in enumerate(visitor.request()["canvas"]) if isinstance(id, dict)] == [1]
    assert visitor.request()["canvas"][2] == visitor.reply(0)[-2]["ids"][3]
    expect(visitor.canvas).to_be_focused()


def test_a_model_that_sees_only_its_block_says_so(visit, causal_server):
    ready = causal_server.get("/api/ready").json() | {"shapes": False}
    visitor = visit(causal_server.url, routes={"**/api/ready": lambda route: route.fulfill(json=ready)})
    visitor.set(Length=8)
    visitor.ask("Hi")
    expect(visitor.turn).not_to_contain_text("sees only")
    visitor.fill("Count.", "one ___ three ___ five")
    expect(visitor.turn).to_contain_text("sees only the rest of its block")


def test_in_a_verified_run_an_alternative_keeps_the_text_before_it(visit, causal_server):
    visitor = visit(causal_server.url)
    visitor.set("Random", Length=16, Tolerance=0.05)
    visitor.ask("Hi")
    *frames, _ = visitor.reply()
    slot = next(
        frame["revealed"][-1] for frame in frames[1:] if None in frame["ids"][: max(frame["revealed"], default=0)]
    )
    visitor.slot(slot).click()
    visitor.card.locator(".alternative:enabled").first.click()
    visitor.version(2)
    *before, chosen = visitor.request()["canvas"]
    assert before == frames[-1]["ids"][:slot] and chosen != frames[-1]["ids"][slot]
