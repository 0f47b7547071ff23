"""Every field is honoured or refused by name: on each route, for each task, and on each kind of model."""

import pytest

from lfm2_diffusion import Request, load
from lfm2_diffusion.engine.job import Job
from lfm2_diffusion.models.model import HEAD
from lfm2_diffusion.web.openai.bodies import ChatBody, CompletionBody
from lfm2_diffusion.web.openai.unsupported import HARMLESS, NOT_IN_CHAT, NOT_IN_COMPLETIONS, NOT_IN_RESPONSES
from tests import causal_checkpoints, open_checkpoints
from tests.checkpoints import edit_tensors
from tests.web.raw import user

PROMPT = "Tell me of the sea."
ROUTES = {
    "/api/generate": {"prompt": PROMPT},
    "/v1/chat/completions": {"messages": user(PROMPT)},
    "/v1/completions": {"prompt": PROMPT},
    "/v1/responses": {"input": PROMPT},
}
TASKS = {
    "text": {"max_tokens": 12},
    "grammar": {"max_tokens": 12, "structured_outputs": {"regex": "[a-z ]{40,}"}},
    "labels": {"structured_outputs": {"choice": [f"{letter} {letter}" for letter in "abcdefgh"]}},
    "gaps": {"canvas": ["It is ", {"min_tokens": 3, "max_tokens": 4}, " today."]},
    "suffix": {"max_tokens": 4, "suffix": " today."},
}
SEEDS = range(4)
# A value that must change what is written, or how likely it was.
STEERING = {
    "temperature": 0,
    "top_p": 0,
    "top_k": 1,
    "min_p": 1,
    "repetition_penalty": 50,
    "repeat_penalty": 50,
    "frequency_penalty": -2,
    "presence_penalty": -2,
    "logit_bias": dict.fromkeys(map(str, range(300, 500)), 9),
    "seed": 99,
}
# One that the plan must show, by a function of the plan.
PLANNED = {
    "min_tokens": (2, lambda plan: plan.stopping.min_tokens == 2),
    "ignore_eos": (True, lambda plan: not plan.stopping.ids),
    "stop": (["sea"], lambda plan: "sea" in plan.stopping.stops),
    "stop_token_ids": ([300], lambda plan: 300 in plan.stopping.ids),
    "tolerance": (0.5, lambda plan: plan.denoising.tolerance == 0.5),
    "threshold": (0.5, lambda plan: plan.denoising.threshold == 0.5),
    "block_size": (3, lambda plan: plan.denoising.block_size == 3),
    "steps": (77, lambda plan: 77 <= plan.denoising.steps <= 80),
    "order": ("margin", lambda plan: plan.denoising.order == "margin"),
    "mode": ("speculative", lambda plan: plan.denoising.mode == "speculative"),
    "cache": ("none", lambda plan: plan.denoising.cache == "none"),
    "cache_salt": ("ours", lambda plan: plan.prompt.cache_salt == "ours"),
    "closed": (True, lambda plan: plan.prompt.tail_ids),
    "logprob_token_ids": ([300], lambda plan: plan.sampling.logprob_token_ids == (300,)),
    "vllm_xargs": ({"diffusion_maxsteps": 2}, lambda plan: False),
}
# They say what is asked or how the reply looks, and have tests of their own.
ELSEWHERE = {
    *("prompt", "messages", "canvas", "template", "suffix", "response_format", "structured_outputs", "show_schema"),
    *("tools", "tool_choice", "continue_final_message", "chat_template_kwargs", "add_special_tokens", "prediction"),
    *("max_tokens", "max_completion_tokens", "n", "grow", "model", "stream", "stream_options", "diffusing", "echo"),
    *("details", "delta", "logprobs", "top_logprobs", "return_tokens_as_token_ids", "loop_penalty"),
    *("reasoning_effort", "noise", "plain", "remask"),
}
NEUTRAL = {"top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0}
NEUTRAL |= {"logit_bias": {}, "min_tokens": 0, "ignore_eos": False, "stop": [], "tolerance": 0, "details": False}
NEUTRAL |= {
    "loop_penalty": 0,
    "continue_final_message": False,
    "response_format": {"type": "text"},
    "grow": False,
    "delta": False,
}
NEUTRAL_IN_V1 = {
    name: values[0] if values else None
    for name, values in (HARMLESS | NOT_IN_CHAT | NOT_IN_COMPLETIONS | NOT_IN_RESPONSES).items()
    if name not in ("messages", "suffix", "logprobs")
} | {"stop_token_ids": [], "tools": [], "best_of": 1, "typical_p": 1}


@pytest.fixture(scope="module", params=["causal", "full attention", "block-causal", "no denoiser"])
def engine(request, causal_engine, tmp_path_factory):
    """Random weights, so that no choice is a foregone one."""
    if request.param == "causal":
        return causal_engine
    if request.param == "no denoiser":
        causal_checkpoints.write(folder := tmp_path_factory.mktemp("fields") / "qwen3", "qwen3")
        edit_tensors(folder, lambda tensors: tensors | {HEAD: tensors[HEAD] / 4})  # its guesses are too sure
        return load(folder, threads=1)
    name = "mdlm" if request.param == "full attention" else "bd3lm"
    open_checkpoints.write(folder := tmp_path_factory.mktemp("fields") / name, name)
    return load(folder, threads=1)


@pytest.fixture
def ask(app_of, engine, monkeypatch):
    """The plan and what was written, or the refusal's text."""
    client, ended, count = app_of(engine).test_client(), [], Job.count

    def note(job, frame):
        ended.append((job.plans[0], (frame.ids, frame.samples, frame.result)))
        count(job, frame)

    def ask(route, fields):
        with client.post(route, json=ROUTES[route] | {"temperature": 2, "seed": 0} | fields) as reply:
            assert reply.status_code in (200, 400) and "internal" not in reply.text
            return ended[-1] if reply.status_code == 200 else reply.text

    monkeypatch.setattr(Job, "count", note)
    return ask


def cases():
    return [(route, task) for route in ROUTES for task in TASKS if task != "suffix" or route == "/v1/completions"]


def refusals(engine, route, task):
    """The fields of the walk that cannot be honoured there."""
    modes, is_shaped, has_gaps = engine.config.scheme.modes, task in ("grammar", "labels"), task in ("gaps", "suffix")
    causes = {
        ("vllm_xargs",): True,  # its key is misspelt
        ("repeat_penalty", "stop_token_ids", "logprob_token_ids"): route == "/api/generate",
        ("logprob_token_ids",): True,  # it needs logprobs
        ("stop", "stop_token_ids", "closed"): is_shaped,
        ("min_tokens", "ignore_eos"): is_shaped or has_gaps,
        ("tolerance", "mode"): "ar" not in modes,
        ("mode",): has_gaps and "diffusion" in modes,
        ("tolerance", "threshold", "block_size", "order"): "diffusion" not in modes,
    }
    return {name for names, holds in causes.items() if holds for name in names}


def test_no_field_is_left_out_of_this_walk():
    known = {*Request.model_fields, *ChatBody.model_fields, *CompletionBody.model_fields}
    assert known == {*STEERING, *PLANNED, *ELSEWHERE}


@pytest.mark.parametrize(("route", "task"), cases())
def test_a_chosen_value_is_honoured_or_refused_by_name(ask, engine, route, task):
    usual, refused = [ask(route, TASKS[task] | {"seed": seed})[1] for seed in SEEDS], refusals(engine, route, task)
    for name, value in STEERING.items():
        replies = (ask(route, TASKS[task] | {"seed": seed, name: value}) for seed in SEEDS)
        if name in refused:
            assert name in next(replies), name
        else:
            assert any(
                not isinstance(reply, str) and reply[1] != plain for reply, plain in zip(replies, usual, strict=True)
            ), name
    for name, (value, shows) in PLANNED.items():
        reply = ask(route, TASKS[task] | {name: value})
        assert isinstance(reply, str) == (name in refused), name
        assert name in reply if name in refused else shows(reply[0]), name


@pytest.mark.parametrize(("route", "task"), cases())
def test_a_neutral_value_is_never_refused_and_changes_nothing(ask, engine, route, task):
    usual = TASKS[task] | {"mode": engine.config.scheme.modes[0], "grow": False}
    assert ask(route, NEUTRAL | (NEUTRAL_IN_V1 if "v1" in route else {}) | usual)[1] == ask(route, usual)[1]


@pytest.mark.parametrize(
    ("route", "fields", "name"),
    [
        ("/v1/responses", {"bad_words": ["Paris"]}, "bad_words"),
        ("/v1/responses", {"top_logprobs": 2}, "top_logprobs"),
        ("/v1/responses", {"include": ["message.output_text.logprobs"]}, "include"),
        ("/v1/responses", {"n": 2}, '"n"'),
        ("/v1/chat/completions", {"suffix": "."}, "suffix"),
        ("/v1/chat/completions", {"details": True}, "details"),
        ("/v1/completions", {"tool_choice": "required"}, "tool_choice"),
    ],
)
def test_a_field_of_another_route_is_refused_by_name(ask, route, fields, name):
    assert name in ask(route, fields)


def test_spans_are_honoured_or_refused_and_bounded(ask, engine):
    def spanned(edges, length=600):
        read = {"diffusion_canvas_length": 1, "diffusion_read_only": True, "djev_bidir": edges}
        return ask("/v1/completions", {"prompt": [300 + at % 9 for at in range(length)], "vllm_xargs": read})

    assert "at most 512 items" in spanned([0, 1] * 257)
    if "diffusion" not in engine.config.scheme.modes:
        assert "lfm2-diffusion convert" in spanned([0, 2])
    elif "ar" in engine.config.scheme.modes:
        assert spanned([0, 256, 256, 512])[1] != spanned([])[1]
        assert "has 300 tokens; the limit is 256" in spanned([100, 300, 0, 200])
    elif engine.config.scheme.lookahead == "block":
        assert "djev_bidir" in spanned([0, 2])
    else:
        assert spanned([0, 600])[1] == spanned([])[1]


def test_a_response_takes_a_chat_completions_options(ask):
    fields = {
        "prediction": {"type": "content", "content": "The sea"},
        "chat_template_kwargs": {"enable_thinking": True},
    }
    chat, response = (ask(route, fields | TASKS["text"])[0] for route in ("/v1/chat/completions", "/v1/responses"))
    assert response.denoising.prediction_ids == chat.denoising.prediction_ids != ()
    assert response.prompt.ids == chat.prompt.ids
