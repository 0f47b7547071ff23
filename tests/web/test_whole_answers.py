"""What a request gets that sets nothing, on every route, and what a program may rely on in the stream."""

import json
from itertools import pairwise

import pytest

from lfm2_diffusion.engine.job import Job
from tests.web.raw import user

FRANCE, PARIS = "What is the capital of France?", "The capital of France is Paris."
ROUTES = {
    "/api/generate": {"prompt": FRANCE},
    "/v1/chat/completions": {"messages": user(FRANCE)},
    "/v1/completions": {"prompt": FRANCE},
    "/v1/responses": {"input": FRANCE},
}


@pytest.fixture
def settings_of(app_of, toy_engine, monkeypatch):
    client, plans, begin = app_of(toy_engine).test_client(), [], Job.begin
    monkeypatch.setattr(Job, "begin", lambda job: (plans.append(job.plans[0]), begin(job)))

    def settings_of(route, **fields):
        ask = {"query_string": {"prompt": FRANCE} | fields} if route == "GET" else {"json": ROUTES[route] | fields}
        with client.open(
            "/api/generate" if route == "GET" else route, method="GET" if route == "GET" else "POST", **ask
        ) as reply:
            assert reply.status_code == 200 and reply.text
        return plans[-1].settings

    return settings_of


@pytest.mark.parametrize("route", ROUTES)
def test_every_route_has_one_rule_for_the_length(settings_of, route):
    assert {"max_tokens": 512, "grow": True}.items() <= settings_of(route).items()
    assert settings_of(route, steps=32)["max_tokens"] == settings_of(route, closed=True)["max_tokens"] == 64
    assert settings_of(route, canvas=["The", None, None])["max_tokens"] == 3


@pytest.mark.parametrize("route", ROUTES)
def test_every_route_has_one_rule_for_the_loop_guard(settings_of, route):
    asked = [{}, {"temperature": None}, {"temperature": 0.7}, {"temperature": 0}, {"temperature": 0, "loop_penalty": 2}]
    assert [settings_of(route, **fields)["loop_penalty"] for fields in asked] == [1, 1, 1, 0, 2]
    assert settings_of(route, template="It is ___.")["loop_penalty"] == 0


def test_the_query_keeps_the_spaces_canvas(settings_of):
    assert {"max_tokens": 64, "steps": 32, "loop_penalty": 1}.items() <= settings_of("GET").items()
    assert "grow" not in settings_of("GET", mnt=192) and settings_of("GET", temp=0)["loop_penalty"] == 0


def test_model_and_stream_are_taken_as_clients_send_them(toy_server):
    *frames, done = toy_server.generate(prompt=FRANCE, model="any", stream=True)
    reply = toy_server.post("/api/generate", {"prompt": FRANCE, "model": "any", "stream": False})
    assert reply.headers["Content-Type"] == "application/json" and frames[0]["model"] == "toy-lfm2"
    assert json.loads(reply.text) | {"timing": None} == done | {"timing": None} and done["text"] == PARIS


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": "Why is the sky blue?"},
        {"prompt": "Why is the sky blue?", "stop": ["ue be", "ight mor"]},
        {"prompt": "Hi", "template": "The ___ is ___."},
        *({"prompt": "Hi", "temperature": 1.5, "seed": seed, "stop": "e t"} for seed in range(8)),
    ],
)
def test_the_final_slots_of_each_frame_can_be_printed_at_once(toy_server, causal_server, fields):
    for server, more in ((toy_server, {}), (causal_server, {"tolerance": 0.5, "max_tokens": 48})):
        *frames, done = server.generate(**fields, **more)
        printed = ""
        for before, frame in pairwise(frames):
            assert len(frame["tokens"]) == len(before["tokens"])
            printed += "".join(frame["tokens"][before["completion_tokens"] : frame["completion_tokens"]])
        assert printed == done["text"]
        assert any(frame["completion_tokens"] for frame in frames[:-1]) or len(frames) < 4
