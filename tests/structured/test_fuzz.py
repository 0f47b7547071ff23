"""Random regexes, grammars and schemas, sound or not: each is refused by name, or answered within its bound."""

import json
import re

import jsonschema
import regex
from hypothesis import given, settings
from hypothesis import strategies as st

from lfm2_diffusion import Request
from lfm2_diffusion.errors import RequestError
from lfm2_diffusion.structured.patterns import Patterns

SLOTS = 24
quick = settings(max_examples=30)
TIMES = st.sampled_from(["", "", "", "?", "*", "+", "{2}", "{0,3}"])
LONG = st.sampled_from(["{700}", "{0,9000}", "{99999999999}"])
SETS = st.sampled_from(["a", "b", "1", " ", "é", r"\.", '"', "/", ".", r"\d", r"\w", r"\s", "[ab]", "[^a]", "[(]"])
NOISE = st.text("ab1()[]{}|?*+^$\\.,-<>=!:&~#\n\x00é", max_size=10)


def expressions(atoms, openings, times):
    def joined(inner):
        return st.one_of(
            st.lists(inner, min_size=2, max_size=3).map("".join),
            st.builds("({}|{})".format, inner, inner),
            st.builds("({}){}".format, inner, times),
            st.builds("{}{})".format, st.sampled_from(openings), inner),
        )

    return st.recursive(atoms, joined, max_leaves=6)


REGEXES = expressions(st.builds("{}{}".format, SETS, TIMES), ["(?:"], TIMES | LONG)
LOOKING = expressions(
    st.builds("{}{}".format, SETS, TIMES) | st.sampled_from(["^", "$", "(?<!a)", "(?<=b)"]), ["(?=", "(?!"], TIMES
)
PATTERNS = LOOKING | st.builds("^{}{}){}".format, st.sampled_from(["(?=", "(?!", "(?!.*"]), LOOKING, LOOKING)
SYMBOLS = st.sampled_from(['"a" ', '"é" ', '"" ', "x ", "y ", "[ab] "])
LARK = st.sampled_from(["start ", "/[ab]/ ", "/.*/ ", "<[0]> ", "<[7]> ", "<[3-20]> ", "<[^7]> ", "%json {} "])
RULES = expressions(SYMBOLS.filter(lambda one: one != "[ab] ") | LARK, ["("], TIMES | LONG)
OPTIONS = st.sampled_from(["", "", "[lazy]", '[stop="b"]', '[suffix="b"]', "[max_tokens=2]", "[capture]"])
GRAMMARS = st.one_of(
    st.builds(
        "start: {}\nx: {}\ny{}: /{}/".format, RULES, RULES, OPTIONS, st.sampled_from(["[ab]*", "a+b", "(?s:.*)"])
    ),
    st.builds("root ::= {}\nx ::= {}\ny ::= {}".format, *[expressions(SYMBOLS, ["("], TIMES | LONG)] * 3),
    st.builds("{}{}".format, st.sampled_from(["start: ", "root ::= "]), NOISE),
)

KEYS = st.sampled_from(["a", "b", "$ref", "é\n"])
NUMBERS = st.sampled_from([-1, 0, 1, 2, 0.5, 10, 1e30])
VALUES = st.recursive(
    st.none() | st.booleans() | NUMBERS | KEYS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=3,
)
PLAIN = {
    "type": st.sampled_from(["null", "boolean", "integer", "number", "string", "array", "object", ["array", "null"]]),
    "const": VALUES,
    "enum": st.lists(VALUES, max_size=3),
    "pattern": PATTERNS,
    "format": st.sampled_from(["date", "ipv4", "path"]),
    "required": st.lists(KEYS, max_size=2, unique=True),
    "uniqueItems": st.booleans(),
    "multipleOf": st.sampled_from([1, 3, 0.5]),
    "$ref": st.just("#/$defs/d"),
    **dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], NUMBERS),
    **{bound + what: st.integers(0, 3) for bound in ("min", "max") for what in ("Length", "Items", "Properties")},
}


def nodes(keywords):
    entries = st.sampled_from(list(keywords)).flatmap(lambda name: st.tuples(st.just(name), keywords[name]))
    return st.lists(entries, max_size=4).map(dict)


def applying(inner):
    return {
        **dict.fromkeys(["items", "contains", "not", "if", "then", "additionalProperties", "propertyNames"], inner),
        **dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems"], st.lists(inner, min_size=1, max_size=2)),
        **dict.fromkeys(["properties", "dependentSchemas"], st.dictionaries(KEYS, inner, max_size=2)),
        "patternProperties": st.dictionaries(PATTERNS, inner, max_size=1),
    }


NODES = st.recursive(nodes(PLAIN) | st.booleans(), lambda inner: nodes(PLAIN | applying(inner)), max_leaves=5)
SCHEMAS = st.builds(lambda root, shared: {"allOf": [root], "$defs": {"d": shared}}, NODES, NODES)
KEYWORDS = [*PLAIN, *applying(NODES), "$id", "$anchor", "$schema", "$defs", "dependencies", "x-guidance"]
JUNK = VALUES | NOISE | st.sampled_from(["#", "#/not", "#/allOf/0", "#/enum/0/a", "#a", 10**400])
MALFORMED = st.recursive(
    nodes(dict.fromkeys(KEYWORDS, JUNK)), lambda inner: nodes(applying(inner | JUNK)), max_leaves=3
)
WAYS = st.fixed_dictionaries({"seed": st.integers(0, 99), "temperature": st.sampled_from([0, 1.5])})


def last_frame(engine, **fields):
    """None for a refusal."""
    try:
        last = engine.answer(Request(prompt="Hi", show_schema=False, **fields))
    except RequestError as error:
        assert error.field in fields and "panic" not in str(error)
        return None
    assert last.finish_reason and last.step <= 10 * len(last.ids)
    return last


@quick
@given(REGEXES | NOISE, WAYS)
def test_a_regex(way, source, sampling):
    last = last_frame(way[0], structured_outputs={"regex": source}, max_tokens=SLOTS, **way[1], **sampling)
    assert last is None or last.step <= SLOTS
    if last and last.finish_reason == "stop" and not re.search(r"[\\$&~#{+*\n]|\[\[|--|\|\||\(\?", source):
        assert re.fullmatch(source, last.text)  # where Python reads it as Rust does


@quick
@given(GRAMMARS, WAYS)
def test_a_grammar(way, grammar, sampling):
    last = last_frame(way[0], structured_outputs={"grammar": grammar}, max_tokens=SLOTS, **way[1], **sampling)
    assert last is None or last.step <= SLOTS


@quick
@given(REGEXES | NOISE, WAYS)
def test_a_gap(engine, source, sampling):
    last = last_frame(engine, canvas=["a ", {"regex": source, "max_tokens": 4}, " b"], **sampling)
    assert last is None or (last.text.startswith("a") and last.text.endswith(" b"))


@quick
@given(SCHEMAS, WAYS)
def test_a_schema_is_met_by_each_answer_that_says_stop(way, schema, sampling):
    last = last_frame(way[0], structured_outputs={"json": schema}, max_tokens=SLOTS, **way[1], **sampling)
    # Python's regexes read line breaks and what is not ASCII otherwise.
    if last and last.completion_tokens < SLOTS and last.text.isascii() and "\\" not in last.text:
        formats = jsonschema.FormatChecker(["date", "ipv4"])
        is_valid = jsonschema.Draft202012Validator(schema, format_checker=formats).is_valid(json.loads(last.text))
        assert is_valid == (last.finish_reason == "stop")


@quick
@given(MALFORMED)
def test_a_malformed_schema(toy_engine, schema):
    last = last_frame(toy_engine, structured_outputs={"json": schema}, max_tokens=SLOTS)
    if last and last.finish_reason == "stop":
        json.loads(last.text)


@quick
@given(PATTERNS, st.lists(st.text("ab1 ./(", max_size=4), min_size=20, max_size=20))
def test_a_pattern_is_checked_as_it_is_and_its_loose_form_takes_each_match(pattern, texts):
    (patterns := Patterns()).add(pattern)
    for text in texts:
        matches = bool(re.search(pattern, text))
        assert bool(patterns[pattern].exact.search(text)) == matches
        assert not matches or all(regex.search(loose, text, regex.V1) for loose in patterns[pattern].loose)
