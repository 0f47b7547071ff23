"""Fields, labels and examples as people type them."""

import json

import pytest

from lfm2_diffusion.errors import RequestError
from lfm2_diffusion.tasks.classify import Classification
from lfm2_diffusion.tasks.extract.request import Extraction
from lfm2_diffusion.web.body import validate


def all_give(spellings, expected):
    return dict.fromkeys(spellings, expected)


NAMES = ["name", "city"]
AGE = {"name": "age", "type": "integer"}
SCHEMA = {"type": "object", "properties": {"name": {"type": "string"}}}
FIELDS = {
    **all_give(
        [
            *("name, city", " name,city, ", "name; city", "name\ncity", "name\r\n\r\ncity\r\n", "name\tcity"),
            *(
                "name and city",
                "name & city",
                "name, and city.",
                "name\uff0ccity",
                "name,\u00a0city",
                "name, city, name",
            ),
            *('["name", "city"]', "['name', 'city']", "[name, city]", '[\n  "name",\n  "city",\n]', "“name”, “city”"),
            *("- name\n- city", "* name\n* city", "•name\n•city", "1. name\n2) city", "- **name**\n- `city`"),
            *('```json\n["name", "city"]\n```', "Here you go:\n```\nname\ncity\n```", "```name, city```"),
            *('{"name": "", "city": null}', "{name, city}"),
        ],
        NAMES,
    ),
    **all_give(
        [
            *("name: string, age: integer", "name (text), age (Int)", "name: str and age: int"),
            *('{"name": "string", "age": "integer"}', "{'name': 'str', 'age': 'int'}", "{name: string; age: int}"),
            *('{"name": {"type": "string"}, "age": {"type": "integer"}}', "- name - string\n- age - whole number"),
            *(
                '[{"name": "name", "type": "string"}, {"name": "age", "type": "integer"}]',
                "name: string | null\nage: integer,",
            ),
        ],
        [{"name": "name", "type": "string"}, AGE],
    ),
    "name, age: integer and city": ["name", AGE, "city"],
    "terms and conditions, city": ["terms and conditions", "city"],
    "owner's name, 'city'": ["owner's name", "city"],
    "name: first and last": [{"name": "name", "description": "first and last"}],
    "name: in full, as signed\ncity": [{"name": "name", "description": "in full, as signed"}, "city"],
    "- age: integer, in years\n- city": [AGE | {"description": "in years"}, "city"],
    "age (integer, in years), city": [AGE | {"description": "in years"}, "city"],
    "size: S | M, paid: yes/no": [
        {"name": "size", "type": "enum", "enum": ["S", "M"]},
        {"name": "paid", "type": "boolean"},
    ],
    '{"size": ["S", "M"], "price": 9.5}': [
        {"name": "size", "type": "enum", "enum": ["S", "M"]},
        {"name": "price", "type": "number"},
    ],
    "tags: list, days: list of dates": [{"name": "tags", "type": "list"}, {"name": "days", "type": "list[date]"}],
    '{"name": "string" "age": "integer"}': ["name", AGE],
    "size: S, M, L, city": [{"name": "size", "type": "enum", "enum": ["S", "M", "L"]}, "city"],
    'price, "shipping and handling"': ["price", "shipping and handling"],
    "phone (home), phone (work)": ["phone (home)", "phone (work)"],
    '{"type": "string"}': [{"name": "type", "type": "string"}],
    json.dumps(SCHEMA): SCHEMA,
    f"```json\n{json.dumps(SCHEMA, indent=2)}\n```": SCHEMA,
}
FAULTY_FIELDS = {
    "": "name the fields",
    " , ": "name the fields",
    "total: numbr": "“numbr” is no type. For “total”, write number",
    "a" * 70_000: "the limit is 65536",
    "{x": "do not close",
    json.dumps(SCHEMA)[:-1]: "is not valid JSON",
    '{"address": {"street": "string"}}': "“address” has fields of its own",
}
PRICES = ["over $1,000", "under $1,000"]
LABELS = {
    **all_give(
        [
            *("over $1,000, under $1,000", "over $1,000,under $1,000", "over $1,000\nunder $1,000"),
            *("over $1,000 or under $1,000", "- over $1,000\n- under $1,000", json.dumps(PRICES)),
        ],
        PRICES,
    ),
    **all_give(
        ["food, drink\ntravel", "food, drink; travel", '"food, drink", travel', "['food, drink', 'travel']"],
        ["food, drink", "travel"],
    ),
    **all_give(["a, b, c", "a, b or c", "a, b, and c", "a, b,\nc, a", "a | b | c", "a/b/c"], ["a", "b", "c"]),
    "1,2,3": ["1", "2", "3"],
    "lost or stolen card, science and technology": ["lost or stolen card", "science and technology"],
    '5" nail, 6" nail, it\'s (big, red)': ['5" nail', '6" nail', "it's (big, red)"],
}


def fields_of(given):
    return validate(Extraction, {"texts": ["a"], "fields": given}).fields


def guide_of(labels, examples=()):
    return validate(Classification, {"texts": ["a"], "labels": labels, "examples": examples}).guide


def test_fields():
    assert {typed: fields_of(typed) for typed in FIELDS} == {typed: fields_of(one) for typed, one in FIELDS.items()}
    for typed, cause in FAULTY_FIELDS.items():
        with pytest.raises(RequestError, match=cause):
            fields_of(typed)


def test_labels():
    assert {typed: [label.name for label in guide_of(typed).labels] for typed in LABELS} == LABELS
    with pytest.raises(RequestError, match="two labels or more"):
        guide_of("over $1,000")
    with pytest.raises(RequestError, match="at most 256"):
        guide_of(", ".join(map(str, range(257))))


def test_a_label_may_have_a_description():
    described = guide_of([{"name": "returns", "description": "sending back, or a swap"}, "billing"])
    assert described.labels[0].description == "sending back, or a swap"
    assert guide_of("returns: sending back, or a swap\nbilling") == described
    assert guide_of({"returns": "sending back, or a swap", "billing": None}) == described
    assert [label.name for label in guide_of("bug: minor, bug: major").labels] == ["bug: minor", "bug: major"]


def test_examples():
    text, label = "Note: a car, used - cheap", PRICES[0]
    example = {"text": text, "label": label}
    for typed in [
        *(f"{text}{joint}{label}" for joint in (" -> ", "→", " => ", "\t", ", ", ": ", " - ")),
        *(f"{label}: {text}", f'- "{text}" = OVER $1,000', f"{text} ({label})", f'"{text}","{label}"'),
        *(json.dumps(example), json.dumps([example], indent=2), [example | {"label": f"{label.title()} "}]),
    ]:
        assert [one.model_dump() for one in guide_of([*PRICES, "000"], typed).examples] == [example], typed
    with pytest.raises(
        RequestError, match=r"example 2 names none of the labels. Write it as: some text -> over \$1,000"
    ):
        guide_of(PRICES, f"A bun -> {PRICES[1]}\nA house -> dear")
