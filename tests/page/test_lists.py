"""Fields, labels and examples as people type them."""

import json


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
    '{"type": "string"}': [{"name": "type", "type": "string"}],
    json.dumps(SCHEMA): SCHEMA,
    f"```json\n{json.dumps(SCHEMA, indent=2)}\n```": SCHEMA,
}
FAULTY_FIELDS = {
    "": "Name the fields",
    " , ": "Name the fields",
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


def test_fields(visitor):
    assert {typed: visitor.call("fields", "fieldsOf", typed) for typed in FIELDS} == FIELDS
    for typed, cause in FAULTY_FIELDS.items():
        assert cause in visitor.call("fields", "fieldsOf", typed)


def test_labels(visitor):
    assert {typed: visitor.call("labels", "labelsOf", typed) for typed in LABELS} == LABELS
    assert "two labels or more" in visitor.call("labels", "labelsOf", "over $1,000")
    assert (
        visitor.call("labels", "labelsOf", ", ".join(map(str, range(257)))) == "There are 257 labels; the limit is 256."
    )


def test_examples(visitor):
    text, label = "Note: a car, used - cheap", PRICES[0]
    example = {"text": text, "label": label}
    for typed in [
        *(f"{text}{joint}{label}" for joint in (" -> ", "→", " => ", "\t", ", ", ": ", " - ")),
        *(f"{label}: {text}", f'- "{text}" = OVER $1,000', f"{text} ({label})", f'"{text}","{label}"'),
        *(json.dumps(example), json.dumps([example], indent=2)),
    ]:
        assert visitor.call("labels", "examplesOf", typed, [*PRICES, "000"]) == [example], typed
    fault = visitor.call("labels", "examplesOf", f"A bun -> {PRICES[1]}\nA house -> dear", PRICES)
    assert fault == "Example 2 names none of the labels. Write it as: some text -> over $1,000"
