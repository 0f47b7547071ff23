"""Waiting and failing."""

import os
import re
import signal

import pytest
import requests
from playwright.sync_api import expect

from lfm2_diffusion.web.app import STATIC
from tests.page import held
from tests.page.visitor import BLUE, FRANCE, PARIS, SKY, dump, parse
from tests.serving import eventually, serve


def test_a_prompt_waits_for_the_model_and_for_the_right_key(visit, toy_folder, tmp_path):
    for stage in ("downloading", "calibrating"):
        (tmp_path / stage).touch()
    settings = {"api_key": "open-sesame", "threads": 1}
    with serve(toy_folder, ready=False, app=held.APP, environment={"HOLDS": str(tmp_path)}, **settings) as server:
        visitor = visit(server.url, refused=[401, 503])
        loading = visitor.page.locator("#loading")
        expect(loading).to_have_text("Downloading the model42%")
        expect(loading.get_by_role("progressbar")).to_have_attribute("value", "0.42")
        expect(visitor.notices).to_have_text(held.NOTICE)
        visitor.send("Never mind")
        expect(visitor.turn).to_contain_text("Waiting for the model")
        visitor.button("Stop").click()
        expect(visitor.turn).to_contain_text("Stopped.")
        visitor.send(FRANCE)
        visitor.prompt.press("Enter")
        visitor.page.keyboard.type("And of It")
        (tmp_path / "downloading").unlink()
        expect(loading).to_have_text(re.compile("^Making the model faster for this computer"))
        (tmp_path / "calibrating").unlink()

        key, note = visitor.page.get_by_label("API key"), visitor.page.locator("#key")
        expect(note).to_contain_text("This server needs an API key.")
        expect(loading).to_be_hidden()
        expect(visitor.turn).to_contain_text("Waiting for the API key")
        visitor.page.keyboard.type("aly?")
        expect(key).to_be_empty()
        key.fill("wrong")
        key.press("Enter")
        expect(note).to_contain_text("That key was refused.")
        key.fill(" open-sesame ")
        visitor.button("Use key").click()
        assert visitor.answer() == PARIS
        expect(visitor.page.locator(".turn")).to_have_count(2)
        expect(visitor.prompt).to_have_value("And of Italy?")
        assert visitor.page.evaluate("exchanges.length") == 1 and visitor.contents() == [FRANCE]
        expect(visitor.notices).to_have_text(held.NOTICE)
        assert "sesame" not in visitor.copied("Copy link")
        assert "sesame" not in visitor.page.evaluate("JSON.stringify([localStorage, sessionStorage, document.cookie])")


def test_a_key_that_is_typed_again_never_reaches_the_chat(visit, toy_folder):
    with serve(toy_folder, api_key="open-sesame", threads=1) as server:
        visitor = visit(server.url, refused=[401])
        keyboard, note = visitor.page.keyboard, visitor.page.locator("#key")
        expect(note).to_contain_text("This server needs an API key.")
        visitor.send(FRANCE)
        expect(visitor.turn).to_contain_text("Waiting for the API key")
        keyboard.type("open-sesam\n")
        expect(note).to_contain_text("That key was refused.")
        keyboard.type("open-sesame\n")
        assert visitor.answer() == PARIS
        expect(visitor.prompt).to_be_focused()
        visitor.page.reload()
        expect(visitor.page.locator(".turn")).to_have_count(1)
        assert "sesam" not in visitor.page.evaluate("JSON.stringify([localStorage, sessionStorage])")


def test_a_restarting_server_is_waited_for(visit, toy_server):
    stopping = {"ready": False, "stage": "stopping", "error": "The server is shutting down."}
    states = [{"json": stopping}, {"json": {"error": "No upstream."}}]
    visitor = visit(refused=[503])
    page, loading = visitor.page, visitor.page.locator("#loading")
    expect(page.locator("#model")).to_contain_text("toy-lfm2")

    def begin_to_stop(route):
        page.route("**/api/ready", lambda route: route.fulfill(status=503, **states[0]))
        route.fulfill(status=503, json={"error": stopping["error"], "code": "shutdown"})

    page.route("**/api/generate", begin_to_stop, times=1)
    visitor.send(FRANCE)
    expect(loading).to_have_text("The server is stopping. Waiting for it to come back")
    states.pop(0)
    expect(loading).to_contain_text("The server cannot be reached.")
    expect(page.locator(".failure")).to_have_count(0)
    page.unroute("**/api/ready")
    expect(visitor.canvas).to_have_text(PARIS)


def test_a_crowd_gives_a_place_in_line_or_a_time_to_retry(visit, toy_folder, tmp_path):
    settings = {"max_answers": 1, "queue_size": 2, "per_address": 9, "threads": 1}
    with serve(toy_folder, app=held.APP, environment={"HOLDS": str(tmp_path)}, **settings) as server:
        (tmp_path / "writing").touch()
        crowd = [server.post("/api/generate", {"prompt": SKY}, stream=True) for _ in range(3)]
        visitor = visit(server.url, refused=[429])
        visitor.send(FRANCE)
        expect(visitor.turn.locator(".failure p")).to_have_text(re.compile(r"The queue is full. Retry in about \d+ s"))

        crowd.pop().close()
        eventually(lambda: server.metric("lfm2_open_requests") == 2)
        visitor.button("Retry").click()
        expect(visitor.turn).to_contain_text("Queued: number 2 in line.")
        crowd.pop().close()
        expect(visitor.turn).to_contain_text("Queued: you are next.")
        (tmp_path / "writing").unlink()
        assert visitor.answer() == PARIS
        expect(visitor.turn).not_to_contain_text("Queued")


def test_a_failed_load_gives_its_cause(visit):
    failed = {"ready": False, "stage": "failed", "error": "The folder has no config.json."}
    visitor = visit(routes={"**/api/ready": lambda route: route.fulfill(status=503, json=failed)}, refused=[503])
    expect(visitor.page.locator("#loading")).to_have_text("The model did not load. The folder has no config.json.")
    for view in ("Chat", "Race"):
        visitor.pick(view)
        visitor.send(FRANCE)
        expect(visitor.turn.locator(".failure p")).to_contain_text(
            "The folder has no config.json. Waiting will not help"
        )


def test_a_recording_plays_while_the_model_loads_and_starts_over_at_any_point(visit):
    loading = {"ready": False, "stage": "downloading"}
    visitor = visit(routes={"**/api/ready": lambda route: route.fulfill(status=503, json=loading)}, refused=[503])
    visitor.stop_clock()
    visitor.page.reload()
    recording = visitor.page.locator("#recording")
    expect(recording).to_contain_text("A recording of SmolLM2-360M-Instruct+diffusion-adapter")
    for _ in range(2):
        assert recording.locator(".token").count() == 0
        visitor.page.clock.run_for(500)
        assert recording.locator(".token").count() and recording.locator(".mask").count()
        visitor.button("Play the recording again").click()

    visitor.page.clock.run_for(5000)
    *_, done = parse((STATIC / "recording.ndjson").read_text(encoding="utf-8"))
    expect(recording.locator(".canvas")).to_have_text(done["text"])
    visitor.button("Play the recording again").click()
    assert recording.locator(".token").count() == 0


@pytest.mark.parametrize("reachable", [True, False])
def test_a_silent_server_is_reported_and_then_given_up(visit, relay, reachable):
    relay.stall_at = 2
    visitor = visit(relay.url, refused=["network"])
    visitor.page.clock.install()
    visitor.send(SKY)
    expect(visitor.canvas.locator(".token").first).to_be_visible()
    if not reachable:
        visitor.page.route("**/api/ready", lambda route: route.abort())
    visitor.page.clock.run_for(16_000)
    if reachable:
        expect(visitor.turn.locator(".waiting")).to_contain_text("No word from the server for 15 s")
        visitor.page.clock.run_for(105_000)
    expect(visitor.turn.locator(".failure p")).to_have_text("The server has stopped answering.", timeout=10_000)
    expect(visitor.button("Send")).to_be_visible()


def test_a_server_that_is_killed_mid_answer_is_reported(visit, toy_folder, tmp_path):
    with serve(toy_folder, app=held.APP, environment={"HOLDS": str(tmp_path)}, threads=1) as server:
        (tmp_path / "writing").touch()
        visitor = visit(server.url, refused=["network"])
        visitor.send(SKY)
        expect(visitor.canvas.locator(".token").first).to_be_visible()
        os.killpg(server.process.pid, signal.SIGKILL)
        expect(visitor.turn.locator(".failure p")).to_have_text("The connection was lost.")
        expect(visitor.canvas.locator(".token").first).to_be_visible()
        visitor.press("Retry")
        expect(visitor.page.locator("#loading")).to_contain_text("The server cannot be reached.")


def test_an_error_under_a_long_prompt_is_in_sight(visit):
    visitor = visit(refused=[400], viewport={"width": 360, "height": 480})
    visitor.send("A long line of a long prompt.\n" * 900 + "Why?")
    failure = visitor.turn.locator(".failure")
    expect(failure).to_contain_text("the limit is")
    composer = visitor.page.locator("#composer")
    eventually(lambda: 0 < (box := failure.bounding_box())["y"] < composer.bounding_box()["y"] - box["height"])


def test_the_models_warning_shows_until_dismissed(visit, toy_server):
    ready = toy_server.get("/api/ready").json() | {"warning": "int8 hurts this model."}
    visitor = visit(routes={"**/api/ready": lambda route: route.fulfill(json=ready)})
    expect(visitor.notices).to_have_text("int8 hurts this model.")
    visitor.button("Dismiss").click()
    expect(visitor.notices).to_be_empty()


def test_an_answer_cut_off_at_the_limit_says_so_in_sight_and_can_go_on(visit):
    visitor = visit(viewport={"width": 360, "height": 480}, reduced_motion="reduce")
    visitor.set(Length=16)
    start = visitor.ask(SKY)
    note = visitor.turn.locator(".note")
    expect(note).to_contain_text("Cut off at the length limit of 16 tokens.")
    box = note.bounding_box()
    assert 0 < box["y"] < visitor.page.locator("#composer").bounding_box()["y"] - box["height"]
    visitor.button("Continue").click()
    expect(visitor.turn.locator(".actions")).to_have_text("2/2")
    assert len(start) < len(BLUE)
    assert visitor.answer() == BLUE


def test_a_proxys_error_and_a_failed_stream_keep_the_prompt(visit, toy_server):
    first = requests.post(f"{toy_server.url}/api/generate", json={"prompt": FRANCE}).text.split("\n")[0]
    late = dump([{"error": "The answer took too long.", "code": "deadline"}])
    replies = {
        "The server answered 502.": {"status": 502, "body": "<h1>Bad Gateway</h1>"},
        "The answer took too long.": {"body": f"{first}\n{late}"},
    }
    pending = iter(replies.values())
    visitor = visit(refused=[502])
    visitor.page.route("**/api/generate", lambda route: route.fulfill(**next(pending)), times=len(replies))
    visitor.send(FRANCE)
    for message in replies:
        expect(visitor.turn.locator(".failure p")).to_have_text(message)
        visitor.button("Edit prompt").click()
        expect(visitor.prompt).to_have_value(FRANCE)
        visitor.button("Retry").click()
    expect(visitor.canvas).to_have_text(PARIS)


def test_a_lost_connection_can_be_retried(visit, relay):
    relay.stall_at, relay.cut = 2, True
    relay.resume.set()
    visitor = visit(relay.url)
    visitor.send(SKY)
    expect(visitor.turn.locator(".failure p")).to_have_text("The connection was lost.")
    relay.stall_at = None
    visitor.button("Retry").click()
    expect(visitor.canvas).to_have_text(BLUE)
