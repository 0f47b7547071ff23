"""Restore: a text is noised, and the model denoises it."""

from playwright.sync_api import expect

from tests.page.visitor import BLUE, SKY

ROOMS = "masks => masks.map(mask => mask.dataset.room)"


def masked(first):
    return [was.strip() for was, token in zip(first["original"], first["tokens"], strict=True) if token is None]


def test_the_masks_that_the_slider_shows_are_those_that_are_denoised(visitor):
    visitor.pick("Restore")
    visitor.field("Text").fill(BLUE)
    masks = visitor.page.locator("#noise-preview .mask")
    expect(masks).not_to_have_count(0)
    few = masks.count()
    visitor.page.get_by_role("slider", name="Noise").fill("70")
    shown = masks.evaluate_all(ROOMS)
    visitor.button("Send").click()
    visitor.answer()
    first, *_, last, _ = visitor.reply()
    assert few < len(shown) and masked(first) == shown

    slots = zip(first["original"], first["tokens"], last["tokens"], strict=True)
    back = sum(was.strip() == now.strip() for was, given, now in slots if given is None)
    expect(visitor.turn).to_contain_text(f"{back} of {len(shown)} masked tokens came back")
    expect(visitor.canvas.locator(".back")).to_have_count(back)
    expect(visitor.canvas.locator(".other")).to_have_count(len(shown) - back)

    visitor.press("Again")
    expect(visitor.turn.locator(".actions")).to_contain_text("2/2")
    visitor.answer()
    assert masked(visitor.reply()[0]) != shown and visitor.request()["temperature"] == 0


def test_an_answer_can_be_noised_and_the_run_shared_saved_filmed_and_reloaded(visit):
    visitor = visit()
    visitor.ask(SKY)
    visitor.press("Add noise")
    expect(visitor.field("Text")).to_have_value(BLUE)
    expect(visitor.page.locator("#noise-preview .mask")).not_to_have_count(0)
    visitor.button("Send").click()
    text, count = visitor.answer(), visitor.turn.get_by_text("came back").text_content()
    by_link, by_file = visit(visitor.copied("Copy link")), visit()
    by_file.open_run(visitor.downloaded("Download run").read_bytes())
    assert visitor.downloaded("Export GIF").read_bytes().startswith(b"GIF89a")
    visitor.page.reload()
    for one in (visitor, by_link, by_file):
        assert one.answer() == text
        expect(one.turn).to_contain_text(count)
        expect(one.page.get_by_role("radio", name="Restore")).to_be_checked()
