"""Waiting and failing. Replies are stood in for only where the real server would need a crowd or a slow disk."""

import requests
from playwright.sync_api import expect

from tests.page.visitor import BLUE, DATA, FRANCE, PARIS, SKY, dump, parse
from tests.serving import serve

TOY = "tests/data/toy-lfm2"


def test_loading_shows_its_stage_and_holds_the_prompt(visit, toy_server):
    notice = "The default model could not be fetched, so another is served."
    ready = requests.get(f"{toy_server.url}/api/ready").json() | {"notice": notice, "warning": "int8 hurt it."}
    state = {"ready": False, "stage": "downloading", "progress": 0.42}
    routes = {"**/api/ready": lambda route: route.fulfill(status=200 if state["ready"] else 503, json=state)}
    visitor = visit(routes=routes, refused=[503])
    loading = visitor.page.locator("#loading")
    expect(loading).to_have_text("Downloading the model42%")
    expect(loading.get_by_role("progressbar")).to_have_attribute("value", "0.42")
    visitor.prompt.fill(FRANCE)
    visitor.prompt.press("Enter")
    visitor.prompt.press("Enter")

    state |= {"stage": "calibrating", "progress": None}
    expect(loading).to_have_text("Calibrating int8 weights")
    state |= ready
    assert visitor.answer() == PARIS
    expect(visitor.page.locator(".turn")).to_have_count(1)
    expect(loading).to_be_hidden()
    expect(visitor.notices.locator("p")).to_have_text([notice, "int8 hurt it."])


def test_a_failed_load_gives_its_cause(visit):
    failed = {"ready": False, "stage": "failed", "error": "The folder has no config.json."}
    visitor = visit(routes={"**/api/ready": lambda route: route.fulfill(status=503, json=failed)}, refused=[503])
    expect(visitor.page.locator("#loading")).to_have_text("The model did not load. The folder has no config.json.")


def test_a_queued_request_shows_its_place(visit, relay):
    relay.stall_at, relay.queue = 1, 3
    visitor = visit(relay.url)
    visitor.send(FRANCE)
    expect(visitor.turn).to_contain_text("Queued: number 3 in line.")
    relay.resume.set()
    assert visitor.answer() == PARIS
    expect(visitor.turn).not_to_contain_text("Queued")


def test_an_answer_cut_off_at_the_limit_can_go_on(visitor):
    visitor.set(Length=16)
    start = visitor.ask(SKY)
    expect(visitor.turn).to_contain_text("Cut off at the length limit of 16 tokens.")
    visitor.button("Continue").click()
    expect(visitor.turn.locator(".actions")).to_have_text("2/2")
    assert len(start) < len(BLUE)
    assert visitor.answer() == BLUE


def test_refusals_and_failures_keep_the_prompt(visit, toy_server):
    first = requests.post(f"{toy_server.url}/api/generate", json={"prompt": FRANCE}).text.split("\n")[0]
    full = {"error": "The queue is full.", "code": "overloaded"}
    late = dump([{"error": "The answer took too long.", "code": "deadline"}])
    replies = {
        "The queue is full. Retry in about 4 s.": {"status": 429, "json": full, "headers": {"Retry-After": "4"}},
        "The server answered 502.": {"status": 502, "body": "<h1>Bad Gateway</h1>"},
        "The answer took too long.": {"body": f"{first}\n{late}"},
    }
    pending = iter(replies.values())
    visitor = visit(refused=[429, 502])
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


def test_a_chat_that_outgrows_the_prompt_limit_can_drop_its_past(visit):
    visitor = visit(refused=[400])
    first, *rest = parse((DATA / "run-v1.ndjson").read_text(encoding="utf-8"))
    visitor.open_run(dump([first | {"messages": [{"role": "user", "content": "x " * 5000}]}, *rest]))
    visitor.answer()
    visitor.send("Hi")
    expect(visitor.turn.locator(".failure")).to_contain_text("the limit is")
    visitor.button("Send without earlier turns").click()
    expect(visitor.canvas).to_have_text("Hello!")


def test_the_page_asks_for_the_key_until_it_is_right(visit):
    with serve(TOY, api_key="open-sesame", threads=1) as server:
        visitor = visit(server.url, refused=[401])
        key, note = visitor.page.get_by_label("API key"), visitor.page.locator("#key")
        expect(note).to_contain_text("This server needs an API key.")
        key.fill("wrong")
        key.press("Enter")
        visitor.send(FRANCE)
        expect(note).to_contain_text("That key was refused.")
        key.fill(" open-sesame ")
        visitor.button("Use key").click()
        assert visitor.answer() == PARIS
        assert "sesame" not in visitor.copied("Copy link")
        assert visitor.page.context.storage_state() == {"cookies": [], "origins": []}
