"""The same prompt, side by side."""

from playwright.sync_api import expect
from pytest import approx

from tests.page.visitor import BLUE, SKY


def test_each_lane_replays_at_its_measured_speed(visitor):
    visitor.pick("Race")
    visitor.send(SKY)
    expect(visitor.button("Replay")).to_be_visible()
    expect(visitor.canvas).to_have_text([BLUE, BLUE])
    replies = [visitor.reply(lane) for lane in range(2)]
    assert [frame["revealed"] for frame in replies[1][1:6]] == [[0], [1], [2], [3], [4]]
    clocks = [float(text.split()[0]) for text in visitor.turn.locator(".clock").all_text_contents()]
    assert clocks == approx([reply[-1]["timing"]["total_ms"] / 1000 for reply in replies], abs=0.006)

    visitor.stop_clock()
    visitor.pick("¼ speed")
    visitor.button("Replay").click()
    waited = int(4 * replies[1][10]["ms"]) + 2
    visitor.page.clock.run_for(waited)
    for lane, (*frames, done) in enumerate(replies):
        length = done["usage"]["completion_tokens"]
        # Timers fire on whole milliseconds.
        due = [[frame for frame in frames if 4 * frame.get("ms", 0) <= time][-1] for time in (waited - 2, waited)]
        most, least = (frame["tokens"][:length].count(None) for frame in due)
        assert least <= visitor.canvas.nth(lane).locator(".mask").count() <= most

    visitor.button("Replay").click()
    assert visitor.canvas.locator(".token").count() == 0


def test_a_model_that_can_speculate_gets_a_third_lane(visit, causal_server):
    visitor = visit(causal_server.url)
    visitor.set(Length=12)
    visitor.pick("Race")
    visitor.send("Hi")
    expect(visitor.button("Replay")).to_be_visible()
    expect(visitor.turn.locator("h3")).to_have_text(["Parallel denoising", "Left to right", "Speculation"])
    assert [visitor.reply(lane)[0]["settings"]["mode"] for lane in range(3)] == ["diffusion", "ar", "speculative"]
    expect(visitor.turn.locator(".lane").last).to_contain_text("Drafts with the same masks")


def test_each_lane_reads_the_whole_prompt_alone(visit, causal_server):
    visitor = visit(causal_server.url)
    visitor.set(Length=12)
    visitor.ask(SKY)
    visitor.page.evaluate("""() => {
        const send = fetch;
        window.ended = [];
        window.fetch = (url, options) => {
            if (options.body) ended.push(document.querySelectorAll(".lane .figures:not(:empty)").length);
            return send(url, options);
        };
    }""")
    visitor.pick("Race")
    visitor.send(SKY)
    expect(visitor.button("Replay")).to_be_visible()
    assert [visitor.reply(lane)[-1]["usage"]["cached_tokens"] for lane in (1, 2, 3)] == [0, 0, 0]
    assert visitor.page.evaluate("ended") == [0, 1, 2]


def test_on_a_phone_all_three_lanes_end_above_the_composer(visit, causal_server):
    phone = {"has_touch": True, "is_mobile": True, "viewport": {"width": 360, "height": 640}}
    visitor = visit(causal_server.url, reduced_motion="reduce", **phone)
    visitor.set(Length=12)
    visitor.pick("Race")
    visitor.send(SKY)
    expect(visitor.button("Replay")).to_be_visible()
    first, _, third = (lane.bounding_box() for lane in visitor.turn.locator(".lane").all())
    assert first["y"] >= 0 and third["y"] + third["height"] <= visitor.page.locator("#composer").bounding_box()["y"]
