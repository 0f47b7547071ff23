"""The official client against the real server."""

import math

import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from tokenizers import Tokenizer

from tests.web.raw import user

FRANCE, PARIS = "What is the capital of France?", "The capital of France is Paris."
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


@pytest.fixture
def echo(scripted, client_of):
    return client_of(scripted)


def chat(client, content=FRANCE, **options):
    return client.chat.completions.create(**{"model": "any", "messages": user(content)} | options)


def deltas(chunks, index=0):
    choices = [choice for chunk in chunks for choice in chunk.choices if choice.index == index]
    return [choice.delta.content for choice in choices if choice.delta.content]


def test_any_model_name_finds_the_one_model(toy, toy_server):
    name = toy_server.get("/api/ready").json()["model"]
    assert [model.id for model in toy.models.list()] == [name]
    assert toy.models.retrieve("org/other").id == chat(toy, model="gpt-4o").model == name


def test_a_reply_has_openais_shape_and_true_usage(toy, toy_server):
    reply = ChatCompletion.model_validate(chat(toy).to_dict())
    [choice] = reply.choices
    assert (choice.message.content, choice.finish_reason, choice.logprobs) == (PARIS, "stop", None)
    prompt_tokens = toy_server.generate(prompt=FRANCE)[-1]["usage"]["prompt_tokens"]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (prompt_tokens, 7)
    assert reply.usage.total_tokens == prompt_tokens + 7


def test_the_clients_own_accumulator_rebuilds_the_reply(toy):
    with toy.chat.completions.stream(model="any", messages=user(FRANCE), logprobs=True, n=2) as stream:
        streamed = stream.get_final_completion()
    plain = chat(toy, logprobs=True).choices[0]
    assert [(choice.message.role, choice.message.content) for choice in streamed.choices] == [("assistant", PARIS)] * 2
    assert streamed.choices[1].logprobs.content == plain.logprobs.content


def test_text_is_sent_while_the_model_still_writes(echo, scripted):
    with chat(echo, "endless pace=0.05|abc", stream=True, max_tokens=512) as stream:
        assert next(chunk for chunk in stream if deltas([chunk])).choices[0].delta.content == "ab"
        assert scripted.metric("lfm2_busy") == 1


def test_usage_comes_last_and_only_when_asked(toy, toy_server):
    chunks = [ChatCompletionChunk.model_validate(chunk.to_dict()) for chunk in chat(toy, stream=True)]
    assert all(chunk.choices and not chunk.usage for chunk in chunks)
    *_, finish, usage = chat(toy, stream=True, stream_options={"include_usage": True})
    assert (finish.choices[0].finish_reason, finish.choices[0].delta.content) == ("stop", None)
    assert (usage.choices, usage.usage) == ([], chat(toy).usage)
    raw = toy_server.post("/v1/chat/completions", {"messages": user(FRANCE), "stream": True})
    assert raw.text.endswith("}\n\ndata: [DONE]\n\n")


@pytest.mark.parametrize(
    ("text", "stop", "expected"),
    [
        ("red, green, blue", "en, b", "red, gre"),
        ("Price: 5#", "##", "Price: 5#"),
        ("one two three", ["three", "", "two"], "one"),
        ("🦊 語 x", "語", "🦊"),
    ],
)
def test_a_stop_string_never_leaks_and_held_text_is_not_lost(echo, text, stop, expected):
    assert chat(echo, text, stop=stop).choices[0].message.content == expected
    assert "".join(deltas(chat(echo, text, stop=stop, stream=True))) == expected


def test_a_stop_string_cuts_inside_tokens_and_a_stop_token_ends_the_answer(toy, toy_folder):
    assert "".join(deltas(chat(toy, stop="tal of Fr", stream=True))) == "The capi"
    [paris] = Tokenizer.from_file(str(toy_folder / "tokenizer.json")).encode(" Paris", add_special_tokens=False).ids
    choice = chat(toy, extra_body={"stop_token_ids": [paris]}).choices[0]
    assert (choice.message.content, choice.finish_reason) == ("The capital of France is", "stop")


def test_every_part_and_role_reaches_the_prompt(echo):
    parts = [{"type": "text", "text": "Name a"}, {"type": "text", "text": "fruit"}]
    messages = [{"role": "developer", "content": "Be brief"}, {"role": "assistant", "content": None}, *user(parts)]
    assert chat(echo, messages=messages).choices[0].message.content == "Be brief\n\nName a\nfruit"


@pytest.mark.parametrize(
    ("options", "tokens"),
    [
        ({"max_completion_tokens": 5}, 5),
        ({"max_completion_tokens": 5, "max_tokens": 9}, 5),
        ({"max_tokens": 8192}, 512),
        ({"max_tokens": None, "temperature": None, "stop": None, "n": None, "extra_body": {"novel": 1}}, 96),
        ({"extra_body": {"steps": 32}}, 64),
        ({"messages": user("endless|" + "x" * 3992), "max_tokens": 512}, 200),
    ],
)
def test_the_length_is_honoured_and_capped(echo, options, tokens):
    reply = chat(echo, "endless|x", **options)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("x" * tokens, "length")
    assert reply.usage.completion_tokens == tokens


def test_choice_i_is_the_answer_of_seed_plus_i(causal):
    options = {"temperature": 1, "top_p": 0.95, "max_tokens": 8}
    together = chat(causal, n=3, seed=7, **options)
    apart = [chat(causal, seed=seed, **options) for seed in (7, 8, 9)]
    texts = [choice.message.content for choice in together.choices]
    assert texts == [reply.choices[0].message.content for reply in apart]
    assert len(set(texts)) == 3
    assert together.usage.prompt_tokens == apart[0].usage.prompt_tokens
    assert together.usage.completion_tokens == sum(reply.usage.completion_tokens for reply in apart)


@pytest.mark.parametrize("seed", [-(2**63), 2**64 - 1])
def test_the_extreme_seeds_work(causal, seed):
    assert len(chat(causal, n=2, seed=seed, temperature=1, max_tokens=2).choices) == 2


@pytest.mark.parametrize("mode", ["diffusion", "ar", "speculative"])
def test_in_every_mode_a_stream_joins_to_the_plain_reply(causal, mode):
    options = {"model": "any", "prompt": "Once", "max_tokens": 24, "logprobs": 2, "extra_body": {"mode": mode}}
    [plain] = Completion.model_validate(causal.completions.create(**options).to_dict()).choices
    chunks = [chunk.choices[0] for chunk in causal.completions.create(stream=True, **options)]
    assert plain.text
    assert ("".join(chunk.text for chunk in chunks), chunks[-1].finish_reason) == (plain.text, plain.finish_reason)
    for name, column in plain.logprobs.to_dict().items():
        assert [entry for chunk in chunks if chunk.logprobs for entry in getattr(chunk.logprobs, name)] == column


def test_logprobs_spell_the_answer_and_agree_with_the_frames(toy, toy_server):
    content = chat(toy, logprobs=True, top_logprobs=20, max_tokens=64).choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in content).decode().strip() == PARIS
    confidence = toy_server.generate(prompt=FRANCE, details=True)[-2]["confidence"]
    assert [math.exp(entry.logprob) for entry in content] == pytest.approx(confidence[:7], abs=1e-4)
    for entry in content:
        logprobs = [alternative.logprob for alternative in entry.top_logprobs]
        assert (len(logprobs), entry.top_logprobs[0].token) == (20, entry.token)
        assert logprobs == sorted(logprobs, reverse=True)
    assert chat(toy, logprobs=True).choices[0].logprobs.content[0].top_logprobs == []


def test_minus_infinity_is_floored(echo):
    assert (
        chat(echo, "a", logprobs=True, top_logprobs=2).choices[0].logprobs.content[0].top_logprobs[1].logprob == -9999
    )


@pytest.mark.parametrize(
    ("prompt", "texts"),
    [(" a ", [" a "] * 2), ([97, 98], ["ab"] * 2), (["a", "b"], [*"aabb"]), ([[97], [98]], [*"aabb"])],
)
def test_a_prompt_is_text_or_ids_or_a_list_of_them(echo, prompt, texts):
    reply = echo.completions.create(model="any", prompt=prompt, n=2)
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(texts))
    assert reply.usage.prompt_tokens == len("".join(texts)) / 2


def test_a_suffix_steers_the_middle(causal):
    def middle(suffix):
        reply = causal.completions.create(model="any", prompt="a", suffix=suffix, max_tokens=3, logprobs=0)
        assert 1 <= reply.usage.completion_tokens == len(reply.choices[0].logprobs.tokens) <= 3
        return reply.choices[0].text

    assert middle(" yes") == middle(" yes")
    assert len({middle(suffix) for suffix in (" yes", " no", ".", " Paris is", "\n\n1")}) > 1


def test_diffusing_replaces_the_text_and_reports_true_progress(echo):
    *frames, finish = chat(echo, "abc", stream=True, max_tokens=8, extra_body={"diffusing": True})
    assert deltas(frames) == ["░b░░░░░░", "ab░░░░░░", "ab░", "abc"]
    assert [frame.diffusion_meta["diffusion_progress"] for frame in frames] == [0.125, 0.25, 0.375, 1]
    assert {frame.choices[0].delta.role for frame in frames} == {"assistant"}
    assert (finish.choices[0].delta.to_dict(), finish.choices[0].finish_reason) == ({}, "stop")


def test_diffusing_shows_no_stop_string_or_end_marker(toy):
    texts = deltas(chat(toy, stop=" is", stream=True, extra_body={"diffusing": True}))
    assert texts[-1] == "The capital of France"
    assert not any(" is" in text or "Answer" in text for text in texts)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": user([{"type": "text", "text": "What is it?"}, IMAGE])}, "image_url"),
        ({"messages": [{"role": "critic", "content": "4"}]}, "messages.0.role"),
        ({"messages": []}, "at least 1"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": {"type": "function", "function": {"name": "f"}}}, "tool_choice"),
        ({"response_format": {"type": "json_schema", "json_schema": {}}}, "response_format"),
        ({"frequency_penalty": 2.5}, "frequency_penalty"),
        ({"presence_penalty": -3}, "presence_penalty"),
        ({"logit_bias": {"99999": 5}}, "Token id 99999"),
        ({"typical_p": 0.5, "temperature": 1}, "typical_p"),
        ({"echo": True}, "echo"),
        ({"max_tokens": 0}, "only with echo"),
        ({"continue_final_message": True}, "a last message of the assistant"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"top_logprobs": 21, "logprobs": True}, "20"),
        ({"n": 65}, "64"),
        ({"mode": "speculative"}, "It has: diffusion"),
    ],
)
def test_what_cannot_be_honoured_is_a_400_that_names_it(toy, fields, words):
    with pytest.raises(openai.BadRequestError) as refusal:
        chat(toy, stream=True, extra_body=fields)
    assert (refusal.value.param, refusal.value.type) == (next(iter(fields)), "invalid_request_error")
    assert words in refusal.value.body["message"]


def test_fields_that_change_nothing_are_accepted(toy):
    tools = [{"type": "function", "function": {"name": "f"}}]
    options = {"frequency_penalty": 0.0, "logit_bias": {}, "response_format": {"type": "text"}, "user": "u"}
    extra = {"top_k": 40, "repetition_penalty": 1.0, "vllm_xargs": {"other": 1}}
    assert chat(toy, tools=tools, tool_choice="none", extra_body=extra, **options).choices[0].message.content == PARIS


def test_every_choice_is_announced_in_order_before_any_text(toy):
    chunks = [chunk.choices[0] for chunk in chat(toy, n=12, stream=True)]
    assert [(one.index, one.delta.role) for one in chunks[:12]] == [(index, "assistant") for index in range(12)]
    assert not any(one.delta.role for one in chunks[12:])
