"""The queue, and clients that leave, stall or crowd in."""

import re
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.parse import quote

import openai
import pytest
import requests

from lfm2_diffusion.settings import Settings
from lfm2_diffusion.tasks.planner import Planner
from lfm2_diffusion.web import create_app
from lfm2_diffusion.web.callers import allowance_of
from tests.serving import eventually, serve
from tests.web.raw import ENDLESS, connect, lines, occupy, send, user
from tests.web.scripted import APP, SHORT_SILENCE_SECONDS, load

LONG_REQUESTS = {
    "get": (f"/api/generate?mnt=192&prompt={quote(ENDLESS)}", None),
    "post": ("/api/generate", {"prompt": ENDLESS, "max_tokens": 512}),
    "chat": ("/v1/chat/completions", {"messages": user(ENDLESS), "max_tokens": 512}),
    "chat stream": ("/v1/chat/completions", {"messages": user(ENDLESS), "max_tokens": 512, "stream": True}),
    "completions": ("/v1/completions", {"prompt": ENDLESS, "max_tokens": 512, "n": 4}),
    "completions stream": ("/v1/completions", {"prompt": ENDLESS, "max_tokens": 512, "stream": True}),
}
NGINX = """
daemon off; master_process off; pid {folder}/pid; error_log stderr; events {{}}
http {{
    access_log off;
    client_body_temp_path {folder}; proxy_temp_path {folder}; fastcgi_temp_path {folder};
    uwsgi_temp_path {folder}; scgi_temp_path {folder};
    server {{ listen 127.0.0.1:{port}; location / {{ proxy_pass {upstream}; }} }}
}}
"""


def passes(server):
    return server.metric("lfm2_passes_total")


def passes_until_idle(server):
    before = passes(server)
    eventually(lambda: server.metric("lfm2_busy") + server.metric("lfm2_open_requests") == 0)
    return passes(server) - before


@pytest.mark.parametrize("route", LONG_REQUESTS)
def test_a_client_that_leaves_frees_the_model_within_two_steps(scripted, route):
    before, left = passes(scripted), scripted.metric("lfm2_requests_total", outcome="disconnected")
    with send(scripted, *LONG_REQUESTS[route]):
        eventually(lambda: passes(scripted) >= before + 2)
    assert passes_until_idle(scripted) <= 2
    eventually(lambda: scripted.metric("lfm2_requests_total", outcome="disconnected") == left + 1)


@pytest.mark.parametrize("route", LONG_REQUESTS)
def test_a_client_that_leaves_the_queue_gives_up_its_place(scripted, route):
    with occupy(scripted):
        with send(scripted, *LONG_REQUESTS[route]):
            eventually(lambda: scripted.metric("lfm2_queue_length") == 1)
        eventually(lambda: scripted.metric("lfm2_open_requests") == 1, 10)
        assert (scripted.metric("lfm2_busy"), scripted.metric("lfm2_queue_length")) == (1, 0)


def test_leaving_before_the_first_frame_or_sending_head_costs_next_to_nothing(scripted):
    ended = scripted.metric("lfm2_requests_total")
    send(scripted, *LONG_REQUESTS["post"]).close()
    before = passes(scripted)
    head = requests.head(scripted.url + LONG_REQUESTS["get"][0])
    assert (head.status_code, head.headers["Content-Type"]) == (200, "application/x-ndjson")
    eventually(lambda: scripted.metric("lfm2_requests_total") >= ended + 2)
    passes_until_idle(scripted)
    assert passes(scripted) - before <= 2


def test_a_waiting_request_sees_its_place_fall(scripted):
    with occupy(scripted) as first, occupy(scripted) as second:
        stream = lines(scripted.post("/api/generate", {"prompt": "hi"}, stream=True))
        waiting = next(stream)
        assert waiting.pop("queue") == 2
        second.close()
        assert next(stream) == waiting | {"queue": 1}
        first.close()
        started, *_, done = stream
    assert started == waiting
    assert done["text"] == "hi"
    assert done["timing"]["queue_ms"] > 0


def test_a_client_that_stops_reading_holds_up_nobody(scripted):
    # About 7 MB of frames, more than the sockets hold.
    with send(scripted, "/api/generate", {"prompt": "endless|\x01\x02", "max_tokens": 512, "details": True}) as stalled:
        stalled.recv(1)
        assert scripted.generate(prompt="next")[-1]["text"] == "next"
        eventually(lambda: scripted.metric("lfm2_open_requests") == 1)


def test_a_client_that_stops_reading_is_dropped_after_one_silence_not_several():
    """The kernel's send timeout alone takes three: it starts again whenever a few more bytes fit."""
    with serve(app="tests.web.scripted:impatient_app()") as server:
        with send(server, "/api/generate", {"prompt": "endless|\x01\x02", "max_tokens": 512, "details": True}):
            eventually(lambda: "POST /api/generate" in server.log)
        assert float(re.search(r"disconnected seconds=(\S+)", server.log)[1]) < 2 * SHORT_SILENCE_SECONDS
        assert "Traceback" not in server.log


def test_answers_are_written_together_up_to_the_bound_and_the_rest_wait():
    with serve(app=APP, max_answers=3) as server, occupy(server), occupy(server) as second:
        first, *_, done = server.generate(prompt="short")
        assert ("queue" in first, done["text"]) == (False, "short")
        with occupy(server):
            stream = lines(server.post("/api/generate", {"prompt": "hi"}, stream=True))
            assert (next(stream)["queue"], server.metric("lfm2_open_answers")) == (1, 3)
            second.close()
            assert list(stream)[-1]["text"] == "hi"
        assert passes(server) > server.metric("lfm2_batches_total")


def test_more_connections_than_files_do_not_end_the_worker():
    with serve(app="tests.web.scripted:app_with_few_files()") as server:
        with ExitStack() as idle:
            for _ in range(300):
                idle.enter_context(connect(server))
            [worker] = Path(f"/proc/{server.process.pid}/task/{server.process.pid}/children").read_text().split()
            eventually(lambda: len(list(Path(f"/proc/{worker}/fd").iterdir())) > 90)
            time.sleep(1)  # for it to accept all that it will
        assert server.generate(prompt="still here")[-1]["text"] == "still here"
        assert server.log.count("Booting worker") == 1


def test_connections_that_linger_or_stall_do_not_hold_up_health(scripted):
    with ExitStack() as stack:
        # gunicorn alone waits two seconds for each of these to close, on the thread that accepts connections.
        for _ in range(40):
            stack.enter_context(send(scripted, "/health", headers="Connection: close\r\n"))
            stack.enter_context(connect(scripted)).sendall(b"POST /api/generate HTTP/1.1\r\nContent-Length: 9\r\n\r\n{")
        for _ in range(3):
            assert requests.get(f"{scripted.url}/health", timeout=10).status_code == 200


@pytest.mark.parametrize("path", ["/api/generate", "/v1/completions"])
def test_large_prompts_are_tokenised_one_at_a_time_and_small_ones_pass_them(monkeypatch, path):
    threads, proceed, plan = [], threading.Event(), Planner.plan

    def held_if_large(planner, request, prompt=None, **others):
        if len(request.prompt or prompt.content) > 100:
            threads.append(threading.current_thread())
            proceed.wait(60)
        return plan(planner, request, prompt, **others)

    def status(prompt):
        with app.test_client().post(path, json={"prompt": prompt}) as response:
            return response.status_code

    monkeypatch.setattr(Planner, "plan", held_if_large)
    app = create_app(Settings(), wait=True, load=load)
    with ThreadPoolExecutor(4) as pool:
        large = pool.map(status, ["x" * 10_000] * 4)
        eventually(lambda: threads)
        assert status("small") == 200
        assert len(threads) == 1
        proceed.set()
        assert list(large) == [400] * 4
    assert len(set(threads)) == 1
    app.extensions["service"].scheduler.drain(0)


def test_sixteen_parallel_calls_from_one_local_client_all_finish(scripted, client_of):
    client = client_of(scripted)

    def ask(number):
        return client.completions.create(model="", prompt=f"{number}").choices[0].text

    with ThreadPoolExecutor(16) as pool:
        with occupy(scripted):
            answers = pool.map(ask, range(16))
            eventually(lambda: scripted.metric("lfm2_queue_length") == 16)
        assert list(answers) == [f"{number}" for number in range(16)]


def test_past_the_bound_comes_429_and_those_inside_it_finish(client_of):
    """As Open WebUI calls: the model list, then a stream with two plain requests behind it."""
    with serve(app=APP, queue_size=3, max_answers=1, per_address=9) as server, ThreadPoolExecutor() as pool:
        client = client_of(server)
        [model] = client.models.list()
        with occupy(server):
            stream = client.chat.completions.create(model=model.id, messages=user("chat"), stream=True)
            hidden = [pool.submit(client.chat.completions.create, model="", messages=user(text)) for text in "ab"]
            eventually(lambda: server.metric("lfm2_queue_length") == 3)
            with pytest.raises(openai.RateLimitError) as refusal:
                client.chat.completions.create(model="", messages=user("more"), stream=True)
            assert int(refusal.value.response.headers["Retry-After"]) >= 1
            native = server.get("/api/generate?prompt=more")
            assert (native.status_code, native.json()) == (429, {"error": "The queue is full.", "code": "overloaded"})
            with pytest.raises(openai.BadRequestError, match="the limit is 4096"):
                client.chat.completions.create(model="", messages=user("x" * 5000))
        assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == "chat"
        assert [call.result().choices[0].message.content for call in hidden] == ["a", "b"]


@pytest.mark.parametrize(("hops", "other_visitor"), [(0, 429), (1, 200)])
def test_a_forwarded_address_counts_only_behind_a_trusted_proxy(hops, other_visitor):
    with serve(app=APP, per_address=1, proxy_hops=hops) as server, occupy(server, "X-Forwarded-For: 192.0.2.1\r\n"):

        def status(forwarded):
            with server.get("/api/generate?prompt=a", headers={"X-Forwarded-For": forwarded}, stream=True) as response:
                return response.status_code

        assert status("192.0.2.1") == 429
        assert status("192.0.2.9, 192.0.2.1") == 429  # only the last is the proxy's word
        assert status("192.0.2.2") == other_visitor


@pytest.mark.parametrize(
    ("address", "allowance"),
    [("8.8.8.8", 16), ("2600:1::1", 16), ("127.0.0.1", 56), ("10.1.2.3", 56), ("::1", 56), ("", 56)],
)
def test_no_address_fills_the_queue_but_a_proxy_gets_most_of_it(address, allowance):
    assert allowance_of(address, Settings())[1] == allowance


def test_one_visitor_is_one_visitor_however_the_address_is_written():
    def visitors(*addresses):
        return len({allowance_of(address, Settings())[0] for address in addresses})

    assert visitors("8.8.8.8", "::ffff:8.8.8.8", "8.8.8.8:4711") == 1
    assert visitors("2600:1::1", "2600:1::2", "[2600:1::3]:4711") == 1
    assert visitors("8.8.8.8", "8.8.8.9", "2600:1::1", "2600:1:0:1::1") == 4


def test_frames_pass_singly_through_a_default_nginx(scripted, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (tmp_path / "conf").write_text(NGINX.format(folder=tmp_path, port=port, upstream=scripted.url))

    def ask():
        with suppress(requests.ConnectionError):
            body = {"prompt": "endless pace=0.25|abc", "max_tokens": 32}  # under 16 KB in all
            return requests.post(f"http://127.0.0.1:{port}/api/generate", json=body, stream=True)
        return None

    with subprocess.Popen(["/usr/sbin/nginx", "-e", "stderr", "-c", tmp_path / "conf"]) as nginx:
        try:
            before = passes(scripted)
            with eventually(ask) as response:
                stream = lines(response)
                for step in range(3):
                    assert next(stream)["step"] == step
                assert passes(scripted) - before < 16
        finally:
            nginx.terminate()
