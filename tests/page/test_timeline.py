"""Scrubbing, the colour scales and the map."""

from playwright.sync_api import expect
from pytest import approx

from tests.page.visitor import BLUE, SKY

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
