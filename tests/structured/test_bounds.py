"""Every pass makes progress or ends the answer."""

import json
import shutil

import pytest

from lfm2_diffusion import Request, load
from lfm2_diffusion.backends.passes import Pass, Traits
from lfm2_diffusion.decoding.masked.bidirectional import Bidirectional
from lfm2_diffusion.decoding.sequence import DecodeState
from lfm2_diffusion.errors import RequestError


def answer(engine, shape, **fields):
    return engine.answer(Request(**{"prompt": "Say it.", "max_tokens": 8, "structured_outputs": shape} | fields))


def with_tokenizer(toy_folder, folder, change):
    shutil.copytree(toy_folder, folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    change(tokenizer)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return load(folder, threads=1)


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ({"grammar": 'root ::= [ab] x\nx ::= "c" x'}, "forces more than the limit"),
        ({"grammar": 'start: "a" start'}, "forces more than the limit"),
        ({"json": {"type": "array", "items": {"const": 1}, "minItems": 20000}}, "forces more than the limit"),
        ({"json": {"const": "word " * 2500}}, "forces more than the limit"),
        ({"grammar": 'start: "x" x\nx: /a{5000}/ x'}, "forces more than the limit"),
        ({"grammar": '%llguidance {"no_forcing": false}\nstart: /[xy]/ x\nx: /a{5000}/ x'}, "forces more than the"),
        ({"grammar": "start: /[xy]/ x\nx: <[3]> /a{5000}/ x"}, "forces more than the limit"),
        ({"json": {"type": "array", "items": {"const": "a" * 5000}, "minItems": 9999}}, "forces more than the limit"),
        ({"regex": "((ab){1000}){1000}"}, "too large"),
        ({"regex": "[xy]((ab){1000}){1000}"}, "too large"),
        ({"grammar": "start: /[ab]/ /[de]/ " + '"c"? ' * 2100}, "limit of the parser.*max is 2000"),
    ],
)
def test_a_grammar_without_an_end_in_reach_names_its_limit(way, shape, cause):
    with pytest.raises(RequestError, match=cause):
        answer(way[0], shape, show_schema=False, **way[1])


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ("start: %json " + json.dumps({"allOf": [{"pattern": f"a{at}"} for at in range(30)]}), "too many or too large"),
        ("start: T0\n" + "".join(f'T{at}: "a"? T{at + 1}\n' for at in range(1700)) + 'T1700: "b"', "the limit is 512"),
    ],
    ids=["patterns in an inline schema", "a chain of terminals"],
)
def test_a_grammar_that_is_dear_to_compile_is_refused_first(toy_engine, grammar, cause):
    with pytest.raises(RequestError, match=cause):
        toy_engine.plan(Request(prompt="Hi", structured_outputs={"grammar": grammar}))
    assert answer(toy_engine, {"grammar": 'start: "%json {" %json {"const": 1}'}).text == "%json {1"


@pytest.mark.parametrize("text", ['"a"', "/[ab]/", "/a{1,3}/"])
def test_an_end_token_may_end_a_grammar_but_not_stand_within_it(way, text):
    engine, fields = way
    end = engine.config.eos_token_ids[-1]
    for name in (engine.tokenizer.piece(end), f"<[{end}]>"):
        last = answer(engine, {"grammar": f"start: {text} {name}"}, **fields)
        assert last.finish_reason == "stop" and last.text in ("a", "b", "aa", "aaa")
    with pytest.raises(RequestError, match="after an end token"):
        answer(engine, {"grammar": f'start: {text} <[{end}]> "b"'}, **fields)


def test_a_grammar_cannot_ask_for_the_mask(way):
    with pytest.raises(RequestError, match="token that the model cannot write"):
        answer(way[0], {"grammar": f"start: /[ab]/ <[{way[0].config.blank_id}]>"}, **way[1])


def test_a_failure_of_the_parser_is_told_without_its_backtrace(causal_engine):
    with pytest.raises(RequestError, match=r"Try suffix= for that\.$"):
        answer(causal_engine, {"grammar": 'start: y\ny[stop="b"]: /a{1,2}b/'})


def test_the_empty_text_may_be_all_that_fits(way):
    last = answer(way[0], {"grammar": 'start: ""'}, **way[1])
    assert (last.text, last.finish_reason) == ("", "stop")


@pytest.mark.parametrize(
    "normalizer",
    [{"type": "NFC"}, {"type": "Lowercase"}, {"type": "Prepend", "prepend": " "}],
    ids=lambda one: one["type"],
)
def test_forced_text_is_spelt_to_the_byte_whatever_the_tokenizer_makes_of_it(toy_folder, tmp_path, normalizer):
    engine = with_tokenizer(toy_folder, tmp_path / "toy", lambda tokenizer: tokenizer.update(normalizer=normalizer))
    key = "A\u09ac\u09df\u09b8"
    schema = {"properties": {key: {"type": "boolean"}}, "required": [key], "additionalProperties": False}
    last = answer(engine, {"json": schema | {"type": "object"}}, max_tokens=40)
    assert (list(json.loads(last.text)), last.finish_reason) == ([key], "stop")


def test_a_byte_without_a_token_is_refused(toy_folder, tmp_path):
    def lose_the_byte(tokenizer):
        vocabulary = tokenizer["model"]["vocab"]
        vocabulary["zzzz"] = vocabulary.pop(chr(0x100 + 0x1D))

    engine = with_tokenizer(toy_folder, tmp_path / "toy", lose_the_byte)
    for regex in ("a\x1db c", "[ab]\x1db c"):
        with pytest.raises(RequestError, match="a byte or token that the model cannot write"):
            answer(engine, {"regex": regex})
    assert answer(engine, {"regex": "a\x1d?"}).text == "a"


def test_no_decoder_can_take_passes_without_end(toy_engine):
    class Endless(Bidirectional):
        def generate(self, canvas, traits):
            while True:
                yield Pass([0], 0, [1], [])

    plan, scheme = toy_engine.plan(Request(prompt="Hi", max_tokens=4)), Endless(toy_engine.config.scheme.denoiser)
    state = DecodeState(scheme, toy_engine.tokenizer, Traits(ridge_rows=1, bytes_per_position=1), plan)
    with pytest.raises(RuntimeError, match="more passes than its plan can need"):
        for _ in range(200):
            state.record([])
