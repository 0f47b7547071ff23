"""Which mode writes a request that names none."""

from dataclasses import replace

import pytest

from lfm2_diffusion import Request
from lfm2_diffusion.web.openai.bodies import ChatBody

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8}


@pytest.mark.parametrize(
    ("fields", "mode"),
    [
        ({}, "diffusion"),
        ({"prediction": "Hello"}, "speculative"),
        ({"structured_outputs": {"regex": "[ab]+"}}, "speculative"),
        ({"prediction": "Hello", "threshold": 0.5}, "diffusion"),
        ({"mode": "ar"}, "ar"),
    ],
)
def test_the_stream_of_steps_denoises(causal_server, fields, mode):
    assert causal_server.generate(**CHAT, **fields)[0]["settings"]["mode"] == mode


def test_the_page_and_the_spaces_query_denoise(causal_server):
    assert causal_server.get("/api/ready").json()["defaults"]["mode"] == "diffusion"
    assert '"mode":"diffusion"' in causal_server.get("/api/generate?prompt=Hi&mnt=16").text


@pytest.mark.parametrize(
    ("fields", "mode"),
    [
        ({}, "speculative"),
        ({"stream": True, "block_size": 4, "steps": None}, "speculative"),
        ({"stream": True, "diffusing": True}, "diffusion"),
        *(({name: 1}, "diffusion") for name in ("steps", "threshold", "tolerance")),
        ({"order": "margin"}, "diffusion"),
        ({"steps": 4, "mode": "speculative"}, "speculative"),
    ],
)
def test_openai_clients_get_speculation_unless_they_ask_for_denoising(causal_engine, toy_engine, fields, mode):
    assert ChatBody(**CHAT, **fields).plans(causal_engine)[0].denoising.mode == mode
    assert ChatBody(**CHAT).plans(toy_engine)[0].denoising.mode == "diffusion"


def test_in_python_generate_denoises_and_answer_writes_the_text_of_ar(causal_engine):
    request = Request(prompt="Hi", max_tokens=24)
    denoised, plain = (causal_engine.answer(request.model_copy(update={"mode": mode})) for mode in ("diffusion", "ar"))
    assert [*causal_engine.generate(request)][-1].ids == denoised.ids != plain.ids
    assert causal_engine.answer(request).ids == next(causal_engine.answer_all([request])).ids == plain.ids


@pytest.mark.parametrize("shows_canvas", [True, False])
def test_the_servers_own_default_wins(causal_engine, shows_canvas):
    planner = replace(causal_engine.planner, default_mode="ar")
    assert planner.plan(Request(prompt="Hi", steps=4), shows_canvas=shows_canvas).denoising.mode == "ar"
