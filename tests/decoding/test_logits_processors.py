"""Penalties, biases and lengths, and that a run can be repeated from its first frame."""

import json
from secrets import token_hex

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import MinPLogitsWarper, RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from lfm2_diffusion import Request
from lfm2_diffusion.backends.passes import Penalties, Sampling
from lfm2_diffusion.backends.sampler import sample_tokens
from lfm2_diffusion.decoding.distributions import Distributions
from lfm2_diffusion.web.lines import ECHOED, first_line, frame_line
from tests.decoding.scripted import play

STEERING = st.fixed_dictionaries(
    {},
    optional={
        "temperature": st.just(0.8),
        "top_k": st.integers(1, 9),
        "min_p": st.just(0.2),
        "repetition_penalty": st.sampled_from([0.3, 1.5]),
        "frequency_penalty": st.sampled_from([-1.0, 1.0]),
        "presence_penalty": st.sampled_from([-2.0, 1.0]),
        "logit_bias": st.just({300: 4.0, 11: 5.0}),
        "min_tokens": st.integers(0, 30),
    },
)
TASKS = st.sampled_from(
    [
        {},
        {"canvas": ["Bees are", None, None]},
        {"canvas": [None, " is", None], "max_tokens": 20},
        {"canvas": ["A", {}, "."], "min_tokens": 0},
        {"template": "The ___ is", "min_tokens": 0},
        {"max_tokens": 80, "grow": True, "stop": "e"},
        {"max_tokens": 20, "steps": 19, "order": "random"},
        {"max_tokens": 30, "steps": 1, "block_size": 7, "order": "entropy"},
        {"structured_outputs": {"regex": "[a-z]{5}"}, "min_tokens": 0},
        {"structured_outputs": {"choice": ["a", "b c"]}, "min_tokens": 0},
        {"prompt": None, "messages": [{"role": "assistant", "content": "It is "}], "continue_final_message": True},
    ]
)


def test_the_reference_rules_are_those_of_transformers():
    logits, seen = (
        torch.randn(1, 50, generator=torch.Generator().manual_seed(0)) * 2,
        torch.tensor([[*range(0, 50, 3)]]),
    )
    expected = RepetitionPenaltyLogitsProcessor(1.6)(seen, logits.clone())
    for rule in (MinPLogitsWarper(0.05), TopKLogitsWarper(8), TopPLogitsWarper(0.8)):
        expected = rule(seen, expected)
    cuts = [(cut + 0.5) / 1000 for cut in range(1000)]
    sampling = Sampling(1.0, 0.8, cuts, top_k=8, min_p=0.05, penalties=Penalties((), 1.6, prompt_ids=seen[0].tolist()))
    drawn = torch.tensor([one.id for one in sample_tokens(logits.expand(1000, -1), sampling)]).bincount(minlength=50)
    torch.testing.assert_close(drawn / 1000, expected[0].softmax(-1), atol=0.002, rtol=0)


@pytest.mark.parametrize(
    "penalties", [Penalties([(5, 2.0)], 1.7, 0.6, -0.4, range(20), [5, 5, 30]), Penalties([(7, -9.0)])]
)
def test_a_gap_is_penalised_as_any_token_is(penalties):
    logits = torch.randn(1, 50, generator=torch.Generator().manual_seed(0))
    [expected] = sample_tokens(logits, Sampling(top_logprobs=50, penalties=penalties))
    found = Distributions(logits.numpy(), penalties).logprobs[0].tolist()
    assert dict(enumerate(found)) == pytest.approx(dict(expected.alternatives), abs=1e-5)


@pytest.mark.parametrize("fields", [{"structured_outputs": {"choice": ["Paris", "Rome"]}}, {"template": "It is ___."}])
def test_a_bias_rules_a_word_out_of_labels_and_gaps(toy_engine, causal_engine, fields):
    for engine in (toy_engine, causal_engine):
        plain = engine.answer(Request(prompt="What is the capital of France?", **fields))
        written = plain.ids[engine.plan(Request(prompt="Hi", **fields)).canvas.index(None)]
        biased = engine.answer(Request(prompt="What is the capital of France?", logit_bias={written: -100}, **fields))
        assert biased.text != plain.text


@pytest.mark.parametrize(
    ("penalty", "repeats"),
    [({}, 6), ({"frequency_penalty": 0.6}, 3), ({"presence_penalty": 1}, 6), ({"presence_penalty": 2}, 1)],
)
def test_frequency_counts_each_use_and_presence_one(causal_engine, penalty, repeats):
    script = [{400: 20.0, 401 + slot: 18.5} for slot in range(6)]
    assert play(causal_engine, script, mode="ar", max_tokens=6, **penalty)[0][-1].ids.count(400) == repeats


@settings(max_examples=40)
@given(STEERING, st.integers(0, 9))
def test_speculation_still_equals_ar(causal_engine, steering, seed):
    fields = {"prompt": "a b a b a b", "max_tokens": 32, "seed": seed} | steering
    plain = causal_engine.answer(Request(**fields, mode="ar"))
    assert causal_engine.answer(Request(**fields, mode="speculative", prediction=plain.text)).ids == plain.ids
    assert plain.completion_tokens >= steering.get("min_tokens", 0)


@settings(max_examples=60)
@given(TASKS, STEERING, st.booleans())
def test_frame_0_sent_back_gives_the_same_frames(toy_engine, causal_engine, task, steering, causal):
    engine, request = (
        causal_engine if causal else toy_engine,
        Request(**{"prompt": "What do bees do?"} | steering | task),
    )
    plan = engine.plan(request)
    first = json.loads(json.dumps(first_line(frame_line(engine.first_frame(plan), False, str), engine, request, plan)))
    again = engine.plan(
        Request(**first["settings"], **{name: first[name] for name in first.keys() & {"messages", "seed", *ECHOED}})
    )
    assert again.settings == plan.settings  # each run has a new salt, as a cached prior saves passes
    assert [(one.ids, one.confidence) for one in engine.run(again.with_salt(token_hex()))] == [
        (one.ids, one.confidence) for one in engine.run(plan.with_salt(token_hex()))
    ]


def test_a_seed_of_minus_one_is_drawn_and_frames_tell_it(toy_engine):
    seeds = [toy_engine.answer(Request(prompt="Hi", seed=-1)).seed for _ in range(3)]
    assert len(set(seeds)) == 3 and min(seeds) >= 0
