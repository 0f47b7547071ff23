"""Denoising that the causal model verifies, on scripted logits."""

import math
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.accuracy.denoising import watch
from lfm2_diffusion import Request
from lfm2_diffusion.tasks.read import ReadRequest
from tests.decoding.scripted import play, views

WORDS = list(range(400, 600))
WRONG = 700
ORDERS = ["confidence", "left_to_right", "entropy", "margin", "random"]
AS_SMOL = {"neighbour_rule": True, "block_size": 8, "threshold": 0.2, "tolerance": 0.2}


@pytest.fixture(scope="module", params=[True, False], ids=["shifted", "in place"])
def write(request, causal_engine):
    def write(script, **options):
        denoiser = {"logit_shift": int(request.param), "use_lora": True}
        return play(causal_engine, script, denoiser=denoiser, config=AS_SMOL, **{"max_tokens": 16} | options)

    write.config = causal_engine.config
    return write


def sure_of(*slots, **wrong):
    """A denoiser that knows the words, and is the surer of a slot the earlier it is listed."""
    guesses = [{word: 3.0} for word in WORDS]
    for rank, slot in enumerate(slots):
        guesses[slot] = {wrong.get(f"at{slot}", WORDS[slot]): 12.0 - rank}
    return guesses


def test_the_surest_guess_comes_first_and_is_no_text_until_it_is_verified(write):
    frames, _ = write(WORDS, guesses=sure_of(2))
    assert frames[1].ids[:4] == (None, None, WORDS[2], None) and frames[1].completion_tokens == 0
    assert list(frames[-1].ids) == WORDS[:16]
    assert [frame.step for frame in frames if 2 in frame.revealed] == [1]
    assert {name: watch(frames)[name] for name in ("early", "taken_back")} == {"early": 1, "taken_back": 0}


def test_every_mask_of_the_block_shows_a_guess(write):
    frames, _ = write(WORDS, guesses=sure_of(1, 3, at1=WRONG))
    assert frames[1].block == (0, 7)
    for frame in frames[1:]:
        assert all(frame.tokens[slot] or frame.guesses[slot] for slot in range(*frame.block))


@pytest.mark.parametrize(
    ("share", "tolerance", "stands"),
    [(0.31, 0.3, True), (0.29, 0.3, False), (0.99, 1, False), (1e-6, 0, True), (1e-6, 0.01, False)],
)
def test_a_draft_stands_if_it_has_its_share_of_the_best_probability(write, share, tolerance, stands):
    script = [*WORDS[:2], {WORDS[2]: 20.0, WRONG: 20.0 + math.log(share)}, *WORDS[3:]]
    frames, _ = write(script, guesses=sure_of(2, at2=WRONG), tolerance=tolerance)
    assert list(frames[-1].ids) == [*WORDS[:2], WRONG if stands else WORDS[2], *WORDS[3:16]]
    assert [frame.corrected for frame in frames if frame.corrected] == ([] if stands else [(2,)])


@pytest.mark.parametrize("still_wanted", [True, False])
def test_a_slip_is_replaced_and_what_followed_is_masked_again_unless_it_is_still_wanted(write, still_wanted):
    guesses = sure_of(2, 4, at2=WRONG)
    guesses[0] = {WORDS[0]: 20.0}

    def after_each(frame):
        if frame.corrected and not still_wanted:
            guesses[4] = {WRONG + 1: 3.0}

    frames, _ = write(WORDS, guesses=guesses, after_each=after_each)
    [step] = [frame.step for frame in frames if frame.corrected]
    assert frames[step - 1].ids[:5] == (*WORDS[:2], WRONG, None, WORDS[4])
    assert frames[step].ids[:4] == (*WORDS[:3], None) and frames[step].revealed == frames[step].corrected == (2,)
    assert frames[step + 1].ids[4] == (WORDS[4] if still_wanted else None)
    assert all(frames[-1].text.startswith(frame.text) for frame in frames)
    assert watch(frames)["taken_back"] == 2 - still_wanted


@pytest.mark.parametrize(("share", "first"), [(0.5, WRONG), (0.1, WORDS[0])])
def test_the_denoiser_picks_the_first_mask_among_what_is_tolerated(write, share, first):
    script = [{WORDS[0]: 20.0, WRONG: 20.0 + math.log(share)}, *WORDS[1:]]
    frames, _ = write(script, guesses=sure_of(0, at0=WRONG))
    assert frames[1].ids[0] == frames[-1].ids[0] == first


@pytest.mark.parametrize("narrowing", [{"top_k": 1}, {"top_p": 0.4}, {"min_p": 0.95}])
def test_no_token_stands_that_could_not_be_drawn(write, narrowing):
    script = [{word: 20.0, word + 300: 19.9} for word in WORDS]
    frames, _ = write(script, guesses=[word + 300 for word in WORDS], temperature=1, seed=0, **narrowing)
    assert list(frames[-1].ids) == WORDS[:16]


def test_only_the_surest_of_near_masks_keeps_a_guess_that_they_share(write):
    guesses = [WORDS[0], {WORDS[2]: 11.0, WORDS[1]: 10.0}, WORDS[2], {WORDS[2]: 11.0, WORDS[3]: 10.0}, *WORDS[4:]]
    frames, _ = write(WORDS, guesses=guesses)
    assert [choice.id for choice in frames[1].samples[:4]] == WORDS[:4]


def test_a_draft_that_stood_one_slot_off_is_not_shown_twice(write):
    frames, _ = write(WORDS, guesses=sure_of(2, at2=WORDS[1]))
    assert frames[1].ids[2] == WORDS[1] and all(frame.ids.count(WORDS[1]) < 2 for frame in frames)


def test_only_the_causal_model_ends_an_answer(write):
    end = write.config.eos_token_ids[0]
    script = [{word: 20.0, end: 19.9} for word in WORDS[:9]]
    last = write(script, guesses=[end] * 16)[0][-1]
    assert (last.completion_tokens, last.finish_reason) == (9, "stop")


def test_steps_set_the_pace(write):
    passes = [len(write(WORDS, max_tokens=48, steps=steps, threshold=1)[1]) for steps in (48, 24, 12)]
    assert passes[0] >= 48 and 24 <= passes[1] <= 26 and 12 <= passes[2] <= 16


@settings(max_examples=60)
@given(
    st.lists(st.tuples(*[st.integers(400, 405)] * 2, st.integers(3, 12)), min_size=1, max_size=24),
    st.sampled_from(ORDERS),
    st.integers(1, 24),
    st.integers(1, 12),
)
def test_in_any_order_and_at_any_pace_every_token_is_checked_against_the_text_before_it(
    write, slots, order, steps, block
):
    script, guesses = [wanted for wanted, _, _ in slots], [{guess: logit} for _, guess, logit in slots]
    options = {"max_tokens": len(script), "order": order, "steps": steps, "block_size": block, "seed": 0}
    frames, passes = write(script, guesses=guesses, **options)
    assert list(frames[-1].ids) == script and len(passes) <= 4 * len(script)
    prompt = passes[0].ids[: passes[0].outputs[0] + 1]
    checked = []
    for before, frame, pass_, seen in zip(frames, frames[1:], passes, views(passes), strict=False):
        checked, window = checked + seen[: pass_.prefix_rows], seen[pass_.prefix_rows :]
        assert all(prompt + script[:slot] in checked for slot in range(frame.completion_tokens))
        replaced = (slot for slot in frame.revealed if before.ids[slot] is not None)
        assert frame.corrected == tuple(replaced)
        # The window sees the canvas as the last frame showed it, but for the drafts that followed a slip.
        hidden = (*before.ids, None).index(None) if before.corrected else len(script)
        shown = prompt + [
            write.config.blank_id if one is None or at > hidden else one for at, one in enumerate(before.ids)
        ]
        assert all(view == shown[: len(view)] for view in window)


def test_fixed_text_is_never_corrected_nor_a_gap_that_leads_up_to_it(write):
    canvas = [WRONG, *[None] * 20, WRONG + 1]
    guesses = [word + 100 for word in WORDS]
    frames, _ = write(WORDS, guesses=guesses, canvas=canvas, max_tokens=30, block_size=4, tolerance=1)
    assert list(frames[-1].ids) == [WRONG, *WORDS[1:17], *guesses[17:21], WRONG + 1, *WORDS[22:30]]


@pytest.mark.parametrize(
    ("fields", "extras", "tolerance", "threshold"),
    [
        ({}, {}, 0.2, 0.2),
        ({"steps": 8, "order": "random"}, {}, 0.2, 0.2),
        ({"canvas": ["Hi"], "max_tokens": 9}, {}, 0.2, 0.2),
        ({"canvas": [None, "Hi"]}, {}, 0.2, 0.9),
        ({"tolerance": 0}, {}, 0, 0.9),
        ({"tolerance": 0, "threshold": 0.3}, {}, 0, 0.3),
        ({}, {"lay_out": ReadRequest(length=4).lay_out}, 0, 0.9),
    ],
)
def test_only_a_tolerance_of_0_or_a_read_turns_verification_off(causal_engine, fields, extras, tolerance, threshold):
    planner = replace(causal_engine.planner, config=replace(causal_engine.config, **AS_SMOL))
    plan = planner.plan(Request(prompt="Hi", **fields), **extras)
    assert (plan.denoising.tolerance, plan.denoising.threshold) == (tolerance, threshold)
