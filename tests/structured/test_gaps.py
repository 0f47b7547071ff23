"""Gaps, and the promise that fixed text stays."""

import re
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lfm2_diffusion import Request
from lfm2_diffusion.request.prompt import Raw

TEXTS = st.sampled_from(["    a = 1\n", " Paris", "Answer: ", "is ", "[/Answer]", "語...", "\n", "(", " STOP "])
GAPS = st.sampled_from([{}, {"max_tokens": 2}, {"min_tokens": 0, "max_tokens": 3}, {"regex": "[0-9]/x"}])


def last_frame(engine, **fields):
    frames = list(engine.generate(Request(**fields)))
    assert all(after.text.startswith(before.text) for before, after in pairwise(frames))
    assert "".join(frames[-1].tokens) == frames[-1].text
    return frames[-1]


@settings(max_examples=60)
@given(st.lists(TEXTS | GAPS | st.integers(1, 20), min_size=1, max_size=5), st.sampled_from([0, 1]), st.integers(0, 99))
def test_fixed_text_is_never_lost_cut_or_trimmed(engine, parts, temperature, seed):
    canvas = [item for part in parts for item in ([None] * part if isinstance(part, int) else [part])]
    last = last_frame(engine, prompt="Where is Rome?", canvas=canvas, stop="STOP", temperature=temperature, seed=seed)
    pattern = ""
    for part, following in zip(parts, [*parts[1:], None], strict=True):
        may_vanish = isinstance(following, dict) and following.get("min_tokens") == 0 and str(part).endswith(" ")
        pattern += re.escape(part) + "?" * may_vanish if isinstance(part, str) else "(.*)"
    assert (match := re.fullmatch(pattern, last.text, re.DOTALL))
    if engine.config.end_markers and "[/Answer]" not in parts:
        assert not any(marker in written for written in match.groups() for marker in engine.config.end_markers)


def test_a_marker_ends_only_the_masks_that_it_is_in(toy_engine):
    assert (
        last_frame(toy_engine, prompt="Where is Rome?", canvas=[None] * 20 + [" Paris"]).text
        == "Rome is in Italy. Paris"
    )


@pytest.mark.parametrize(
    ("prompt", "template", "gaps"),
    [
        ("Where is Rome?", "___ is in _______.", ("Rome", "Italy")),
        ("What is the capital of France?", "The ___ is Paris.", ("capital of France",)),
        ("What is the capital of France?", "\ufeffThe ___ of France is Paris.", ("capital",)),
    ],
)
def test_a_gap_finds_its_length(toy_engine, prompt, template, gaps):
    last = last_frame(toy_engine, prompt=prompt, template=template)
    assert (last.gaps, last.finish_reason) == (gaps, "stop")
    assert last.completion_tokens - last.unused_slots == len(toy_engine.tokenizer.encode(last.text))


@pytest.mark.parametrize("seed", range(6))
def test_a_gap_is_not_empty_and_joins_with_single_spaces(engine, seed):
    last = last_frame(engine, template="___ a ___ ___, b ___", temperature=1, seed=seed)
    assert all(gap and gap == gap.strip() and "\n" not in gap for gap in last.gaps)
    assert last.text == "{} a {} {}, b {}".format(*last.gaps)


def test_a_gap_keeps_to_its_regex_or_choices(engine):
    last = last_frame(engine, canvas=["a ", {"regex": "[0-9]{3}/\n"}, "b ", {"choice": ["New York", "語"]}])
    assert re.fullmatch(r"a [0-9]{3}/\nb (New York|語)", last.text) and last.finish_reason == "stop"


def test_bounds_and_masks_among_gaps_are_kept_to_the_token(engine):
    last = last_frame(engine, canvas=[{"min_tokens": 3, "max_tokens": 3, "regex": "[a-z]+"}, ".", None, None])
    assert (len(last.gaps), last.completion_tokens, last.unused_slots) == (2, 6, 0)


def test_a_gap_without_room_says_length_and_the_rest_stays(engine):
    last = last_frame(engine, canvas=["a ", {"regex": "[0-9]{40}", "max_tokens": 2}, " b"])
    assert last.finish_reason == "length" and re.fullmatch("a [0-9]* b", last.text)


def test_a_suffix_is_a_gap_of_at_most_max_tokens(engine):
    plan = engine.plan(Request(max_tokens=5), Raw("The city of ", suffix=" is old."))
    *_, last = engine.run(plan)
    assert 1 <= last.completion_tokens - last.unused_slots <= 5
    assert last.text.strip() and not last.text.startswith(" ") and not last.text.endswith(" ")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"template": "No gap__here"}, "has no gap"),
        ({"template": "___", "canvas": ["a"]}, "not both"),
        ({"template": "___ " * 33}, "the limit is 32"),
        ({"template": "a ___", "max_tokens": 4}, "more than max_tokens"),
        ({"canvas": [{"max_tokens": 10**9}]}, "limit of 512 slots"),
        ({"canvas": [{"min_tokens": 3, "max_tokens": 2}]}, "more than max_tokens"),
        ({"canvas": [{"regex": "("}]}, "unclosed group"),
        ({"canvas": [{"regex": "a\\"}]}, "cannot be honoured"),
        ({"canvas": ["a ", {}], "closed": False}, "closed cannot be false"),
        ({"template": "a ___", "closed": False}, "closed cannot be false"),
        ({"canvas": ["x ", {"regex": "a{20000}"}] * 32}, "too large"),
        ({"canvas": [{"length": 3}]}, "length"),
    ],
)
def test_a_bad_gap_is_refused_by_name(toy_engine, fields, cause):
    with pytest.raises(ValueError, match=cause):
        toy_engine.generate(Request(**fields))
