"""`/api/generate` and `/api/ready`, on the toy model."""

import json
from itertools import pairwise

import pytest

from tests.web.raw import user

FRANCE, PARIS = "What is the capital of France?", "The capital of France is Paris."


def get(server, **query):
    return [json.loads(line) for line in server.get("/api/generate", params=query).iter_lines()]


def test_ready_describes_the_model(toy_server):
    state = toy_server.get("/api/ready").json()
    assert (state["ready"], state["backend"], state["modes"], state["auth"]) == (True, "int8", ["diffusion"], False)
    assert state["limits"]["max_tokens"][1] >= 512
    assert state["defaults"].items() >= {"max_tokens": 512, "steps": 512, "block_size": 16, "threshold": 0.9}.items()


def test_the_toy_gives_its_answers_through_both_forms(toy_server, toy_answers):
    for prompt, answer in list(toy_answers.items())[::25]:
        assert get(toy_server, prompt=prompt)[-1]["text"] == answer
        assert toy_server.generate(messages=user(prompt))[-1]["text"] == answer


def test_a_stream_keeps_the_contract(toy_server):
    response = toy_server.post("/api/generate", {"prompt": FRANCE, "max_tokens": 20})
    expected = {"Content-Type": "application/x-ndjson", "Cache-Control": "no-cache, no-transform"}
    assert dict(response.headers).items() >= (expected | {"X-Accel-Buffering": "no"}).items()
    *frames, done = map(json.loads, response.iter_lines())

    first = frames[0]
    assert (first["format"], first["messages"], first["tokens"]) == (1, user(FRANCE), [None] * 20)
    assert [frame["step"] for frame in frames] == list(range(done["usage"]["passes"] + 1))
    for before, frame in pairwise(frames[:-1]):
        filled = [slot for slot in range(20) if before["tokens"][slot] is None and frame["tokens"][slot] is not None]
        assert frame["revealed"] == filled
    assert "".join(frames[-1]["tokens"]) == done["text"] == PARIS
    assert (done["finish_reason"], done["usage"]["completion_tokens"]) == ("stop", 7)
    assert "ids" not in frames[1]


def test_details_give_each_reveal_its_alternatives(toy_server):
    *frames, _ = toy_server.generate(prompt=FRANCE, details=True)
    for frame in frames:
        assert list(map(int, frame["alternatives"])) == frame["revealed"]
        for slot in frame["revealed"]:
            best, *others = frame["alternatives"][str(slot)]
            assert (best["id"], best["probability"]) == (frame["ids"][slot], frame["confidence"][slot])
            assert len(others) == 4
    assert any(frames[1]["guesses"])


def test_frame_zero_is_enough_to_repeat_a_sampled_run(toy_server):
    first, *rest = toy_server.generate(prompt="Pick a colour.", temperature=2)
    _, *again = toy_server.generate(messages=first["messages"], seed=first["seed"], **first["settings"])
    assert [frame["tokens"] for frame in again[:-1]] == [frame["tokens"] for frame in rest[:-1]]


def test_a_canvas_is_filled_and_echoed(toy_server):
    canvas = ["The capital of France is", None, "."]
    first, *_, done = toy_server.generate(prompt=FRANCE, canvas=canvas)
    assert (first["canvas"], first["tokens"].count(None), done["text"]) == (canvas, 1, PARIS)


def test_a_canvas_without_masks_takes_no_pass(toy_server):
    done = toy_server.generate(prompt=FRANCE, canvas=["Paris"])[-1]
    assert (done["text"], done["usage"]["passes"], done["timing"]["tokens_per_second"]) == ("Paris", 0, 0)


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ({}, (64, 32, 16, 0, 0.9)),
        ({"mnt": "inf", "steps": "nan", "blk": "", "temp": "warm", "tau": "-inf"}, (64, 32, 16, 0, 0.9)),
        ({"mnt": "1", "steps": "-5", "blk": "0", "temp": "-1", "tau": "0"}, (16, 8, 8, 0, 0.5)),
        (
            {"mnt": "1e9", "steps": "999", "blk": "65", "temp": "101", "tau": "101"},
            (192, 129, 64, 1, 1),
        ),  # 128 steps, in three equal blocks
        ({"mnt": "50.9", "steps": " 9 ", "temp": "70", "tau": "85"}, (50, 12, 16, 0.7, 0.85)),  # 9, in four
    ],
)
def test_the_spaces_query_has_its_defaults_and_clamps(toy_server, query, expected):
    settings = get(toy_server, prompt=FRANCE, **query)[0]["settings"]
    assert (
        tuple(settings[name] for name in ("max_tokens", "steps", "block_size", "temperature", "threshold")) == expected
    )


@pytest.mark.parametrize("query", ["", "?prompt=", "?prompt=+%0A"])
def test_the_spaces_reply_to_an_empty_prompt(toy_server, query):
    response = toy_server.get(f"/api/generate{query}")
    assert (response.status_code, response.json()) == (400, {"error": "empty prompt"})


@pytest.mark.parametrize(
    ("change", "field", "words"),
    [
        ({"prompt": " "}, "prompt", "empty prompt"),
        ({"prompt": "France " * 5000}, "prompt", "the limit is"),
        ({"prompt": "x" * 500_000}, "prompt", "the limit is"),
        ({"prompt": None, "messages": user("hi") * 513}, "messages", "512"),
        ({"max_tokens": 100_000}, "max_tokens", "the limit is"),
        ({"max_tokens": True}, "max_tokens", "boolean"),
        ({"threshold": 90}, "threshold", "less than or equal to 1"),
        ({"mode": "ar"}, "mode", "It has: diffusion"),
        ({"canvas": [10**6]}, "canvas", "Token id"),
        ({"canvas": [1.5]}, "canvas", "canvas.0"),
        ({"mnt": 64}, "mnt", "unknown"),
    ],
)
def test_a_bad_request_names_its_field_and_takes_no_pass(toy_server, change, field, words):
    passes = toy_server.metric("lfm2_passes_total")
    response = toy_server.post("/api/generate", {"prompt": FRANCE} | change)
    assert (response.status_code, response.json()["field"]) == (400, field)
    assert words in response.json()["error"]
    assert toy_server.metric("lfm2_passes_total") == passes
