"""Share links and saved runs. Users have files like those in data/, which must open forever: never edit them."""

import json
from itertools import pairwise
from urllib.parse import quote, urlencode

import pytest
import requests
from PIL import Image, ImageChops, ImageSequence
from playwright.sync_api import expect

from tests.page.visitor import DATA, FRANCE, MARKUP, PARIS, SKY, dump, parse

SAVED = (DATA / "run-v1.ndjson").read_text(encoding="utf-8")
FIRST, SECOND, *REST = parse(SAVED)


def test_a_link_repeats_a_sampled_run(visit):
    visitor = visit()
    visitor.set(Length=24, Temperature=1.5)
    answer = visitor.ask("Pick a colour. 100% & #1 + 語?")
    guest = visit(visitor.copied("Copy link"), paced=True)
    guest.page.get_by_role("switch").check()
    assert guest.answer() == answer
    assert guest.request()["seed"] == visitor.reply()[0]["seed"]
    for field in ("messages", "settings", "seed"):
        assert guest.reply()[0][field] == visitor.reply()[0][field]


def test_a_version_1_link_opens_and_a_broken_one_names_its_fault(visit, toy_server):
    fragment = (DATA / "link-v1.txt").read_text().strip()
    visitor = visit(f"{toy_server.url}/{fragment}")
    assert visitor.answer() == PARIS
    first = visitor.reply()[0]
    assert (first["seed"], first["settings"]["max_tokens"], first["settings"]["threshold"]) == (7, 16, 0.8)
    assert visitor.request()["tolerance"] == 0

    ids = json.dumps({"messages": [{"role": "user", "content": "Hi"}], "canvas": [300, None]})
    for broken, cause in [
        (fragment[:60], "it is damaged or cut short"),
        ("#" + urlencode({"v": 1, "request": ids}), "it is damaged or cut short"),
        (fragment.replace("v=1", "v=3"), "it has version 3"),
        ("#" + urlencode({"v": 1, "request": ids, "model": MARKUP}), f"it edits an answer by {MARKUP}"),
    ]:
        visitor.page.evaluate("fragment => { location.hash = fragment }", broken)
        expect(visitor.notices).to_contain_text(cause)
        visitor.button("Dismiss").click()
    expect(visitor.page.locator(".turn")).to_have_count(1)

    visitor.page.evaluate("fragment => { location.hash = fragment }", fragment.partition("&model")[0])
    expect(visitor.notices).to_contain_text("is damaged where it names its model")
    expect(visitor.page.locator(".turn")).to_have_count(2)


def test_a_link_opens_at_the_end_of_a_sentence(visit, toy_server):
    visitor = visit()
    visitor.ask(FRANCE)
    links = [visitor.copied("Copy link"), f"{toy_server.url}/{(DATA / 'link-v1.txt').read_text().strip()}"]
    for turns, link in enumerate([link + end for link in links for end in (".", ").", "。")], 2):
        visitor.page.evaluate("link => { location.href = link }", link)
        expect(visitor.page.locator(".turn")).to_have_count(turns)
        assert visitor.answer() == PARIS
    expect(visitor.notices).to_be_empty()


def test_a_link_that_is_cut_anywhere_or_encoded_twice_is_called_damaged(visitor):
    visitor.set(Length=16)
    visitor.ask(SKY)
    visitor.press("Continue")
    visitor.version(2)
    new = "#" + visitor.copied("Copy link").partition("#")[2]
    request = json.dumps({"messages": [{"role": "user", "content": "Hi"}], "canvas": [300, None]})
    old = "#" + urlencode({"v": 1, "request": request, "model": "smol+adapter"})
    script = """async ([fragments, model]) => {
        const { readLink, checkModel } = await import("./static/sharing/link.js");
        return fragments.map(fragment => {
            try { checkModel(readLink(fragment), { model }) } catch (error) { return error.message }
        });
    }"""
    for link, model in [(new, "toy-lfm2"), (old, "smol+adapter")]:
        cut = [link[:length] for length in range(len("#v="), len(link))]
        twice = [link.replace("%", "%25"), "#" + quote(link[1:], safe="")]
        whole, *broken = visitor.page.evaluate(script, [[link, *cut, *twice], model])
        assert whole is None and set(broken) == {"it is damaged or cut short"}

    visitor.page.evaluate("fragment => { location.hash = fragment }", "#" + quote(new[1:], safe=""))
    expect(visitor.notices).to_have_text("This link cannot be opened: it is damaged or cut short.")


def test_a_download_is_the_stream_and_plays_when_dropped(visitor):
    visitor.ask(FRANCE)
    with visitor.page.expect_download() as download:
        visitor.button("Download run").click()
    saved = download.value.path().read_text(encoding="utf-8")
    assert parse(saved) == parse(visitor.page.evaluate("exchanges[0].reply"))

    visitor.button("New chat").click()
    files = visitor.page.evaluate_handle(
        "text => { const files = new DataTransfer(); files.items.add(new File([text], 'run')); return files }", saved
    )
    visitor.page.dispatch_event("main", "drop", {"dataTransfer": files})
    assert visitor.answer() == PARIS
    expect(visitor.button("Regenerate")).to_be_visible()


def test_runs_play_as_curl_and_editors_save_them(visitor, toy_server):
    route = f"{toy_server.url}/api/generate"
    for content in [
        SAVED,
        (DATA / "run-v1-plain.ndjson").read_bytes(),
        requests.get(route, params={"prompt": FRANCE}).content,
        requests.post(route, json={"prompt": FRANCE, "delta": True, "details": True}).content,
        "\ufeff" + SAVED.replace("\n", " \r\n\r\n"),
        "\n" + SAVED.replace("\n", "\r").rstrip(),
        dump([FIRST | {"queue": 2}, FIRST | {"queue": 1}, FIRST, SECOND | {"later_field": 1}, *REST]),
    ]:
        visitor.open_run(content)
        assert visitor.answer() == PARIS
        # The Space's pace, two slots a step, is rightly remarked on.
        expect(visitor.turn.locator(".note").filter(has_not_text="Tight step budget")).to_have_count(0)
        visitor.page.evaluate("document.getElementById('new').click()")
    expect(visitor.notices.locator("> *").filter(has_not_text="Undo")).to_have_count(0)

    visitor.open_run(SAVED[:-20])
    expect(visitor.turn).to_contain_text("This saved run ends before the answer does.")
    for lines, lack in [([FIRST, *REST], "1 frame"), ([FIRST, REST[-1]], "2 frames")]:
        visitor.open_run(dump(lines))
        expect(visitor.turn).to_contain_text(f"This run is not whole: it lacks {lack}.")


def test_any_other_file_gets_its_cause(visitor):
    for number, (content, cause) in enumerate(
        [
            ("\n", "it is empty"),
            ("name,age\n", "line 1 is not a JSON object in UTF-8"),
            (b"\x89PNG\r\n\x1a\n\x00", "line 1 is not a JSON object in UTF-8"),
            ('{"name": "package"}', "line 1 is not a run's first frame"),
            ('{"error": "empty prompt"}', "it holds only the server's refusal: empty prompt"),
            (dump([FIRST | {"format": 2}]), "it has format 2, and this page reads format 1"),
            (dump([FIRST | {"messages": []}]), 'line 1 has no valid "messages"'),
            (dump([FIRST, SECOND | {"tokens": ["short"]}]), 'line 2 has no valid "tokens"'),
            (dump([FIRST, SECOND | {"revealed": [10**9]}]), 'line 2 has no valid "revealed"'),
            (dump([FIRST, REST[0], SECOND]), "line 3 is out of order"),
            (SAVED + SAVED, f"line {len(REST) + 3} follows the run's end"),
        ]
    ):
        visitor.open_run(content, name=f"{number}.txt")
        expect(visitor.notices).to_contain_text(f"{number}.txt cannot be opened: {cause}.")
    expect(visitor.page.locator(".turn")).to_have_count(0)


def test_markup_in_a_run_stays_text(visitor):
    markdown = f"{MARKUP}\n\n<script>alert(1)</script> ![pic](x.png) [run](javascript:alert(1)) [ok](https://a.example)"
    first = FIRST | {"model": MARKUP, "messages": [{"role": MARKUP, "content": MARKUP}] * 2, "tokens": [None, None]}
    frame = {"step": 1, "tokens": [MARKUP, None], "revealed": [0], "guesses": [None, MARKUP]}
    frame["alternatives"] = {0: [{"id": 1, "token": MARKUP, "probability": 1}]}
    visitor.open_run(dump([first, frame, REST[-1] | {"text": markdown}]), name=MARKUP)
    assert visitor.answer() == MARKUP
    expect(visitor.turn).to_contain_text(f"Written by {MARKUP}")
    visitor.slot(0).click()
    expect(visitor.card.locator(".alternative span")).to_have_text(MARKUP)
    expect(visitor.card.locator(".alternative")).to_be_disabled()

    visitor.page.keyboard.press("Escape")
    visitor.pick("Markdown")
    expect(visitor.turn.locator(".reading")).to_have_text(
        f"{MARKUP} <script>alert(1)</script> ![pic](x.png) [run](javascript:alert(1)) ok", use_inner_text=True
    )
    expect(visitor.turn.locator("a")).to_have_text(["ok"])
    visitor.open_run("?", name=MARKUP)
    expect(visitor.notices).to_contain_text(MARKUP)
    expect(visitor.page.locator("main :is(img, script)")).to_have_count(0)


def test_a_correction_shows_what_it_replaced_from_its_step_on(visitor):
    frames = [
        {"step": 1, "tokens": ["A", f" {MARKUP}"], "revealed": [0, 1]},
        {"step": 2, "tokens": ["A", " year"], "revealed": [1], "corrected": [1]},
    ]
    visitor.open_run(dump([FIRST | {"tokens": [None, None]}, *frames, REST[-1] | {"text": "A year"}]))
    assert visitor.answer() == "A year"
    expect(visitor.canvas.locator(".corrected")).to_have_attribute("data-was", MARKUP)
    visitor.slot(1).click()
    expect(visitor.card).to_contain_text(f"Corrected from “{MARKUP}” at step 2")
    visitor.page.keyboard.press("Escape")
    visitor.slider.press("ArrowLeft")
    expect(visitor.slot(1)).to_have_text(MARKUP)
    expect(visitor.canvas.locator(".corrected")).to_have_count(0)


def test_an_export_is_a_gif_in_which_words_come(visitor):
    visitor.set("Careful")
    visitor.ask(SKY)
    with visitor.page.expect_download() as download:
        visitor.press("Export GIF")
    assert download.value.suggested_filename.endswith(".gif")
    with Image.open(download.value.path()) as gif:
        ink = [sum(frame.convert("L").histogram()[:60]) for frame in ImageSequence.Iterator(gif)]
    assert len(ink) == len(visitor.reply()) - 1
    assert ink[0] < ink[len(ink) // 2] < ink[-1]


@pytest.mark.parametrize(("word", "direction"), [("שלום", -1), ("كتاب", -1), ("Hiya", 1)])
def test_an_export_writes_each_script_in_its_own_direction(visitor, word, direction):
    frames = [
        {"step": step, "tokens": [*word[:step], *[None] * (4 - step)], "revealed": [step - 1]} for step in range(1, 5)
    ]
    idle = frames[-1] | {"step": 5, "revealed": []}
    visitor.open_run(dump([FIRST | {"tokens": [None] * 4}, *frames, idle, REST[-1] | {"text": word}]))
    visitor.answer()
    with Image.open(visitor.downloaded("Export GIF")) as gif:
        # The newest letter alone is blue.
        line = [frame.convert("RGB").crop((0, 84, 720, 122)).split() for frame in ImageSequence.Iterator(gif)][1:5]
    exported = [ImageChops.subtract(blue, red, offset=-15).getbbox()[0] for red, _, blue in line]
    on_page = [visitor.slot(slot).bounding_box()["x"] for slot in range(4)]
    for places in (exported, on_page):
        assert all(direction * (after - before) > 0 for before, after in pairwise(places))


def test_each_tab_has_a_salt_that_no_link_carries(visit):
    one, other = visit(), visit()
    for visitor, prompt in ((one, "Hi"), (one, "Hello"), (other, "Hi")):
        visitor.ask(prompt)
    salt = one.request(0)["cache_salt"]
    assert salt == one.request(1)["cache_salt"] != other.request()["cache_salt"]
    assert "cache_salt" not in one.copied("Copy link")


def test_a_link_of_a_model_that_verifies_runs_on_one_that_does_not(visit, toy_server):
    request = {"messages": [{"role": "user", "content": FRANCE}], "threshold": 0.9, "tolerance": 0.1}
    fragment = urlencode({"v": 1, "request": json.dumps(request), "model": "another"})
    assert visit(f"{toy_server.url}/#{fragment}").answer() == PARIS
