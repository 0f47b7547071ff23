"""Fields, labels, tools and healing on the real `smol`, through its server. Public data has the figures."""

import asyncio
import json

import pytest
from openai import AsyncOpenAI
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from tests.serving import serve
from tests.web.raw import user


def tool(name, description, parameter):
    parameters = {"properties": {parameter: {"type": "string"}}, "required": [parameter], "additionalProperties": False}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


TOOLS = [tool("send_email", "Send an email.", "to"), tool("get_weather", "Get the weather for a city.", "city")]


@pytest.fixture(scope="module")
def server():
    with serve(model="smol", threads=2) as server:
        yield server


def test_values_are_read_as_written_and_an_absent_one_is_null(server):
    text = "Hi, this is Maria Gomez. Order 004512 came to 59,95 EUR and was placed on 03/14/2024."
    fields = ["name", "order number", {"name": "total", "type": "number"}, {"name": "date", "type": "date"}, "email"]
    [found] = server.post("/api/extract", {"texts": [text], "fields": fields}).json()["results"]
    assert [*found["values"].values()] == ["Maria Gomez", "004512", 59.95, "2024-03-14", None]


def test_a_question_gets_both_answers(server):
    texts = ["Will it rain in Oslo tomorrow?", "Book me a table for two."]
    body = {"question": "Does the writer ask about the weather?", "labels": ["yes", "no"], "texts": texts}
    assert [one["label"] for one in server.post("/api/classify", body).json()["results"]] == ["yes", "no"]


def test_the_openai_client_makes_a_whole_round_and_plain_chat_calls_nothing(server, client_of):
    def reply(messages):
        return client_of(server).chat.completions.create(model="", messages=messages, tools=TOOLS, max_tokens=40)

    messages = user("What is the weather like in Oslo?")
    [call] = (asked := reply(messages).choices[0].message).tool_calls
    assert call.function.name == "get_weather" and "Oslo" in call.function.arguments
    messages += [asked, {"role": "tool", "tool_call_id": call.id, "content": "It is snowing, at -7 degrees."}]
    assert "snow" in reply(messages).choices[0].message.content
    assert "Paris" in reply(user("What is the capital of France?")).choices[0].message.content


def test_an_agent_makes_a_whole_round(server):
    cities = []

    def get_weather(city: str) -> str:
        """Get the weather for a city."""
        cities.append(city)
        return "It is snowing, at -7 degrees."

    def send_email(to: str) -> str:
        """Send an email."""
        raise AssertionError(to)

    async def run():
        async with AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
            model = OpenAIChatModel("any", provider=OpenAIProvider(openai_client=client))
            agent = Agent(model, tools=[send_email, get_weather], model_settings={"max_tokens": 40})
            return await agent.run("What is the weather like in Oslo?")

    assert "snow" in asyncio.run(run()).output
    assert cities == ["Oslo"]


@pytest.mark.parametrize(("prompt", "start"), [("The capital of France is ", "Paris"), ("The capital of Fra", "nce")])
def test_a_prompt_may_end_in_a_space_or_inside_a_word(server, client_of, prompt, start):
    assert client_of(server).completions.create(model="", prompt=prompt, max_tokens=3).choices[0].text.startswith(start)


TEAMS = "Which team should handle this ticket?"
SHOWN = "My invoice is wrong. -> billing\nWhere is my parcel? -> shipping\nI cannot log in. -> accounts"
DESCRIBED = "billing\nshipping\nreturns: sending an item back for a refund or an exchange\ntechnical\naccount"


@pytest.mark.parametrize(
    ("question", "labels", "examples", "text", "label"),
    [
        (TEAMS, "billing, shipping, accounts", SHOWN, "I was charged twice for one order.", "billing"),
        (
            TEAMS,
            "billing, shipping",
            "Where is my parcel? -> shipping\nRefund me. -> billing",
            "I was charged twice.",
            "billing",
        ),
        (TEAMS, "Billing, Shipping, Technical", [], "Please send me last month's invoice.", "Billing"),
        (TEAMS, DESCRIBED, [], "The boots are too small, so I want to send them back.", "returns"),
        ("Is the cat black?", "yes, no, maybe", [], "The cat is white.", "no"),
        ("Is the cat black?", "Yes, No.", [], "The cat is white.", "No."),
    ],
)
def test_everyday_labels(server, question, labels, examples, text, label):
    body = {"question": question, "labels": labels, "examples": examples, "texts": [text]}
    assert server.post("/api/classify", body).json()["results"][0]["label"] == label


def extracted(server, text, fields):
    return server.post("/api/extract", {"texts": [text], "fields": fields}).json()["results"][0]


@pytest.mark.parametrize(
    ("text", "fields", "values"),
    [
        ("The dice showed 4, 6, 4 and 2.", "dice: list[integer]", [[4, 6, 4, 2]]),
        ("Where is my order A-51004?", "order number", ["A-51004"]),
        ("Refund: -EUR 45.20", "refund: number", [-45.2]),
        ("The invoice was paid in full.", "paid: boolean", [True]),
        ("The meeting is on Tuesday.", "paid: bool, urgent: bool, in stock: bool, married: bool", [None] * 4),
    ],
)
def test_everyday_values(server, text, fields, values):
    assert [*extracted(server, text, fields)["values"].values()] == values


def test_two_fields_of_one_value_each_have_their_own_place(server):
    found = extracted(server, "Room 12 is booked for 12 guests.", "room: integer, guests: integer")
    assert found["spans"] == {"room": [[5, 7]], "guests": [[22, 24]]}


def test_decisions_follow_the_state(server):
    questions = {
        "weather": {"type": "noul", "instructions": "Does the writer ask about the weather?"},
        "team": {"type": "choice", "instructions": TEAMS, "criteria": {"billing": "charges", "forecasts": None}},
    }
    rain, bill = (
        server.post("/v1/systemone", {"state": state, "questions": questions}).json()["answers"]
        for state in ("Will it rain in Oslo tomorrow?", "I was charged twice.")
    )
    assert rain["weather"]["noul"] > 0.5 > bill["weather"]["noul"]
    assert (rain["team"]["choice"], bill["team"]["choice"]) == ("forecasts", "billing")


def with_optional(name, description, required, **optional):
    made = tool(name, description, required or next(iter(optional)))
    made["function"]["parameters"]["required"] = [required] if required else []
    made["function"]["parameters"]["properties"] |= optional
    return made


def test_a_second_wish_gets_a_second_call_and_none_is_repeated(server, client_of):
    tools = [tool("find_order", "Find an order by email.", "email"), tool("track_parcel", "Track a parcel.", "order")]
    messages, called = user("Find the order for maria@example.com, then track its parcel."), []
    for result in ("The order is A-51004.", "The parcel is in Leeds.", None):
        reply = client_of(server).chat.completions.create(model="", messages=messages, tools=tools, max_tokens=40)
        for call in (message := reply.choices[0].message).tool_calls or ():
            called.append((call.function.name, *json.loads(call.function.arguments).values()))
            messages += [message, {"role": "tool", "tool_call_id": call.id, "content": result}]
    assert called == [("find_order", "maria@example.com"), ("track_parcel", "A-51004")] and "Leeds" in message.content


TEXT, COUNT = {"type": "string"}, {"type": "integer", "minimum": 1}


@pytest.mark.parametrize(
    ("offered", "asked", "arguments"),
    [
        (
            with_optional("list_tickets", "List tickets.", None, status=TEXT, assignee=TEXT, limit=COUNT),
            "List 5 closed tickets assigned to Mira.",
            {"status", "assignee", "limit"},
        ),
        (with_optional("send_email", "Send an email.", "to", cc=TEXT), "Email bo@example.com that I am late.", {"to"}),
    ],
)
def test_an_optional_argument_is_there_if_the_text_states_it(server, client_of, offered, asked, arguments):
    fields = {"messages": user(asked), "tools": [offered], "tool_choice": "required"}
    [call] = client_of(server).chat.completions.create(model="", **fields).choices[0].message.tool_calls
    assert json.loads(call.function.arguments).keys() == arguments
