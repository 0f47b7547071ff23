"""The page on a model that only writes from the left. Its weights are random."""

import json
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from tests import causal_checkpoints
from tests.page.visitor import MARKUP, SKY
from tests.serving import serve

DIFFUSION_FIELDS = {"steps", "block_size", "threshold", "tolerance", "order"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    causal_checkpoints.write(folder := tmp_path_factory.mktemp("page") / "random-llama", "llama")
    with serve(folder, threads=1, backend="int8") as server:
        yield server


@pytest.fixture
def visitor(visit, server):
    visitor = visit(server.url)
    visitor.set(Length=12)
    return visitor


def ids_of(visitor):
    return visitor.reply()[-2]["ids"]


def test_it_says_how_the_model_writes_and_names_the_command(visitor, visit):
    note = visitor.page.locator("#chat .note")
    expect(note).to_be_visible()
    expect(note).to_contain_text("This model writes from the left")
    expect(note).to_contain_text("lfm2-diffusion convert random-llama OUT")
    expect(visitor.page.locator("#model")).to_contain_text("writes from the left")

    other = visit().page
    expect(other.locator("#model")).to_contain_text("toy-lfm2")
    expect(other.locator("#chat .note")).to_be_hidden()


def test_a_name_stays_text_and_an_odd_one_stays_out_of_the_command(visit, server):
    ready = server.get("/api/ready").json() | {"model": MARKUP}
    page = visit(server.url, routes={"**/api/ready": lambda route: route.fulfill(json=ready)}).page
    expect(page.locator("#model")).to_contain_text(MARKUP)
    expect(page.locator("#convert")).to_have_text("lfm2-diffusion convert MODEL OUT")


def test_only_the_controls_that_work_are_shown(visitor):
    page = visitor.page
    expect(page.locator("#mode option")).to_have_text(["Left to right", "Speculative"])
    page.locator("#open-settings").click()
    titles = page.locator("#fields .title:visible").evaluate_all("all => all.map(one => one.firstChild.textContent)")
    assert titles == ["Length", "Temperature", "Top-p", "Loop guard", "Seed"]


@pytest.mark.parametrize("mode", ["ar", "speculative"])
def test_an_answer_is_continued_and_edited_in_its_own_mode(visitor, mode):
    visitor.page.locator("#mode").select_option(mode)
    visitor.ask(SKY)
    first = ids_of(visitor)
    visitor.press("Continue")
    visitor.version(2)
    assert ids_of(visitor)[:12] == first and len(ids_of(visitor)) > 12

    visitor.press("Previous version")
    token = visitor.canvas.locator(".token:not(:empty)").nth(2)
    slot = int(token.get_attribute("data-slot"))
    token.click()
    visitor.card.locator(".alternative:enabled").last.click()
    visitor.version(3)
    chosen = ids_of(visitor)
    assert chosen[:slot] == first[:slot] and chosen[slot] != first[slot]

    visitor.canvas.locator(".token:not(:empty)").nth(1).click()
    visitor.card.get_by_role("button", name="Re-mask").click()
    assert any(isinstance(item, dict) for item in visitor.request(3)["canvas"]) and visitor.reply(3)[-1]["done"]
    assert {visitor.request(index)["mode"] for index in (0, 1, 2, 3)} == {mode}


@pytest.mark.parametrize("view", ["Fill", "Extract", "Classify"])
def test_the_other_views_work(visitor, view):
    visitor.pick(view)
    visitor.page.locator(".example:visible").first.click()
    reply = visitor.reply()[-1]
    assert "done" in reply or "results" in reply


def test_the_race_has_two_lanes_with_one_text(visitor):
    visitor.pick("Race")
    expect(visitor.page.locator("#race .intro p")).to_contain_text("Is speculation faster", use_inner_text=True)
    visitor.send(SKY)
    expect(visitor.button("Replay")).to_be_visible()
    expect(visitor.turn.locator("h3")).to_have_text(["Left to right", "Speculation"])
    expect(visitor.turn.locator(".lane").last).to_contain_text("Drafts from the text so far")
    assert visitor.reply(0)[-1]["text"] == visitor.reply(1)[-1]["text"]


def test_its_own_link_gives_the_same_answer_and_a_diffusion_models_link_opens(visitor, visit, server):
    text = visitor.ask(SKY)
    assert visit(visitor.copied("Copy link")).answer() == text

    ask = {"messages": [{"role": "user", "content": SKY}], "max_tokens": 12, "mode": "diffusion", "order": "random"}
    ask |= {"steps": 3, "block_size": 8, "threshold": 0.2, "tolerance": 0.1}
    guest = visit(f"{server.url}/#{urlencode({'v': 1, 'model': 'another', 'request': json.dumps(ask)})}")
    assert guest.answer() == text and DIFFUSION_FIELDS.isdisjoint(guest.request())
