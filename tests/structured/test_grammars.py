"""Grammars on random weights, which would never write a valid answer of their own."""

import json
import re
from itertools import pairwise

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lfm2_diffusion import Request
from lfm2_diffusion.structured.outline import outline
from tests.decoding.scripted import play

NAMES = st.text('ab "\\é🦊\n', min_size=1, max_size=3)
VALUES = st.one_of(
    st.just({"type": "boolean"}),
    st.just({"type": ["null", "boolean"]}),
    st.builds(lambda low, span: {"type": "integer", "minimum": low, "maximum": low + span}, *[st.integers(0, 99)] * 2),
    st.builds(lambda most: {"type": "string", "minLength": most // 2, "maxLength": most}, st.integers(0, 6)),
    st.just({"type": "string", "pattern": "^[a-c]{2}-[0-9]$"}),
    st.builds(lambda values: {"enum": values}, st.lists(NAMES | st.just("[/Answer]"), min_size=1, max_size=3)),
)


def record(properties, required=None):
    required = list(properties)[:required]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


SCHEMAS = st.recursive(
    VALUES,
    lambda inner: st.one_of(
        st.builds(record, st.dictionaries(NAMES, inner, max_size=3), st.integers(0, 3)),
        st.builds(
            lambda item, least: {"type": "array", "items": item, "minItems": least, "maxItems": 2},
            inner,
            st.integers(0, 2),
        ),
        st.builds(lambda options: {"anyOf": options}, st.lists(inner, min_size=1, max_size=2)),
    ),
    max_leaves=4,
)
PERSON = record({"name": {"type": "string", "maxLength": 8}, "age": {"type": "integer", "minimum": 0, "maximum": 99}})


def frames_of(engine, shape, **fields):
    return list(engine.generate(Request(**{"prompt": "Hi", "structured_outputs": shape} | fields)))


@settings(max_examples=25)
@given(
    SCHEMAS, st.integers(0, 999), st.sampled_from([0, 1.5]), st.sampled_from([None, 1, 5]), st.sampled_from([0.9, 0])
)
def test_an_answer_fits_its_schema_and_its_text_only_grows(way, schema, seed, temperature, block, threshold):
    engine, fields = way
    options = {"seed": seed, "temperature": temperature, "block_size": block, "threshold": threshold}
    frames = frames_of(engine, {"json": schema}, **fields, **options)
    assert frames[-1].finish_reason == "stop"
    jsonschema.validate(json.loads(frames[-1].text), schema)
    for before, after in pairwise(frames):
        assert after.text.startswith(before.text)
        changed = {
            slot for slot, (old, new) in enumerate(zip(before.ids, after.ids, strict=True)) if new not in (old, None)
        }
        assert changed <= set(after.revealed)


@pytest.mark.parametrize(
    ("shape", "pattern"),
    [
        ({"regex": r" [a-c]{3}/[0-9]{1,4}\.\.\. "}, r" [a-c]{3}/[0-9]{1,4}\.\.\. "),
        ({"grammar": 'root ::= "Answer: " ("up" | "down")'}, "Answer: (up|down)"),
        ({"grammar": 'start: "(" /[xy]/ ")"'}, r"\([xy]\)"),
        ({"grammar": 'start: A "&&&&&&" /&{2}/  # &&&&\nA: /[a-c]/ & ~/[ab]/'}, "c&{8}"),
        ({"json": '{"const": "<|im_end|>"}'}, r'"<\|im_end\|>"'),
    ],
)
def test_a_regex_or_a_grammar_is_met_to_the_character(way, shape, pattern):
    last = frames_of(way[0], shape, **way[1])[-1]
    assert last.finish_reason == "stop" and re.fullmatch(pattern, last.text)


def test_an_answer_without_room_says_length(way):
    last = frames_of(way[0], {"json": PERSON}, max_tokens=5, **way[1])[-1]
    assert last.finish_reason == "length" and '{"name": "'.startswith(last.text[:10])


@pytest.mark.parametrize("seed", range(4))
def test_speculation_under_a_grammar_writes_what_ar_does(causal_engine, seed):
    plain, drafted = (
        frames_of(causal_engine, {"json": PERSON}, mode=mode, seed=seed, temperature=1)[-1]
        for mode in ("ar", "speculative")
    )
    assert (drafted.ids, drafted.samples) == (plain.ids, plain.samples)


def test_forced_text_takes_no_pass(way):
    frames = frames_of(way[0], {"regex": "The first word is [ab] and the second word is [cd]!"}, **way[1])
    assert frames[1].text.startswith("The first word is") and frames[-1].step <= 4 < frames[-1].completion_tokens / 2


@pytest.mark.parametrize("mode", ["toy", "diffusion", "speculative"])
def test_a_pass_settles_several_free_slots(toy_engine, causal_engine, mode):
    engine, text = toy_engine if mode == "toy" else causal_engine, "red green blue and more words than that"
    fields = {"mode": "diffusion" if mode == "toy" else mode, "structured_outputs": {"regex": "[a-z ]+"}}
    frames, passes = play(engine, text, **fields)
    assert frames[-1].text == text and len(passes) < frames[-1].completion_tokens / 2


def test_a_model_that_ends_with_a_marker_can_end_a_grammar_that_could_go_on(toy_engine):
    last = play(toy_engine, "red\n[/Answer]\n\n", structured_outputs={"regex": "[a-zA-Z]+"})[0][-1]
    assert (last.text, last.finish_reason) == ("red", "stop")


def test_the_model_is_shown_the_schema_unless_that_is_turned_off(engine):
    def shown(**fields):
        plan = engine.plan(Request(prompt="Hi", structured_outputs={"json": PERSON}, **fields))
        assert plan.prompt.messages[0].content == "Hi"
        return engine.tokenizer.decode(plan.prompt.ids)

    assert '{"name": string, "age": integer}' in shown()
    assert shown(show_schema=False) == engine.tokenizer.decode(engine.plan(Request(prompt="Hi")).prompt.ids)


def test_an_outline_follows_references_and_names_one_that_recurs():
    tags = {"type": "array", "items": {"$ref": "#/$defs/tag"}, "description": "a few"}
    schema = record({"tags": tags, "day": {"anyOf": [{"type": "string", "format": "date"}, {"type": "null"}]}})
    tree = {"$ref": "#/$defs/Tree", "$defs": {"Tree": record({"twigs": {"items": {"$ref": "#/$defs/Tree"}}})}}
    assert outline("", [schema | {"$defs": {"tag": {"enum": ["é", 1]}}}, tree, record({"next": {"$ref": "#"}})]) == [
        '{"tags": ["é" | 1] (a few), "day": date | null}',
        '{"twigs": [Tree]}',
        '{"next": the same form}',
    ]


def test_an_outline_is_whole_or_refused(toy_engine):
    wide, deep = record({str(key): {"type": "null"} for key in range(500)}), {"type": "null"}
    for _ in range(20):
        deep = {"items": deep}
    assert outline("", [wide, deep]) == [
        "{" + ", ".join(f'"{key}": null' for key in range(500)) + "}",
        "[" * 20 + "null" + "]" * 20,
    ]
    twice = {str(at): record({key: {"$ref": f"#/$defs/{at + 1}"} for key in "ab"}, 0) for at in range(30)}
    shape = {"json": {"$ref": "#/$defs/0", "$defs": twice | {"30": {"type": "null"}}}}
    with pytest.raises(ValueError, match="outline has more than the limit of 32768 characters"):
        frames_of(toy_engine, shape)
    assert frames_of(toy_engine, shape, show_schema=False, max_tokens=2)[-1].text.startswith("{")


@pytest.mark.parametrize("kind", ["json_object", "json_schema"])
def test_a_schema_is_followed_where_llama_cpp_puts_it(toy_engine, kind):
    last = toy_engine.answer(Request(prompt="Hi", response_format={"type": kind, "schema": PERSON}))
    jsonschema.validate(json.loads(last.text), PERSON)


def test_the_switches_of_vllm_that_are_met_change_nothing(toy_engine):
    switches = {"disable_any_whitespace": True, "disable_fallback": True, "disable_additional_properties": False}
    plain, switched = (frames_of(toy_engine, {"json": PERSON} | more)[-1] for more in ({}, switches))
    assert (switched.text, switched.finish_reason) == (plain.text, "stop")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"structured_outputs": {"json": {"unevaluatedItems": False}}}, "unevaluatedItems"),
        ({"structured_outputs": {"json": {"not": {}, "x-guidance": {"lenient": True}}}}, "Unsatisfiable"),
        ({"structured_outputs": {"json": {"not": {"minItems": "2"}}}}, "minItems must be a count"),
        ({"structured_outputs": {"json": {"pattern": "a{2}{3}"}}}, "nothing to repeat"),
        ({"structured_outputs": {"json": {"not": {"pattern": "(a"}}}}, "a group is not closed"),
        ({"structured_outputs": {"json": {"not": {"pattern": "((a{999}){999}){999}"}}}}, "limit of 100000"),
        ({"structured_outputs": {"json": {}, "disable_additional_properties": True}}, "put additionalProperties"),
        ({"structured_outputs": {"json": {}, "whitespace_pattern": "\n"}}, "whitespace_pattern cannot"),
        ({"structured_outputs": {"regex": "a" * 40000}}, "the limit is 32768"),
        ({"response_format": {"schema": PERSON}}, "needs the type json_schema"),
        ({"structured_outputs": {"json": {"type": "integer", "minimum": 2, "maximum": 1}}}, "minimum"),
        ({"structured_outputs": {"json": {"$ref": "#"}}}, "No text fits"),
        ({"structured_outputs": {"json": {"enum": ["a" * 40000]}}}, "the limit is 32768"),
        ({"structured_outputs": {"json": "{"}}, "written as JSON"),
        ({"structured_outputs": {"regex": "(?<=a)b"}}, "look-behind"),
        ({"structured_outputs": {"grammar": "start: nothing"}}, "unknown name"),
        ({"structured_outputs": {"grammar": "start: A\nA: /./" + " & /.*a1.*/" * 30}}, "30 of the operator &"),
        ({"structured_outputs": {"grammar": "root ::= ("}}, "GBNF"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "only one"),
        ({"structured_outputs": {"regex": "a"}, "stop": "a"}, "or stop"),
        ({"structured_outputs": {"regex": "a"}, "template": "___"}, "or template"),
        ({"structured_outputs": {"regex": "a"}, "response_format": {"type": "json_object"}}, "not both"),
        ({"response_format": {"type": "json_schema"}}, "needs json_schema"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(toy_engine, fields, cause):
    with pytest.raises(ValueError, match=cause):
        toy_engine.generate(Request(prompt="Hi", **fields))
