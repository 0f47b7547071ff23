import unicodedata

import pytest

from lfm2_diffusion import Request


@pytest.mark.parametrize(
    ("fields", "field", "words"),
    [
        ({"prompt": " \n"}, "prompt", "empty prompt"),
        ({"prompt": "?" * 5000}, "prompt", "the limit is 4096"),
        ({"prompt": "?" * 5_000_000}, "prompt", "characters; the limit is 4096"),
        ({"messages": [{"role": "user", "content": "Hi"}]}, "prompt", "not both"),
        ({"max_tokens": 513}, "max_tokens", "the limit is 512"),
        ({"mode": "ar"}, "mode", "It has: diffusion"),
        ({"canvas": [853]}, "canvas", "from 0 to 852"),
        ({"canvas": [None] * 513}, "canvas", "limit of 512"),
        ({"canvas": ["x" * 9000] * 2}, "canvas", "18000 characters; the limit is 512"),
        ({"prompt": "a" + "\u0301\u0316" * 20_000}, "prompt", "limit of 256 combining marks"),
        ({"prompt": "a" + "\u0f73" * 257}, "prompt", "limit of 256 combining marks"),
        ({"canvas": ["a" + "\u0301" * 257]}, "canvas", "limit of 256 combining marks"),
        ({"canvas": [None] * 9, "max_tokens": 8}, "canvas", "more than max_tokens"),
    ],
)
def test_a_request_that_cannot_be_served_is_refused_before_any_frame(toy_engine, fields, field, words):
    with pytest.raises(ValueError, match=words) as caught:
        toy_engine.generate(Request(**{"prompt": "Hi"} | fields))
    assert caught.value.field == field


def test_a_prompt_as_people_type_it_is_the_clean_prompt(toy_engine):
    clean = "Café?\nOui."
    typed = "\ufeff " + unicodedata.normalize("NFD", clean).replace("\n", "\r\n") + "\r\n"
    assert toy_engine.plan(Request(prompt=typed)).prompt.ids == toy_engine.plan(Request(prompt=clean)).prompt.ids


def test_steps_follow_the_length_and_a_seed_is_drawn(toy_engine):
    first, second = (toy_engine.plan(Request(prompt="Hi", max_tokens=length)) for length in (None, 101))
    assert (len(first.canvas), first.denoising.steps) == (512, 512)
    assert second.denoising.steps == 101
    assert toy_engine.plan(Request(prompt="Hi", max_tokens=101, steps=51)).denoising.steps == 56  # seven equal blocks
    assert first.sampling.seed != second.sampling.seed


def test_a_canvas_of_too_many_items_is_refused_before_any_is_read():
    with pytest.raises(ValueError, match="at most 4096 items"):
        Request(prompt="Hi", canvas=[""] * 340_000)


def test_many_accents_are_fine_where_they_do_not_pile_up(toy_engine):
    assert toy_engine.plan(Request(prompt="e\u0301" * 600 + "a" + "\u0316" * 256)).prompt.ids
