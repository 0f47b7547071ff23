"""Gaps and suffixes whose edges lie inside a token, and the passes that search for them."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lfm2_diffusion import Request
from lfm2_diffusion.backends.passes import Pass, SampledToken
from lfm2_diffusion.decoding.causal.gap_preview import NEAR_TOKENS
from lfm2_diffusion.decoding.causal.scoring import Continuation, side_by_side
from lfm2_diffusion.decoding.gap_edges import Edges
from lfm2_diffusion.request.prompt import Raw

TEXT = "def the_capital(x):\r\n\tif x:\n        return 'Paris 語😀'\n\n    the capital of France\n"
FRANCE = "What is the capital of France?"


def middle(engine, prompt, suffix, **fields):
    *_, last = engine.run(engine.plan(Request(**fields), Raw(prompt, suffix=suffix)))
    return last


@pytest.mark.parametrize(
    ("template", "gap"),
    [
        ("The cap___al of France is Paris.", "it"),
        ("The capital of Fr___ is Paris.", "ance"),
        ("The ___tal of France is Paris.", "capi"),
        ("The capital of___is Paris.", "France"),
    ],
)
def test_a_gap_in_a_word_gets_its_part_of_the_word(toy_engine, template, gap):
    last = toy_engine.answer(Request(prompt=FRANCE, template=template))
    assert (last.text, last.gaps) == ("The capital of France is Paris.", (gap,))


@pytest.mark.parametrize(("prompt", "suffix", "wanted"), [("of t", "e sea", "h"), ("of ", " sea", "the")])
def test_a_middle_is_found_as_part_of_one_token(causal_engine, prompt, suffix, wanted):
    [word] = causal_engine.tokenizer.encode(" the")
    assert middle(causal_engine, prompt, suffix, max_tokens=len(wanted), logit_bias={word: 100}).text.startswith(wanted)


@pytest.mark.parametrize("seed", range(4))
def test_a_gap_between_letters_is_part_of_a_word_or_has_both_its_spaces(engine, seed):
    last = engine.answer(Request(template="un___able", temperature=1.5, seed=seed))
    own = last.text.removeprefix("un").removesuffix("able")
    assert last.finish_reason == "length" or own[0] == own[-1] == " " or not {*own} & {*" -.,"}


@settings(max_examples=40)
@given(st.integers(1, len(TEXT) - 1), st.integers(0, 12), st.integers(1, 6), st.sampled_from([0, 1]))
def test_a_text_may_be_cut_at_any_character(engine, start, size, most, temperature):
    prompt, suffix = TEXT[:start], TEXT[min(start + size, len(TEXT) - 1) :]
    last = middle(engine, prompt, suffix, max_tokens=most, temperature=temperature, seed=start)
    used = [token for slot, token in enumerate(last.ids[:most]) if slot not in last.unused]
    assert used and engine.tokenizer.decode(used) == last.text
    assert last.finish_reason == "length" or last.text.strip()


@settings(max_examples=60)
@given(st.integers(1, len(TEXT) - 1), st.integers(1, 12))
def test_the_tokens_of_a_whole_text_give_back_just_what_was_cut_from_it(causal_engine, start, size):
    """A model that writes as the tokenizer does, from where the edges have it begin."""
    tokenizer, stop = causal_engine.tokenizer, min(start + size, len(TEXT) - 1)
    plan = causal_engine.plan(Request(), Raw(TEXT[:start], suffix=TEXT[stop:]))
    [gap] = plan.task.gaps
    edges = Edges(gap, list(plan.prompt.ids))
    written = tokenizer.encode(TEXT[len(tokenizer.decode(edges.before)) :])
    candidate, found = edges.start, set()
    for token in written:
        endings = [edges.end_at(candidate, 0.0), edges.end_across(candidate, SampledToken(token, 0.0))]
        for ended, rest in filter(None, endings):
            own = tokenizer.decode(ended.own_ids)
            assert (TEXT[:start] + own + TEXT[stop:]).startswith(tokenizer.decode([*edges.before, *ended.ids, *rest]))
            found.add(own)
        if not (candidate := edges.after(candidate, SampledToken(token, 0.0))):
            break
    cut = TEXT[start:stop]
    doubles_a_space = "  " in TEXT[stop - 1 : stop + 1] + "|" + TEXT[start - 1 : start + 1]
    assert cut in found or not cut.strip() or doubles_a_space


def test_each_branch_gets_the_logits_that_it_would_have_alone(causal_engine):
    def logits(pass_):
        return np.array(backend.run([(backend.new_cache(64), pass_)])[0])

    def causal(ids, outputs):
        return Pass(ids, 0, range(1, len(ids) + 1), range(len(ids) - outputs, len(ids)), None)

    backend, text = causal_engine.backend, [300, 301, 302]
    asked = [((310, 311, 312), 1), ((310, 311, 313, 314), 3), ((320,), 2), ((310, 311), 1)]
    asked = [Continuation(*one) for one in asked]
    branches, outputs = side_by_side(causal(text, 1), asked, room=61, side_rows=9)
    together = logits(branches.pass_(None))
    for (ids, count), own in zip(asked, outputs, strict=True):
        assert np.allclose(together[own], logits(causal([*text, *ids], count)), atol=1e-3)
    assert len(side_by_side(causal(text, 1), asked, room=7, side_rows=9)[1]) == 3
    assert len(side_by_side(causal(text, 1), asked, room=61, side_rows=3)[1]) == 2


def test_the_start_of_a_long_prompt_stays_in_the_prefix_cache(causal_engine):
    prompt = "".join(f"x{line} = the sea\n" for line in range(50))
    first, again = (middle(causal_engine, prompt, suffix, max_tokens=3) for suffix in ("\nthe end", "\nanother end"))
    assert again.cached_tokens >= len(causal_engine.tokenizer.encode(prompt)) - NEAR_TOKENS - 3 > first.cached_tokens


def test_a_middle_needs_no_room_beyond_its_own_text(engine):
    prompt, suffix = TEXT[:30], TEXT[40:]
    plan = engine.plan(Request(max_tokens=4), Raw(prompt, suffix=suffix))
    needed = len(plan.prompt.ids) + 4 + len(plan.prompt.tail_ids)
    tight = replace(engine, planner=replace(engine.planner, max_model_len=needed))
    assert middle(tight, prompt, suffix, max_tokens=4).text
