import json

import pytest

from lfm2_diffusion import Request
from lfm2_diffusion.structured.grammar import MAX_DIGITS


def with_a_love_of_sevens(way, **shape):
    engine, fields = way
    [seven] = engine.tokenizer.encode("7")
    request = Request(prompt="How many?", structured_outputs=shape, logit_bias={seven: 100}, max_tokens=160, **fields)
    return engine.answer(request)


@pytest.mark.parametrize("shape", [{"json": {"type": "integer"}}, {"json": {"type": "number"}}, {"regex": r"\d+"}])
def test_a_number_does_not_run_on(way, shape):
    last = with_a_love_of_sevens(way, **shape)
    assert last.finish_reason == "stop" and json.loads(last.text)
    assert last.text.startswith("7" * MAX_DIGITS) and "7" * (MAX_DIGITS + 1) not in last.text


@pytest.mark.parametrize("shape", [{"regex": r"\d{50}"}, {"regex": r"[a-z7]{1,50}"}])
def test_digits_go_on_where_they_must_and_in_free_text(way, shape):
    assert with_a_love_of_sevens(way, **shape).text == "7" * 50
