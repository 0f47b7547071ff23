"""Drafting and verifying, by the passes that they ask for."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lfm2_diffusion import Request
from lfm2_diffusion.backends.passes import Traits
from lfm2_diffusion.decoding.causal.speculative import verify
from lfm2_diffusion.decoding.causal.speculative.budget import RowBudget
from lfm2_diffusion.decoding.causal.speculative.ngram import MAX_MATCHES, NgramProposer
from lfm2_diffusion.decoding.causal.speculative.proposer import combined
from lfm2_diffusion.decoding.load import Load
from lfm2_diffusion.models import drafts_file
from tests.decoding.scripted import play, views
from tests.serving import ROOT

WORDS = list(range(400, 600))
WRONG = 700
TEXT = "The quick brown fox jumps over the lazy dog, and then it runs back home to sleep."


@pytest.fixture(scope="module", params=[True, False], ids=["shifted", "in place"])
def write(request, causal_engine):
    def write(script, mode="speculative", **options):
        options = {"max_tokens": 64} | options
        return play(causal_engine, script, denoiser={"logit_shift": int(request.param)}, mode=mode, **options)

    write.tokenizer, write.config = causal_engine.tokenizer, causal_engine.config
    return write


def settled(frames):
    """How many tokens each pass of speculation added."""
    return [len(frame.revealed) for frame in frames[1:]]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("options", [{"mode": "speculative"}, {"mode": "diffusion", "tolerance": 1}])
def test_sampled_speculation_writes_the_tokens_and_logprobs_of_ar(causal_engine, seed, options):
    def written(**fields):
        request = Request(prompt="Hi", temperature=0.4, top_p=0.9, seed=seed, max_tokens=40, details=True, **fields)
        last = [*causal_engine.generate(request)][-1]
        return last.ids, last.samples

    assert written(**options) == written(mode="ar")


def test_one_pass_checks_a_draft_and_makes_the_next(write):
    frames, passes = write(WORDS, block_size=8)
    assert len(passes) < 16 and all(frame.revealed for frame in frames[1:])
    for frame, pass_ in zip(frames[1:-2], passes, strict=False):
        assert any(frame.guesses)
        assert list(pass_.use_lora) == [token == write.config.blank_id for token in pass_.ids]
        assert not any(pass_.use_lora[: pass_.prefix_rows])


@pytest.mark.parametrize("kept", range(4))
def test_a_draft_is_kept_up_to_its_first_mistake(write, kept):
    guesses = [WRONG if slot == 1 + kept else word for slot, word in enumerate(WORDS)]
    frames, passes = write(WORDS, guesses=guesses, block_size=4, ridge_rows=200)
    assert passes[1].ids[:4] == [WORDS[0], *guesses[1:4]] and passes[1].prefix_rows >= 4
    assert settled(frames)[:2] == [1, kept + 1]
    assert (passes[2].start, passes[2].ids[0]) == (passes[1].start + kept + 1, WORDS[kept + 1])
    assert list(frames[-1].ids) == WORDS[:64]


def test_a_second_choice_and_what_follows_it_are_kept_too_and_then_run_in_their_place(write):
    guesses = [WORDS[0], {WRONG: 20.0, WORDS[1]: 19.5}, *WORDS[2:]]
    frames, passes = write(WORDS, guesses=guesses)
    assert passes[1].ids[1] == WRONG and {*WORDS[1:3]} <= {*passes[1].ids[passes[1].prefix_rows :]}
    assert settled(frames)[:2] == [1, 3]
    assert (passes[2].start, passes[2].ids[:3]) == (passes[1].start + 1, WORDS[1:4])


@pytest.mark.parametrize("length", range(1, 8))
def test_an_end_inside_a_draft_ends_the_answer_there(write, length):
    end = write.config.eos_token_ids[0]
    frames, passes = write([*WORDS[:length], end, *WORDS[100:]], ridge_rows=200)
    assert (frames[-1].completion_tokens, frames[-1].finish_reason) == (length, "stop")
    assert set(frames[-1].ids[length + 1 :]) == {None} and max(frames[-1].revealed) == length
    assert not any(end in pass_.ids for pass_ in passes[1:])


@pytest.mark.parametrize("slots", range(1, 8))
def test_no_row_is_spent_on_the_last_slot_or_past_it(write, slots):
    frames, passes = write(WORDS, max_tokens=slots, ridge_rows=200)
    assert list(frames[-1].ids) == WORDS[:slots] and len(passes) == min(slots, 2)
    assert not any(WORDS[slots - 1] in pass_.ids for pass_ in passes[1:])
    assert max(frame.block[1] for frame in frames) == slots


@settings(max_examples=40)
@given(st.lists(st.tuples(*[st.integers(400, 405)] * 3), min_size=1, max_size=40), st.sampled_from([3.5, 14, 200]))
def test_every_row_that_settles_a_slot_sees_exactly_the_text_before_it(write, slots, ridge_rows):
    script = [wanted for wanted, _, _ in slots]
    guesses = [{second: 19.5, first: 20.0} for _, first, second in slots]
    frames, passes = write(script, guesses=guesses, max_tokens=len(script), ridge_rows=ridge_rows)
    assert list(frames[-1].ids) == script
    prompt, mask = passes[0].ids[: passes[0].outputs[0] + 1], write.config.blank_id
    for frame, pass_, seen in zip(frames[1:], passes, views(passes), strict=True):
        causal = [view for view, use_lora in zip(seen, pass_.use_lora, strict=True) if not use_lora]
        assert all(prompt + script[:slot] in causal for slot in frame.revealed)
        assert not any(mask in view for view in causal)
        # Masks follow some causal row's text, and see nothing else but each other.
        assert all(view[: view.index(mask)] in causal for view in seen if mask in view)
        assert all(set(view[view.index(mask) :]) == {mask} for view in seen if mask in view)


def test_dear_rows_make_small_trees_and_hopeless_guesses_get_no_row(write):
    unsure = [{word: 20.0, WRONG: 19.0, WRONG + 1: 18.0} for word in WORDS]
    sizes = [len(write(WORDS, guesses=unsure, ridge_rows=ridge_rows)[1][3].ids) for ridge_rows in (3.5, 14, 200)]
    assert sizes[0] < sizes[1] < sizes[2]
    _, passes = write(WORDS, guesses=[{WRONG: 0.1}] * 64, ridge_rows=3.5)
    assert {pass_.prefix_rows for pass_ in passes[1:]} == {1}
    assert sum(len(pass_.ids) == 1 for pass_ in passes) > len(passes) / 2


def test_a_row_costs_more_in_company_after_a_long_text_and_once_drafts_have_failed():
    budget = RowBudget(Traits(ridge_rows=14, bytes_per_position=1, attention_cost=1e-4))
    alone, four, crowd = (budget.price(Load(rows, rows), 0) for rows in (0, 3, 63))
    assert alone < four < crowd and alone < 0.15 and crowd > 0.85
    assert budget.price(Load(), 4000) > alone < budget.price(Load(prefill_rows=64), 0)
    for _ in range(10):
        budget.record(8, promised=2.0, accepted=0)
    assert budget.price(Load(), 0) > 3 * alone


def test_text_that_stands_in_the_prompt_is_drafted_without_a_mask(write):
    script = write.tokenizer.encode(" " + TEXT)
    frames, passes = write(script, prompt=f"Repeat: {TEXT}", block_size=1)
    assert frames[-1].text == TEXT and len(passes) < len(script) / 4
    assert not any(any(pass_.use_lora) for pass_ in passes)


def test_a_prediction_is_drafted_from_the_first_pass_and_found_again_after_a_change(write):
    predicted = write.tokenizer.encode(TEXT)
    frames, passes = write(TEXT, prediction=TEXT, block_size=1)
    assert settled(frames)[0] > 4 and frames[-1].predicted_tokens == len(predicted)

    frames, passes = write([*predicted[:10], WRONG, *predicted[11:]], prediction=TEXT, block_size=1)
    assert len(predicted) - 3 <= frames[-1].predicted_tokens < len(predicted) and len(passes) < len(predicted) / 3
    assert write(WORDS, prediction=TEXT)[0][-1].predicted_tokens < 3


def test_what_a_prediction_foresaw_past_a_stop_is_rejected(write):
    last = write(TEXT, prediction=TEXT, stop=" brown", ridge_rows=200)[0][-1]
    assert last.text == "The quick" and last.ids[last.completion_tokens + 3] is not None
    assert last.predicted_tokens == last.completion_tokens


@given(st.lists(st.integers(0, 3), max_size=MAX_MATCHES // 2), st.lists(st.integers(0, 3), min_size=1, max_size=16))
def test_the_lookup_finds_the_longest_and_latest_match(prompt, answer):
    ngram = NgramProposer(prompt, ())
    for token in answer:
        ngram.append(token)
    found = [
        (length, part, at, text[at])
        for part, text in enumerate((prompt, answer))
        for at in range(1, len(text))
        for length in range(1, min(at, len(answer)) + 1)
        if text[at - length : at] == answer[-length:]
    ]
    assert list(ngram.propose(())) == ([max(found)[-1]] if found else [])


@pytest.mark.parametrize(
    ("proposals", "expected"),
    [
        ([], {}),
        ([{1: 0.5, 2: 0.2}, {}], {1: 0.5, 2: 0.2}),
        ([{1: 0.5, 2: 0.2}, {3: 0.9}], {1: 0.05, 2: 0.02, 3: 0.9}),
        ([{1: 0.5, 2: 0.2}, {1: 0.6}], {1: 0.8, 2: 0.08}),
        ([{1: 0.8}, {2: 0.5}, {3: 0.25, 4: 0.25}], {1: 0.2, 2: 0.25, 3: 0.25, 4: 0.25}),
    ],
)
def test_earlier_proposers_share_the_probability_that_a_later_one_leaves(proposals, expected):
    assert combined(iter(proposals)) == pytest.approx(expected)


@pytest.mark.parametrize("is_fitted", [False, True])
def test_an_added_proposer_drafts_beside_the_models_own(causal_engine, monkeypatch, is_fitted):
    class Oracle(list):
        def propose(self, path, least):
            return {WORDS[len(self) + len(path)]: 1.0}

    statistics = drafts_file.read(ROOT / "tests/data/drafts-v1", causal_engine.config.vocab_size) if is_fitted else None
    config = {"scheme": replace(causal_engine.config.scheme, draft_statistics=statistics)}

    def passes():
        return len(
            play(causal_engine, WORDS, guesses=[WRONG] * 99, config=config, mode="speculative", max_tokens=48)[1]
        )

    alone = passes()
    monkeypatch.setattr(verify, "MORE_PROPOSERS", [lambda params: Oracle()])
    assert bool(statistics) == is_fitted and passes() <= 3 < alone / 4
