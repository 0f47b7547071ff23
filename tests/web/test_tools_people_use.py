"""What chat front ends, agent libraries, benchmarks and harnesses send."""

import gzip
import json

import openai
import pytest
import requests
import torch
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter
from transformers import AutoTokenizer

from tests.models.test_nemotron import ministral
from tests.serving import serve
from tests.web.raw import user

FRANCE, PARIS = "What is the capital of France?", "The capital of France is Paris."
TOOL = {
    "type": "function",
    "name": "mark",
    "parameters": {"properties": {"ok": {"const": True}}, "required": ["ok"], "additionalProperties": False},
}


class Verdict(BaseModel):
    known: bool


def said(client, messages=None, **fields):
    return client.chat.completions.create(model="any", messages=messages or user(FRANCE), extra_body=fields)


def test_a_response_has_openais_shape_and_takes_its_own_output_back(toy):
    first = Response.model_validate(
        toy.responses.with_raw_response.create(model="any", input="My name is Ada.").http_response.json()
    )
    assert (first.output_text, first.status) == ("Hello, Ada!", "completed")
    history = [*user("My name is Ada."), *first.output, *user([{"type": "input_text", "text": "What is my name?"}])]
    assert toy.responses.create(model="any", input=history).output_text == "Your name is Ada."
    cut = toy.responses.create(model="any", input=FRANCE, max_output_tokens=2)
    assert (cut.status, cut.incomplete_details.reason, cut.usage.output_tokens) == (
        "incomplete",
        "max_output_tokens",
        2,
    )
    assert isinstance(toy.responses.parse(model="any", input="Hi", text_format=Verdict).output_parsed, Verdict)


@pytest.mark.parametrize("forced", [False, True])
def test_a_streamed_response_adds_up(toy, toy_server, forced):
    fields = {"model": "any", "input": FRANCE, "tools": [TOOL], "tool_choice": "required" if forced else "none"}
    with toy.responses.stream(**fields) as stream:
        deltas = "".join(event.delta for event in stream if event.type.endswith(".delta"))
        [item] = stream.get_final_response().output
    assert (item.name, item.arguments) == ("mark", deltas) if forced else item.content[0].text == deltas
    assert deltas == ('{"ok": true}' if forced else PARIS)

    lines = toy_server.post("/v1/responses", fields | {"stream": True}).text.splitlines()
    events = [TypeAdapter(ResponseStreamEvent).validate_json(line[6:]) for line in lines if line.startswith("data: ")]
    assert [event.sequence_number for event in events] == list(range(len(events)))


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"input": user([{"type": "input_image", "image_url": "data:,"}])}, "input"),
        ({"input": " "}, "input"),
        ({"text": {"format": {"type": "xml"}}}, "text"),
    ],
)
def test_a_response_that_cannot_be_made_names_its_field(toy, fields, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        toy.responses.create(**{"model": "any", "input": "Hi"} | fields)
    assert refusal.value.param == param


def test_another_route_of_openais_says_which_there_are(toy):
    with pytest.raises(openai.NotFoundError, match="it has /v1/chat/completions"):
        toy.embeddings.create(model="any", input="Hi")


def test_a_front_ends_defaults_are_taken_and_a_bias_steers(toy, toy_server):
    usual = {"temperature": 0.3, "top_k": 40, "min_p": 0.05, "repeat_penalty": 1.01, "seed": -1}
    assert said(toy, **usual).choices[0].message.content == PARIS
    [paris] = toy_server.post("/tokenize", {"prompt": " Paris", "add_special_tokens": False}).json()["tokens"]
    assert "Paris" not in said(toy, logit_bias={paris: -100}).choices[0].message.content


def test_words_in_the_models_mouth(toy, causal_server, causal_folder):
    messages = [*user(FRANCE), {"role": "assistant", "content": "The capital of"}]
    reply = said(toy, messages, continue_final_message=True, add_generation_prompt=False)
    assert reply.choices[0].message.content == " France is Paris."
    expected = AutoTokenizer.from_pretrained(causal_folder).apply_chat_template(messages, continue_final_message=True)
    ours = causal_server.post("/tokenize", {"messages": messages, "continue_final_message": True})
    assert ours.json()["tokens"] == expected.input_ids


def test_a_canvas_and_a_template_are_honoured_and_watching_changes_nothing(toy):
    assert (
        said(toy, canvas=["The capital of", None, " is Rome."]).choices[0].message.content
        == "The capital of Italy is Rome."
    )
    gaps = said(toy, template="The ___ of France is ___.", logprobs=True).choices[0]
    assert "".join(entry.token for entry in gaps.logprobs.content) == gaps.message.content == PARIS
    long = {"canvas": [None] * 20 + [" Rome"], "logprobs": True}
    watched = said(toy, **long, logprob_token_ids=[300, 301]).choices[0]
    assert watched.message.content == said(toy, **long).choices[0].message.content
    assert all(len(entry.top_logprobs) <= 3 for entry in watched.logprobs.content)


@pytest.mark.parametrize("server", ["toy", "causal"])
def test_a_benchmark_gets_exactly_its_tokens(request, server):
    client = request.getfixturevalue(server)
    [model] = client.models.list()
    assert model.root == model.id and model.max_model_len > 1000
    reply = said(client, ignore_eos=True, max_tokens=40, logit_bias={7: 100, 11: 100})
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (40, "length")
    assert said(client, min_tokens=20, max_tokens=40).usage.completion_tokens >= 20


def test_a_raw_prompt_owns_its_format(causal, causal_server, causal_folder):
    text, reference = "<|im_start|>user\nHi 🦊<|im_end|>\n", AutoTokenizer.from_pretrained(causal_folder)
    for start in (True, False):
        expected = reference.encode(text, add_special_tokens=start)
        reply = causal.completions.create(
            model="any", prompt=text, max_tokens=1, extra_body={"add_special_tokens": start}
        )
        found = causal_server.post("/tokenize", {"prompt": text, "add_special_tokens": start}).json()
        assert found["tokens"] == expected and reply.usage.prompt_tokens == found["count"]
    assert causal_server.post("/detokenize", {"tokens": expected}).json() == {"prompt": text}
    assert causal_server.post("/detokenize", {"tokens": [10**9]}).json()["field"] == "tokens"


def test_offsets_are_into_the_text_and_an_indent_stays(toy):
    fields = {"canvas": ["    a 🦊 語\n b", None]}
    [choice] = toy.completions.create(model="any", prompt="Code:", logprobs=0, extra_body=fields).choices
    assert choice.text.startswith("    a 🦊 語\n b")
    pairs = list(zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True))
    assert any("\\x" in token for token, _ in pairs)
    assert all(choice.text.startswith(token, at) for token, at in pairs if "\\x" not in token)


@pytest.mark.parametrize("length", [0, 2])
def test_echo_scores_the_prompt_as_transformers_does(causal_folder, client_of, length):
    tokenizer = AutoTokenizer.from_pretrained(causal_folder)
    prompt = f"The capital of France is {tokenizer.decode([100])}. " * 8  # the mask, which is never chosen
    ids = tokenizer.encode(prompt)
    logits = ministral(causal_folder)(torch.tensor([ids])).logits[0, :-1]
    expected = logits.log_softmax(-1)[range(len(ids) - 1), ids[1:]].tolist()
    fields = {"model": "any", "prompt": prompt, "echo": True, "logprobs": 1, "max_tokens": length}
    with serve(causal_folder, backend="float", threads=1) as server:
        reply = client_of(server).completions.create(**fields)
        chunks = [chunk.choices[0] for chunk in client_of(server).completions.create(**fields, stream=True)]
    [choice] = reply.choices
    found = choice.logprobs.token_logprobs
    assert len(ids) > 48 and 100 in ids and len(found) == len(ids) + length == reply.usage.total_tokens
    assert found[0] is None and found[1 : len(ids)] == pytest.approx(expected, abs=1e-3)
    assert choice.text.startswith(prompt) and choice.text == "".join(chunk.text for chunk in chunks)
    assert [at for one in chunks if one.logprobs for at in one.logprobs.text_offset] == choice.logprobs.text_offset


def test_a_suppressed_id_is_scored_by_the_native_kernels_too(causal):
    [choice] = causal.completions.create(model="", prompt=[300, 100, 301], echo=True, logprobs=0, max_tokens=0).choices
    assert choice.logprobs.token_logprobs[1] > -50


def test_echo_scores_the_prompt_of_an_answer_that_needs_no_pass(causal):
    def create(**options):
        return causal.completions.create(model="", prompt="Two plus two is", echo=True, logprobs=1, **options).choices[
            0
        ]

    alone, forced = create(max_tokens=0), create(extra_body={"structured_outputs": {"regex": " four"}})
    assert forced.text == "Two plus two is four"
    assert forced.logprobs.token_logprobs[: len(alone.logprobs.tokens)] == alone.logprobs.token_logprobs


@pytest.mark.parametrize("words", [5000, 50_000])
def test_a_chat_that_is_too_long_has_openais_code(toy, toy_server, words):
    with pytest.raises(openai.BadRequestError) as refusal:
        toy.chat.completions.create(model="", messages=[{"role": "user", "content": "word " * words}])
    assert refusal.value.code == "context_length_exceeded"
    assert toy_server.post("/api/generate", {"prompt": "word " * words}).json()["code"] == "invalid_request"


def test_an_earlier_refusal_is_that_turns_text(toy, toy_server):
    def tokens(**turn):
        messages = [
            {"role": "user", "content": "Hi"},
            {"role": "assistant", **turn},
            {"role": "user", "content": "Why?"},
        ]
        return messages, toy_server.post("/tokenize", {"messages": messages}).json()["tokens"]

    messages, ids = tokens(content=[{"type": "refusal", "refusal": "No."}])
    assert ids == tokens(refusal="No.")[1] == tokens(content="No.")[1]
    assert toy.responses.create(model="", input=messages).usage.input_tokens == len(ids)


@pytest.mark.parametrize("allowed", ["one", "two"])
def test_only_an_allowed_tool_is_called(toy, allowed):
    flat = [{"type": "function", "name": name} for name in ("one", "two")]
    nested = [{"type": "function", "function": {"name": name}} for name in ("one", "two")]
    choice = {"mode": "required", "tools": [tool for tool in nested if tool["function"]["name"] == allowed]}
    [call] = (
        said(toy, tools=nested, tool_choice={"type": "allowed_tools", "allowed_tools": choice})
        .choices[0]
        .message.tool_calls
    )
    choice = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": allowed}]}
    [item] = toy.responses.create(model="", input="Hi", tools=flat, tool_choice=choice).output
    assert call.function.name == item.name == allowed


def test_echo_without_a_causal_mode_gives_text_alone(toy):
    assert toy.completions.create(model="any", prompt="Hi", echo=True, max_tokens=0).choices[0].text == "Hi"
    with pytest.raises(openai.BadRequestError, match="mode ar"):
        toy.completions.create(model="any", prompt="Hi", echo=True, logprobs=1)


def test_gzip_and_an_unknown_key_in_a_message_are_named(toy_server):
    packed = gzip.compress(json.dumps({"prompt": "Hi"}).encode())
    for headers in ({"Content-Encoding": "gzip"}, {}):
        assert "gzip" in requests.post(f"{toy_server.url}/api/generate", packed, headers=headers).json()["error"]
    reply = toy_server.post("/api/generate", {"messages": [{"role": "user", "content": "Hi", "contnet": "?"}]})
    assert reply.json()["error"].startswith("messages.0.contnet: This field is unknown")


def test_the_key_may_come_beside_a_proxys_own(toy_folder):
    with serve(toy_folder, api_key="ours", threads=1) as server:
        for key, status in [("ours", 200), ("other", 401)]:
            headers = {"Authorization": "Bearer theirs", "X-API-Key": key}
            assert server.post("/tokenize", {"prompt": "Hi"}, headers=headers).status_code == status
