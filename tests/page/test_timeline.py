"""Scrubbing, the colour scales and the map."""

from playwright.sync_api import expect
from pytest import approx

from tests.page.visitor import BLUE, DATA, SKY, dump, parse

MASKS = "canvas => [...canvas.children].map(slot => slot.matches('.mask'))"
LEVELS = "canvas => [...canvas.children].map(slot => +slot.style.getPropertyValue('--level'))"


def test_keys_dragging_and_play_walk_through_the_frames(visitor):
    visitor.set("Careful")
    visitor.ask(SKY)
    *frames, done = visitor.reply()
    length = done["usage"]["completion_tokens"]

    def shows(index):
        return visitor.canvas.evaluate(MASKS) == [token is None for token in frames[index]["tokens"][:length]]

    visitor.slider.press("Home")
    assert shows(0)
    visitor.slider.press("ArrowRight")
    visitor.slider.press("ArrowRight")
    assert shows(2)

    track, mouse = visitor.slider.bounding_box(), visitor.page.mouse
    mouse.move(track["x"] + 5, track["y"] + 10)
    mouse.down()
    mouse.move(track["x"] + track["width"] / 2, track["y"] + 10)
    mouse.up()
    middle = int(visitor.slider.input_value())
    assert middle == approx((len(frames) - 1) / 2, abs=0.5)
    assert shows(middle)

    visitor.page.get_by_role("switch").uncheck()
    visitor.stop_clock()
    visitor.button("Play").click()
    visitor.page.clock.run_for(200)
    visitor.button("Pause").click()
    visitor.page.clock.run_for(60_000)
    assert shows(middle + 1)
    visitor.slider.press("Space")
    visitor.page.clock.run_for(60_000)
    assert visitor.answer() == BLUE


def test_words_appear_where_their_masks_stood(visit):
    visitor = visit(viewport={"width": 360, "height": 720})
    visitor.set("Careful")
    visitor.ask(SKY)
    places = visitor.turn.evaluate("""turn => {
        const slider = turn.querySelector("[type=range]");
        return Array.from({ length: +slider.max + 1 }, (_, step) => {
            slider.value = step;
            slider.dispatchEvent(new Event("input"));
            return [...turn.querySelectorAll("[data-slot]")].flatMap(slot => [slot.offsetLeft, slot.offsetTop]);
        });
    }""")
    assert len(places) > 20
    assert all(frame == approx(places[-1], abs=1) for frame in places)


def test_colours_and_the_map_follow_the_frames(visitor):
    visitor.ask(SKY)
    *frames, done = visitor.reply()
    slots = range(done["usage"]["completion_tokens"])
    steps = {slot: frame["step"] for frame in frames for slot in frame["revealed"]}

    visitor.pick("Confidence")
    expect(visitor.turn.locator(".legend")).to_have_text("unsuresure")
    assert visitor.canvas.evaluate(LEVELS) == approx([frames[-1]["confidence"][slot] for slot in slots])
    visitor.pick("Order")
    expect(visitor.turn.locator(".legend")).to_have_text("firstlast")
    assert visitor.canvas.evaluate(LEVELS) == approx([(steps[slot] - 1) / (frames[-1]["step"] - 1) for slot in slots])

    marks = visitor.turn.locator(".map .reveal")
    assert dict(marks.evaluate_all("marks => marks.map(m => [m.y.baseVal.value, m.x.baseVal.value + 1])")) == steps
    fills = marks.evaluate_all("marks => marks.map(mark => getComputedStyle(mark).fill)")
    assert fills[0] != fills[-1]


def verified_run():
    """The fox is revealed early and stands. Its jump follows a slip, and is masked again."""
    first, *_, done = parse((DATA / "run-v1.ndjson").read_text(encoding="utf-8"))
    canvases = [
        (["The", None, " fox", None, None], [0, 2]),
        (["The", " quik", " fox", None, " jumps"], [1, 4]),
        (["The", " quick", " fox", None, " jumps"], [1]),
        (["The", " quick", " fox", None, None], []),
        (["The", " quick", " fox", " ran", "."], [3, 4]),
    ]
    frames = [
        {"step": step, "tokens": tokens, "revealed": revealed, "block": [0, 5], "guesses": [f"g{step}"] * 5}
        for step, (tokens, revealed) in enumerate(canvases, 1)
    ]
    frames[2]["corrected"] = [1]
    settings = first["settings"] | {"mode": "diffusion", "tolerance": 0.1}
    return dump([first | {"tokens": [None] * 5, "settings": settings}, *frames, done])


def test_a_token_that_is_taken_back_becomes_a_mask_in_its_own_room(visitor):
    visitor.open_run(verified_run())
    assert visitor.answer() == "The quick fox ran."

    def boxes_at(step):
        visitor.slider.fill(str(step))
        return [visitor.slot(slot).bounding_box() for slot in range(5)]

    before, after = boxes_at(3), boxes_at(4)
    assert [box["x"] for box in after] == approx([box["x"] for box in before], abs=0.1)
    assert after[4]["width"] == approx(before[4]["width"], abs=0.1)
    expect(visitor.slot(4)).to_contain_class("mask remasked")
    expect(visitor.slot(4)).to_have_attribute("data-guess", "g4")
    expect(visitor.slot(3)).not_to_contain_class("remasked")
    expect(visitor.turn.locator(".map .taken-back")).to_have_count(2)


def test_a_corrected_token_and_its_forerunner_each_have_their_own_confidence(visitor):
    first, *_, done = parse((DATA / "run-v1.ndjson").read_text(encoding="utf-8"))
    draft = {"step": 1, "tokens": ["Quik"], "revealed": [0], "confidence": [0.3]}
    corrected = {"step": 2, "tokens": ["Quick"], "revealed": [0], "corrected": [0], "confidence": [0.8]}
    visitor.open_run(dump([first | {"tokens": [None]}, draft, corrected, done]))
    visitor.answer()
    visitor.pick("Confidence")
    for step, sure in [(2, 0.8), (1, 0.3)]:
        visitor.slider.fill(str(step))
        assert visitor.canvas.evaluate(LEVELS) == [sure]
        visitor.slot(0).click()
        expect(visitor.card).to_contain_text(f"{sure:.0%} sure")
    assert visitor.turn.locator(".map").evaluate(LEVELS)[-2:] == [0.3, 0.8]


def test_the_first_run_alone_is_explained(visitor):
    visitor.open_run(verified_run())
    expect(visitor.turn.locator(".explanation")).to_contain_text("is taken back")
    visitor.answer()
    visitor.ask(SKY)
    expect(visitor.page.locator(".explanation:visible")).to_have_count(1)
    expect(visitor.turn.locator(".explanation")).to_be_hidden()


def test_the_opening_run_has_masks_between_words_within_a_second(visit):
    visitor = visit(paced=True)
    visitor.stop_clock()
    visitor.button("Play the recording again").click()
    for _ in range(20):
        visitor.page.clock.run_for(50)
        if visitor.page.locator("#recording .token ~ .mask ~ .token").count():
            return
    raise AssertionError("It played from the left.")
