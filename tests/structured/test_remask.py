"""Re-masking through the API keeps every character around the words that it replaces."""

import codecs
import json
import math
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lfm2_diffusion import Request
from lfm2_diffusion.web.lines import first_line, frame_line

PIECES = st.sampled_from(
    [
        *("\n    return total", "\n        x = 1", "\n  y", "\n\t\tbreak", "\tif a:", "\r\n", "\r\n    pass", "\n\n"),
        *(" the", "  two", " ", "Paris.", " 12", "(", "_", "\u00a0", "\u3000", "e\u0301"),
        *("😀", " 👩‍👩‍👧", "語です", " שלום", " привет", "नमस्ते"),
    ]
)
SPACES = set(" \t\r\n\u00a0\u3000")


@pytest.fixture(scope="module", params=["toy", "causal"])
def served(request):
    return request.getfixturevalue(f"{request.param}_server"), request.getfixturevalue(f"{request.param}_engine")


def shown(tokenizer, ids):
    """By slot, as the page has them: a split character is in the slot that completes it."""
    decoder = codecs.getincrementaldecoder("utf-8")()
    return [decoder.decode(tokenizer.token_bytes(token)) for token in ids]


@settings(max_examples=60)
@given(st.lists(PIECES, min_size=1, max_size=6), st.integers(0, 999), st.integers(1, 5), st.sampled_from([0.7, 1.5]))
def test_every_character_around_the_selected_words_stays(served, pieces, where, count, temperature):
    server, engine = served
    ids = engine.tokenizer.encode("".join(pieces))
    texts, first = shown(engine.tokenizer, ids), where % len(ids)
    stop = min(first + count, len(ids))
    before, selected, after = ("".join(part) for part in (texts[:first], texts[first:stop], texts[stop:]))
    lead, words, trail = re.fullmatch(r"(?s)(\s*)(.*?)(\s*)", selected).groups() if selected.strip() else ("", "", "")

    old = stop - first
    gap = {"replaces": ids[first:stop], "min_tokens": math.ceil(old / 2), "max_tokens": 2 * old + 4}
    canvas = [*ids[:first], gap, *ids[stop:]]
    done = server.generate(prompt="Where is Rome?", canvas=canvas, temperature=temperature, seed=where)[-1]

    match = re.fullmatch(f"(?s){re.escape(before + lead)}(.*){re.escape(trail + after)}", done["text"])
    assert match
    if words and done["finish_reason"] == "stop":
        # White space is not lengthened either, which would change an indent.
        assert not {(before + lead)[-1:], match[1][:1]} <= SPACES
        assert not {(trail + after)[:1], match[1][-1:]} <= SPACES
        assert "\n" in words or "\n" not in match[1]


def test_a_token_that_begins_the_next_character_does_not_take_it_along(served):
    server, engine = served
    ids = engine.tokenizer.encode("a😀b")
    assert len(ids) > 3, "the emoji is split"
    for stop in range(1, len(ids) - 1):
        assert server.generate(canvas=[{"replaces": ids[:stop]}, *ids[stop:]])[-1]["text"].endswith("😀b")


@pytest.mark.parametrize("indent", ["\n    ", "\n  ", "\n\t", "\n"])
def test_a_gap_after_an_indent_keeps_it_to_the_character(served, indent):
    for seed in range(3):
        text = served[0].generate(template=f"if a:{indent}___\nb", temperature=1, seed=seed)[-1]["text"]
        assert re.fullmatch(f"if a:{indent}\\S.*\nb", text)


def test_after_ids_a_gap_may_write_the_end_of_an_indent(served):
    server, engine = served
    [word] = engine.tokenizer.encode(" the")
    canvas = [*engine.tokenizer.encode("a:\n   "), {"max_tokens": 1}, *engine.tokenizer.encode("\n")]
    assert server.generate(canvas=canvas, logit_bias={word: 100})[-1]["text"] == "a:\n    the\n"


def test_replaced_ids_are_checked(served):
    reply = served[0].post("/api/generate", {"canvas": ["a", {"replaces": [10**7]}]})
    assert reply.status_code == 400 and "Token id 10000000" in reply.text


@pytest.mark.parametrize("old", ["Rome", "Rome\nis", "___", " Rome "])
def test_frame_0_asks_the_same_without_the_old_words(engine, old):
    def planned(canvas):
        plan = engine.plan(request := Request(prompt="Where?", canvas=canvas, seed=1))
        line = first_line(frame_line(engine.first_frame(plan), False, str), engine, request, plan)
        return json.loads(json.dumps(line["canvas"])), engine.answer(request).ids

    shared, ids = planned([*engine.tokenize("So"), {"replaces": engine.tokenize(old)}, *engine.tokenize("here.")])
    [gap] = (item for item in shared if isinstance(item, dict))
    assert set(engine.detokenize(gap["replaces"])) <= set("x_\n") and planned(shared) == (shared, ids)


def test_an_edit_is_never_a_blank(engine):
    blank = dict.fromkeys(engine.tokenize("_") + engine.tokenize("___"), 100)
    canvas = [{"replaces": engine.tokenize("Cows")}, " eat grass."]
    assert not engine.answer(Request(prompt="Hi", canvas=canvas, logit_bias=blank)).text.startswith("___")
