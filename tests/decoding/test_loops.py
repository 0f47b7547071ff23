"""Every decoder, on scripted logits."""

import math
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lfm2_diffusion import Request
from tests.decoding.scripted import play

WORDS = list(range(400, 600))
DECODERS = ["bidirectional", "diffusion", "shifted", "verified", "ar", "speculative"]


@pytest.fixture(scope="module", params=DECODERS)
def decode(request, toy_engine, causal_engine):
    engine = toy_engine if request.param == "bidirectional" else causal_engine
    mode = request.param if request.param in ("ar", "speculative") else "diffusion"
    denoiser = {"logit_shift": 1} if request.param in ("shifted", "verified") else None
    tolerance = 0.3 if request.param == "verified" else None

    def decode(script, strength=lambda slot: 20.0, **fields):
        return play(engine, script, strength, denoiser, mode=mode, tolerance=tolerance, **fields)

    decode.config, decode.tokenizer, decode.plan = engine.config, engine.tokenizer, engine.plan
    return decode


def check_frames(frames, length):
    assert [frame.step for frame in frames] == list(range(len(frames)))
    assert frames[0].tokens == (None,) * length
    for before, after in pairwise(frames):
        assert len(after.tokens) == length and before.finish_reason is None
        assert after.revealed == tuple(slot for slot in range(length) if before.ids[slot] != after.ids[slot])
        assert all(before.ids[slot] is None for slot in after.revealed)
        assert after.text.startswith(before.text)
    assert "".join(frames[-1].tokens).strip() == frames[-1].text


@settings(max_examples=25)
@given(st.integers(1, 60), st.integers(1, 70), st.integers(1, 70), st.integers(1, 33), st.sampled_from([0, 0.9, 1]))
def test_any_length_block_and_step_count_work_together(decode, length, block, steps, prompt, threshold):
    options = {"max_tokens": length, "block_size": block, "steps": steps, "threshold": threshold}
    frames, _ = decode(WORDS, lambda slot: 4.0 + slot * 7 % 11, prompt="?" * prompt, **options)
    check_frames(frames, length)
    last = frames[-1]
    assert (list(last.ids), last.finish_reason, last.completion_tokens) == (WORDS[:length], "length", length)


def test_a_threshold_that_is_never_met_still_ends(decode):
    frames, _ = decode(WORDS, lambda slot: 1e-3, max_tokens=50, block_size=16, steps=7, threshold=1)
    check_frames(frames, 50)
    assert list(frames[-1].ids) == WORDS[:50]


def test_an_empty_answer_is_empty(decode):
    last = decode([], max_tokens=192, block_size=64)[0][-1]
    assert (last.text, last.finish_reason, last.completion_tokens) == ("", "stop", 0)


def test_work_stops_once_nothing_left_of_the_end_is_masked(decode):
    frames, passes = decode(WORDS[:5], lambda slot: 2.0 if slot == 2 else 20.0, max_tokens=128, steps=128)
    check_frames(frames, 128)
    assert (list(frames[-1].ids[:5]), frames[-1].completion_tokens, frames[-1].finish_reason) == (WORDS[:5], 5, "stop")
    assert None in frames[-2].ids[:6] and len(passes) == frames[-1].step <= 6
    assert set(frames[-1].ids[32:]) == {None}


def test_split_characters_appear_whole(decode):
    assert len(decode.tokenizer.encode("🦊")) > 1
    frames, _ = decode("🦊 語", lambda slot: 5.0 + slot, max_tokens=len(decode.tokenizer.encode("🦊 語")), steps=16)
    assert frames[-1].text == "🦊 語"
    shown = {character for frame in frames for text in frame.tokens + frame.guesses for character in text or ""}
    assert shown == set("🦊 語")


@pytest.mark.parametrize(
    ("script", "stop", "text"), [("red, green, blue", "en, b", "red, gre"), ("Price: 5#", "##", "Price: 5#")]
)
def test_a_stop_string_neither_leaks_nor_swallows_text(decode, script, stop, text):
    frames, _ = decode(script, stop=stop, max_tokens=32)
    check_frames(frames, 32)
    assert frames[-1].text == text


@pytest.mark.parametrize(("steps", "pace"), [(None, 1), (32, 2)])
def test_a_pass_reveals_one_token_unless_steps_are_set_and_every_third_refreshes(toy_engine, steps, pace):
    frames, passes = play(toy_engine, WORDS, max_tokens=64, threshold=1, steps=steps)
    assert [len(frame.revealed) for frame in frames[1:]] == [pace] * (64 // pace)
    whole = len(passes[0].ids)
    refreshed = [min(whole - 64 + stop + 8, whole) for stop in (16, 32, 48, 64)]  # up to 8 rows past the block
    by_block = [[whole, *[16, 16, rows] * 5][: 16 // pace] for rows in refreshed]
    assert [len(pass_.ids) for pass_ in passes] == [rows for block in by_block for rows in block]
    assert all(pass_.ids[row] == 16 for pass_ in passes for row in pass_.outputs)
    assert {len(pass_.ids) for pass_ in play(toy_engine, WORDS, max_tokens=64, cache="none")[1]} == {whole}


def test_a_refresh_covers_all_that_changed_since_the_last(toy_engine):
    """Across blocks that are fixed in full, too. Otherwise it reaches 96 rows back."""
    _, passes = play(toy_engine, WORDS * 3, canvas=[None] * 16 + [450] * 128, max_tokens=176, steps=11)
    prompt = len(passes[0].ids) - 176
    assert [(pass_.start, pass_.stop - prompt) for pass_ in passes] == [(0, 176), (prompt, 176), (prompt + 64, 176)]


def test_a_marker_waits_for_the_words_before_it_however_sure_it_is(toy_engine):
    script = [*WORDS[:4], *toy_engine.config.scheme.late_ids, *WORDS[4:20]]
    frames, _ = play(
        toy_engine, script, lambda slot: 3.0 if script[slot % len(script)] in WORDS else 20.0, max_tokens=16
    )
    assert [frame.revealed for frame in frames[1:6]] == [(0,), (1,), (2,), (3,), (4,)]


def test_padding_past_the_end_is_neither_computed_nor_revealed(toy_engine):
    frames, passes = play(toy_engine, WORDS[:4], lambda slot: 20.0 if 4 <= slot < 7 else 3.0, steps=64)
    assert [frame.revealed for frame in frames[1:]] == [(4, 6), (5,), (0,), (1,), (2,), (3,)]
    assert [len(pass_.ids) for pass_ in passes[2:]] == [5, len(passes[0].ids) - 40, 5, 5]


@pytest.mark.parametrize("begun", ["\n[/", "\n[/Answer"])
def test_a_marker_that_padding_cuts_short_is_not_shown(toy_engine, begun):
    last = play(toy_engine, f"Paris.{begun}")[0][-1]
    assert (last.text, last.finish_reason) == ("Paris.", "stop")


@pytest.mark.parametrize("marker", ["\n[/Answer]\n\n", "[Question]", "[SYS]"])
def test_the_models_own_markers_end_an_answer(toy_engine, marker):
    last = play(toy_engine, f"Answer: Paris.{marker}More")[0][-1]
    assert (last.text, last.finish_reason) == ("Paris.", "stop")


def test_fixed_text_stays_and_no_end_comes_before_it(toy_engine, causal_engine):
    for engine in (toy_engine, causal_engine):
        frames, _ = play(engine, [], canvas=[450, None, None, 451], max_tokens=8)
        assert frames[0].ids[:4] == (450, None, None, 451)
        assert (frames[-1].ids[0], frames[-1].ids[3], frames[-1].completion_tokens) == (450, 451, 4)


@pytest.mark.parametrize("stray", ["<|pad|>", "<|im_end|>"])
@pytest.mark.parametrize("slot", [0, 3, 15])
def test_a_stray_end_gives_way_to_a_word_or_at_least_cuts_nothing(toy_engine, stray, slot):
    script = [*WORDS[:20], *toy_engine.config.closing_ids]
    script[slot] = {toy_engine.tokenizer.control_ids[stray]: 30.0, WORDS[slot]: 10.0}
    last = play(toy_engine, script)[0][-1]
    # The last slot of a block has no guess to its right.
    kept = [word for word in WORDS[:20] if word != WORDS[slot] or slot != 15]
    assert (last.text, last.finish_reason) == (toy_engine.tokenizer.decode(kept).strip(), "stop")


def test_a_growing_canvas_shows_the_model_64_slots_at_a_time(toy_engine):
    frames, passes = play(toy_engine, WORDS[:150], max_tokens=512, grow=True)
    prompt = len(toy_engine.plan(Request(prompt="Hi")).prompt.ids)
    assert list(dict.fromkeys(pass_.kv_end[0] - prompt for pass_ in passes)) == [64, 128, 192]
    assert list(frames[-1].ids[:150]) == WORDS[:150] and frames[-1].finish_reason == "stop"
    assert {pass_.kv_end[0] - prompt for pass_ in play(toy_engine, WORDS[:5], max_tokens=192)[1]} == {192}


def test_room_that_is_not_used_changes_no_pass(toy_engine, causal_engine):
    for engine in (toy_engine, causal_engine):
        roomy, short = (play(engine, WORDS[:20], max_tokens=length)[1] for length in (None, 64))
        assert [(pass_.ids, pass_.kv_end) for pass_ in roomy] == [(pass_.ids, pass_.kv_end) for pass_ in short]


def test_a_growing_canvas_shows_all_its_fixed_text(toy_engine):
    _, passes = play(toy_engine, WORDS[:80], canvas=[None, *WORDS[1:70]], max_tokens=512, grow=True)
    assert {pass_.kv_end[0] for pass_ in passes} == {len(toy_engine.plan(Request(prompt="Hi")).prompt.ids) + 128}


@pytest.mark.parametrize(
    ("order", "first"),
    [("confidence", 0), ("margin", 1), ("entropy", 2), (lambda guess: guess.slot + guess.entropy / 9, 3)],
)
def test_each_order_has_its_own_first(toy_engine, order, first):
    shares = [[0.6, 0.3, 0.1], [0.55, *[0.05] * 9], [0.5, 0.5], [0.25] * 4]
    script = [{WORDS[rank]: 30 + math.log(share) for rank, share in enumerate(slot)} for slot in shares]
    assert play(toy_engine, script, max_tokens=4, steps=4, order=order)[0][1].revealed == (first,)


def test_a_random_order_follows_the_seed(toy_engine):
    def order(seed):
        frames, _ = play(toy_engine, WORDS, max_tokens=8, steps=8, threshold=1, order="random", seed=seed)
        return [frame.revealed for frame in frames]

    assert order(1) == order(1) != order(2)


def test_the_settings_say_what_a_budget_became(decode):
    plan = decode.plan(Request(prompt="Hi", max_tokens=64, steps=3, block_size=8))
    assert (plan.settings["steps"], plan.denoising.block_steps) == (8, 1)
