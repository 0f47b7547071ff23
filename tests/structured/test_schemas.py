"""The schemas that pydantic and zod emit, and the promise that an answer which says `stop` is valid."""

import datetime as dt
import ipaddress
import json
import re
import subprocess
import sys
from collections import deque
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple
from uuid import UUID

import pydantic
import pytest
from pydantic import BaseModel, Field, TypeAdapter

from lfm2_diffusion import Request
from lfm2_diffusion.structured.spec import MAX_GRAMMAR_CHARACTERS

# By `z.toJSONSchema(z.object({v: ...}))` of zod 4.6.7. The email with look-ahead is 4.3.6's.
ZOD = json.loads(Path(__file__).with_name("zod.json").read_text())
DECIMAL = {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}  # of pydantic 2.13
AN_ID = "123e4567-e89b-42d3-a456-426614174000"


class Colour(Enum):
    RED = "red"
    BLUE = "blue"


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]
    friends: list["Dog"] = []


class Point(NamedTuple):
    x: int
    y: float


def fate(engine, schema, value):
    """How a model that wants to write the value fares: `stop`, `length`, or `steered` to another text."""
    text = json.dumps(value, ensure_ascii=False)
    plan = engine.plan(Request(prompt="Hi", structured_outputs={"json": schema}, show_schema=False))
    matcher, rest = plan.task.grammar.start(), text.encode()
    while rest and matcher:
        token = byte_tokens(engine)[rest[:1]] if matcher.ff_token is None else matcher.ff_token
        piece = engine.tokenizer.token_bytes(token)
        matcher, rest = matcher.after(token) if rest.startswith(piece) else None, rest[len(piece) :]
    if not (matcher and matcher.is_whole):
        return "steered"
    return "stop" if plan.task.grammar.check(text) else "length"


@cache
def byte_tokens(engine):
    return {engine.tokenizer.token_bytes(token): token for token in range(engine.config.vocab_size)}


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        (Decimal, "24.95", None),
        (Annotated[Decimal, Field(gt=0, max_digits=5, decimal_places=2)], 24.95, -1),
        (Annotated[float, Field(multiple_of=0.01)], 19.99, 19.999),
        (Fraction, "1/3", None),
        (complex, "1+2j", None),
        (bytes, "abc", 1),
        (Path, "/a/b.txt", 1),
        (re.Pattern, "a+", 1),
        (dt.date, "2024-02-29", "2023-02-29"),
        (dt.datetime, "2000-02-29T23:59:59.5+01:00", "1900-02-29T00:00:00Z"),
        (dt.time, "23:59:59Z", "23:59:60Z"),
        (dt.timedelta, "P1DT2H", "1 day"),
        (UUID, AN_ID, "123"),
        (pydantic.UUID4, AN_ID, AN_ID.replace("-4", "-1")),
        (pydantic.HttpUrl, "https://example.com/a?b=c", "no url"),
        (pydantic.SecretStr, "abc", 1),
        (pydantic.Base64Str, "YWJj", 1),
        (pydantic.ByteSize, "2 MiB", "much"),
        (pydantic.PositiveInt, 1, 0),
        (pydantic.IPvAnyAddress, "::1", 1),
        (pydantic.Json[list[int]], "[1]", 1),
        (ipaddress.IPv4Address, "192.0.2.1", "192.0.2.256"),
        (ipaddress.IPv6Network, "2001:db8::/32", 1),
        (Annotated[str, Field(pattern=r"^\p{Lu}[\w-]+\b")], "Éa-b", "ab"),
        (Colour, "red", "green"),
        (Point, [1, 2.5], [1]),
        (tuple[int, ...], [1, 2], ["a"]),
        (deque[bool], [True], [1]),
        (set[int], [1, 2], [1, 1]),
        (frozenset[Colour], ["blue", "red"], ["red", "red"]),
        (dict[Literal["a", "b"], int], {"a": 1, "b": 2}, {"c": 1}),
        (dict[Colour, int], {"blue": 1}, {"green": 1}),
        (dict[UUID, int], {AN_ID: 1}, {"a": 1}),
        (dict[dt.date, int], {"2024-02-29": 1}, {"2023-02-29": 1}),
        (dict[Annotated[str, Field(max_length=2)], int], {"ab": 1}, {"abc": 1}),
        (Annotated[dict[str, int], Field(min_length=1)], {"a": 1}, {}),
        (Annotated[Cat | Dog, Field(discriminator="kind")], {"kind": "dog", "friends": [{"kind": "dog"}]}, {}),
        (int | None, None, "a"),
        (list[Any], [1, {"a": None}], 1),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_type_of_pydantic_takes_its_values_alone(toy_engine, kind, good, bad):
    adapter = TypeAdapter(kind)
    adapter.validate_json(json.dumps(good))
    assert fate(toy_engine, adapter.json_schema(), good) == "stop"
    is_a_set = adapter.json_schema().get("uniqueItems")
    assert fate(toy_engine, adapter.json_schema(), bad) == ("length" if is_a_set else "steered")


ZOD_VALUES = {
    "email, with look-ahead": ("a.b@example.com", "a..b@example.com"),
    "email": ("a.b@example.com", ".a@example.com"),
    "url": ("https://example.com/", "no url"),
    "uuid": (AN_ID, "a"),
    "uuidv4": (AN_ID, AN_ID.replace("-4", "-1")),
    "guid": (AN_ID, "a"),
    "nanoid": ("a" * 21, "a"),
    "cuid2": ("a1", "A"),
    "ulid": ("0" * 26, "8" * 26),
    "emoji": ("🦊", "1"),
    "base64": ("YQ==", "YQ="),
    "base64url": ("YQ", "Y"),
    "hex": ("fF", "g"),
    "jwt": ("a.b.c", 1),
    "e164": ("+12025550100", "1"),
    "hostname": ("example.com", "-a"),
    "ipv4": ("192.0.2.1", "1.2.3"),
    "ipv6": ("2001:db8::1", "1"),
    "cidrv4": ("192.0.2.0/24", "192.0.2.0/33"),
    "mac": ("00:00:5e:00:53:01", "00"),
    "date": ("2024-02-29", "2023-02-29"),
    "time": ("23:59", "24:00"),
    "datetime": ("2024-01-31T10:00:00Z", "2024-01-31T10:00:00+01:00"),
    "datetime with offset": ("2024-01-31T10:00:00+01:00", "2024-01-31"),
    "local datetime": ("2024-01-31T10:00", "2024-04-31T10:00"),
    "duration": ("P1DT2H", "PT"),
    "int": (-3, 2**53),
    "positive": (0.5, 0),
    "cents": (0.07, 0.075),
    "affixes": ("a-z", "az"),
    "lowercase": ("é a", "A"),
    "password": ("abcdefG1", "abcdefg1"),
    "enum": ("a", "c"),
    "nullable": (None, 0),
    "optional": ({}, {"b": True}),
    "tuple": ([True, None], [True]),
    "record": ({"a": True}, {"a": 1}),
    "record of an enum": ({"a": True, "b": False}, {"a": True}),
    "partial record": ({"b": True}, {"c": True}),
    "record of uuids": ({AN_ID: True}, {"a": True}),
    "union": ({"k": "b", "v": True}, {"k": "b"}),
    "xor": (0.5, -0.5),
    "never": ({}, {"a": 1}),
    "json": ({"a": [1, None]}, float("nan")),
    "template": ("12px", "px"),
    "file": ("abc", 1),
    "intersection": ("abc", "a"),
}


@pytest.mark.parametrize("name", ZOD)
def test_a_type_of_zod_is_steered_to_its_values(toy_engine, name):
    good, bad = ZOD_VALUES[name]
    assert (fate(toy_engine, ZOD[name], {"v": good}), fate(toy_engine, ZOD[name], {"v": bad})) == ("stop", "steered")


@pytest.mark.parametrize(
    ("pattern", "good", "steered"),
    [
        (DECIMAL["pattern"], ["24.95", "-.5", "0"], ["", "-", "+."]),
        (r"^(?!\s*$).+", [" a"], [" "]),
        (r"^(?!$)a*$", ["a"], [""]),
        (r"^(?!00|ab)\w{2}$", ["01", "a0", "10"], ["00", "ab"]),
        (r"^(?=.*\d)(?!.*\s).{2,4}$", ["a1"], ["ab", "a 1"]),
        (r"(?x) ^ a {2} $  # twice", ["aa"], ["a"]),
        (r"(?i)^[a-z&&[^aeiou]]\x{e9}\d$", ["Bé1"], ["aé1", "bé٣"]),
        (r"^[^]{,2}}$", ["a\n}"], ["abc}"]),
    ],
)
def test_a_usual_pattern_steers(toy_engine, pattern, good, steered):
    fates = [fate(toy_engine, {"type": "string", "pattern": pattern}, text) for text in good + steered]
    assert fates == ["stop"] * len(good) + ["steered"] * len(steered)


def test_a_date_is_a_day_of_the_calendar(toy_engine):
    def exists(text):
        try:
            return bool(dt.date.fromisoformat(text))
        except ValueError:
            return False

    check = toy_engine.plan(Request(prompt="Hi", structured_outputs={"json": {"format": "date"}})).task.grammar.check
    days = [f"{year:04}-02-29" for year in range(0, 2500, 2)] + ["0000-01-01", "0001-01-01"]
    days += [f"2023-{month:02}-{day:02}" for month in range(14) for day in (0, 1, 19, 28, 29, 30, 31, 32)]
    assert [day for day in days if check(f'"{day}"')] == list(filter(exists, days))


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "array", "uniqueItems": True}, [1, 2], [1, 1]),
        ({"type": "string", "not": {"enum": ["no"]}}, "yes", "no"),
        ({"type": "string", "not": {"format": "ipv4"}}, "a", "192.0.2.1"),
        ({"oneOf": [{"type": "integer"}, {"minimum": 0}]}, -1, 1),
        ({"type": "array", "contains": {"const": 1}}, [2, 1], [2]),
        ({"type": "integer", "if": {"minimum": 5}, "then": {"multipleOf": 2}}, 6, 7),
        ({"type": "object", "dependencies": {"a": ["b"]}}, {"a": 1, "b": 1}, {"a": 1}),
        ({"properties": {"a": {}, "b": {}}, "maxProperties": 1}, {"b": 1}, {"a": 1, "b": 1}),
        ({"patternProperties": {"(?<!x)a": {}}, "additionalProperties": False}, {"a": 1}, {"xa": 1}),
        ({"allOf": [{"pattern": f"a{at}"} for at in range(30)]}, "".join(f"a{at}" for at in range(30)), "a1"),
        ({"pattern": r"^(\w)\1$"}, "aa", "ab"),
        ({"pattern": r"^a(?<!b)[a\n]*\b$"}, "a", "a\n"),
        ({"$defs": {"a": {"$anchor": "a", "const": 1}}, "not": {"$ref": "#a"}}, 2, 1),
        ({"items": [{"not": {"minimum": 1, "exclusiveMinimum": True}}], "additionalItems": False}, [1], [2]),
    ],
)
def test_what_no_grammar_holds_cannot_end_with_stop(toy_engine, schema, good, bad):
    assert (fate(toy_engine, schema, good), fate(toy_engine, schema, bad)) == ("stop", "length")


def test_every_decoder_says_length_of_an_invalid_text(way):
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 3, "maxItems": 3, "uniqueItems": True}
    last = way[0].answer(Request(prompt="Hi", structured_outputs={"json": schema}, **way[1]))
    assert (len(json.loads(last.text)), last.finish_reason) == (3, "length")


@pytest.mark.parametrize("seed", range(5))
def test_random_weights_write_a_decimal(causal_engine, seed):
    shape = {"json": DECIMAL | {"maxLength": 2}}
    last = causal_engine.answer(Request(prompt="Hi", structured_outputs=shape, temperature=2, seed=seed))
    assert last.finish_reason == "stop" and Decimal(json.loads(last.text)).is_finite()


@pytest.mark.parametrize(
    "endless",
    [
        {"not": {"pattern": r"^(a|aa)+(?=\1b)"}},
        {"not": {"$schema": "http://json-schema.org/draft-07/schema#", "pattern": r"^(a|aa)+(?=\1b)"}},
        {
            "not": {"$ref": "#/$defs/0"},
            "$defs": {str(at): {"allOf": [{"$ref": f"#/$defs/{at + 1}"}] * 2} for at in range(40)} | {"40": {}},
        },
        {"not": {"$ref": "#"}},
    ],
    ids=["backtracking", "another draft", "doubling", "a circle"],
)
def test_checking_has_a_limit(toy_engine, endless):
    with pytest.raises(ValueError, match="checking the answer against it"):
        toy_engine.answer(Request(prompt="Hi", structured_outputs={"json": {"const": "a" * 80} | endless}))


@pytest.mark.parametrize("lead", range(8))
def test_a_circle_of_references_ends_in_a_refusal_at_any_depth_of_the_stack(toy_engine, lead):
    circle = {"not": {"type": "array", "$ref": "#/$defs/circle"}}
    schema = {"const": [], "not": {"$ref": "#/$defs/circle"}, "$defs": {"circle": circle}}

    def answer(depth):
        return (
            answer(depth - 1) if depth else toy_engine.answer(Request(prompt="Hi", structured_outputs={"json": schema}))
        )

    with pytest.raises(ValueError, match="limit of 128 levels"):
        answer(lead)


@pytest.mark.parametrize("place", [lambda ref: ref, lambda ref: {"not": ref}], ids=["held", "only checked"])
def test_a_reference_to_a_file_is_not_read(toy_engine, tmp_path, place):
    (path := tmp_path / "schema.json").write_text('{"type": "null"}')
    with pytest.raises(ValueError, match="nothing is fetched"):
        toy_engine.plan(Request(prompt="Hi", structured_outputs={"json": place({"$ref": path.as_uri()})}))


def test_the_limit_counts_the_callers_text(toy_engine):
    def plan(extra):
        padding = "a" * (MAX_GRAMMAR_CHARACTERS - len('{"type":"null","description":""}') + extra)
        text = f'{{"type":"null","description":"{padding}"}}'
        return toy_engine.plan(Request(prompt="Hi", structured_outputs={"json": text}))

    assert plan(0).task.grammar
    with pytest.raises(ValueError, match="has 32769 characters; the limit is 32768"):
        plan(1)


def test_a_start_does_not_import_the_validator():
    code = "import sys, lfm2_diffusion.tasks.planner; print({'jsonschema', 'referencing', 'regex'} & {*sys.modules})"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"
