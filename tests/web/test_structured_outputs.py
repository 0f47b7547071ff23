"""Structured outputs through real clients. The weights are random, so every valid one is the grammar's work."""

import json
from typing import Literal

import instructor
import openai
import pytest
from pydantic import BaseModel, ConfigDict, Field

from lfm2_diffusion.web.openai.bodies import CompletionBody
from tests.web.raw import user


class Pet(BaseModel):
    model_config = ConfigDict(extra="forbid")

    kind: Literal["cat", "dog"]
    name: str = Field(max_length=6)


class Owner(BaseModel):
    model_config = ConfigDict(extra="forbid")

    age: int = Field(ge=0, le=120)
    pet: Pet | None


TOOLS = [openai.pydantic_function_tool(Pet), openai.pydantic_function_tool(Owner)]
ASK = {"model": "any", "messages": user("Ann, 30, has a cat called Tom.")}


@pytest.fixture(params=["toy_server", "causal_server"])
def server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def client(server, client_of):
    return client_of(server)


def test_parse_gives_the_model_streamed_or_not(client):
    parsed = client.chat.completions.parse(**ASK, response_format=Owner).choices[0].message.parsed
    assert isinstance(parsed, Owner)
    with client.chat.completions.stream(**ASK, response_format=Owner) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == parsed
    with pytest.raises(openai.LengthFinishReasonError):
        client.chat.completions.parse(**ASK, response_format=Owner, max_tokens=3)


def test_instructor_gets_its_model(client):
    assert isinstance(instructor.from_openai(client).create(**ASK, response_model=Owner, max_retries=1), Owner)


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "Owner"}}])
def test_a_forced_tool_is_called_streamed_or_not_and_its_result_is_read(client, choice):
    [reply] = client.chat.completions.parse(**ASK, tools=TOOLS, tool_choice=choice).choices
    [call] = reply.message.tool_calls
    assert (reply.finish_reason, reply.message.content) == ("tool_calls", None)
    assert type(call.function.parsed_arguments).__name__ == call.function.name
    assert choice == "required" or call.function.name == "Owner"
    with client.chat.completions.stream(**ASK, tools=TOOLS, tool_choice=choice) as stream:
        [streamed] = stream.get_final_completion().choices[0].message.tool_calls
    assert streamed.function.to_dict() == call.function.to_dict() and streamed.id != call.id

    def prompt_tokens(result):
        later = [reply.message, {"role": "tool", "tool_call_id": call.id, "content": result}]
        return client.chat.completions.create(
            model="", messages=ASK["messages"] + later, max_tokens=1
        ).usage.prompt_tokens

    assert prompt_tokens("a a a") == prompt_tokens("a") + 2


def test_a_tool_without_parameters_gets_none(client):
    tools = [{"type": "function", "function": {"name": "ping"}}]
    [call] = client.chat.completions.create(**ASK, tools=tools, tool_choice="required").choices[0].message.tool_calls
    assert (call.function.name, call.function.arguments) == ("ping", "{}")


def test_a_call_that_breaks_its_parameters_says_length(client):
    def reason(count):
        flags = {"type": "array", "items": {"const": 1}, "minItems": count, "maxItems": count, "uniqueItems": True}
        parameters = {"properties": {"flags": flags}, "required": ["flags"], "additionalProperties": False}
        tools = [{"type": "function", "function": {"name": "set", "parameters": parameters}}]
        return client.chat.completions.create(**ASK, tools=tools, tool_choice="required").choices[0].finish_reason

    assert (reason(1), reason(2)) == ("tool_calls", "length")


def test_a_limit_within_an_answer_is_the_callers_error(client):
    shape = {"structured_outputs": {"grammar": "start: /[ab]/ /[de]/ " + '"c"? ' * 2100}}
    with pytest.raises(openai.BadRequestError, match="limit of the parser"):
        client.chat.completions.create(**ASK, extra_body=shape)
    with pytest.raises(openai.APIError, match="limit of the parser"):
        list(client.chat.completions.create(**ASK, extra_body=shape, stream=True))


def test_the_prompts_of_one_request_share_their_grammars_and_two_requests_do_not(toy_engine):
    body = CompletionBody(prompt=["a", "b", "c"], canvas=["x ", {"regex": "[ab]+"}, " y ", {"regex": "[cd]"}, "."] * 4)
    one, other = body.plans(toy_engine), body.plans(toy_engine)
    assert len({gap.grammar for plan in one for gap in plan.task.gaps}) == 2
    assert len({gap.grammar for plan in one + other for gap in plan.task.gaps}) == 4


def test_scores_are_on_every_route(server, client):
    shape = {"structured_outputs": {"choice": ["a cat", "a dog"]}}
    done = server.generate(messages=ASK["messages"], **shape)[-1]
    [reply] = client.chat.completions.create(**ASK, extra_body=shape).choices
    *_, last = client.chat.completions.create(**ASK, extra_body=shape, stream=True)
    assert done["scores"] == reply.scores == last.choices[0].scores and reply.message.content == done["text"]
    assert client.completions.create(model="", prompt="It is", extra_body=shape).choices[0].text in done["scores"]


@pytest.mark.parametrize(
    "fields",
    [
        {
            "prompt": "Hi",
            "response_format": {"type": "json_schema", "json_schema": {"schema": Pet.model_json_schema()}},
        },
        {"prompt": "Hi", "structured_outputs": {"json": json.dumps(Pet.model_json_schema())}, "show_schema": False},
        {"template": "A ___ and ___."},
        {"canvas": ["A ", {}, " and ", {"choice": ["b", "c"], "min_tokens": 0}]},
    ],
)
def test_frame_0_has_what_repeats_a_structured_answer(server, fields):
    first, *_, done = server.generate(**fields, temperature=1)
    names = first.keys() & {"messages", "seed", *fields}
    again = server.generate(**first["settings"], **{name: first[name] for name in names})[-1]
    assert (again["text"], again.get("gaps")) == (done["text"], done.get("gaps"))
    assert len(done.get("gaps", ())) == (0 if "prompt" in fields else 2)


def test_classify_answers_in_order_and_refuses_by_name(server):
    body = {"question": "Where?", "labels": ["Paris", "Rome"], "texts": [f"Text {number}" for number in range(12)]}
    results = server.post("/api/classify", body).json()["results"]
    assert results[::-1] == server.post("/api/classify", body | {"texts": body["texts"][::-1]}).json()["results"]
    assert len({result["scores"]["Rome"] for result in results}) > 1
    refused = server.post("/api/classify", body | {"texts": ["a"] * 65})
    assert (refused.status_code, refused.json()["field"]) == (400, "texts")


def test_extract_answers_each_text_and_refuses_by_name(server):
    body = {"texts": ["Ann is 30.", "Hi"], "fields": ["name", {"name": "age", "type": "integer"}]}
    first, second = server.post("/api/extract", body).json()["results"]
    assert [*first["values"]] == [*first["spans"]] == [*first["confidence"]] == ["name", "age"]
    assert (second["values"]["age"], second["spans"]["age"]) == (None, [])
    for field, value in {"texts": [" "], "fields": [{}], "examples": [{"text": "a", "values": {"name": "b"}}]}.items():
        refused = server.post("/api/extract", body | {field: value})
        assert (refused.status_code, refused.json()["field"]) == (400, field)
