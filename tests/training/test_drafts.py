"""The counts and the scorer: how they are made, stored and used."""

import math
import random
import shutil
from collections import Counter as Tally
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from lfm2_diffusion import LoadError, Request, load
from lfm2_diffusion.backends.passes import SampledToken
from lfm2_diffusion.decoding.causal.speculative.counts import ORDERS
from lfm2_diffusion.decoding.causal.speculative.masks import MaskProposer
from lfm2_diffusion.decoding.causal.speculative.ngram import NgramProposer
from lfm2_diffusion.decoding.causal.speculative.rescoring import Evidence, FeatureReader, RescoringProposer
from lfm2_diffusion.models import drafts_file
from lfm2_diffusion.training import counting, drafts, scorer
from lfm2_diffusion.training.chats import Chat
from tests.causal_checkpoints import write_denoiser

FROZEN = Path(__file__).parent.parent / "data/drafts-v1"
VOCAB_SIZE = 100
GREEDY = SimpleNamespace(likeliest=lambda sample: sample.alternatives)  # all that is used of `SamplingParams`


def sure_chat(prompt, answer):
    return Chat(prompt, answer, True, [[(token, 0.0)] for token in answer])


def counts_of(chats, earlier=None):
    counter = counting.Counter(earlier)
    for chat in chats:
        counter.add(chat)
    return counter.counts()


def followers(counts, text):
    """By order."""
    return [dict(zip(counts.followers[span], counts.counts[span], strict=True)) for span, _ in counts.find(text)]


def guess_of(*tokens):
    """They are equally likely."""
    listed = tuple((token, -math.log(len(tokens))) for token in tokens)
    return SampledToken(*listed[0], listed)


def proposals_after(statistics, token, guess):
    evidence, weights = statistics
    masks = MaskProposer(GREEDY)
    proposer = RescoringProposer(FeatureReader(evidence, masks, NgramProposer([0], ()), [0]), weights)
    proposer.append(token)
    masks.take(0, guess_of(token), [guess])
    return proposer.propose(())


TEXTS = st.lists(st.integers(0, 3), min_size=1, max_size=12)


@given(st.lists(st.tuples(TEXTS, TEXTS), min_size=2, max_size=5), TEXTS)
def test_counts_are_those_of_the_answers_also_over_two_runs(pairs, text):
    chats = [sure_chat(*pair) for pair in pairs]
    expected = [
        Tally(
            chat.ids[at]
            for chat in chats
            for at in range(max(len(chat.prompt), order), len(chat.ids))
            if chat.ids[at - order : at] == text[-order:]
        )
        for order in range(1, ORDERS + 1)
    ]
    for counts in (counts_of(chats), counts_of(chats[1:], counts_of(chats[:1]))):
        found = followers(counts, text)
        assert found == expected
        assert all([*one.values()] == sorted(one.values(), reverse=True) for one in found)


def test_a_near_tie_counts_for_both_tokens_and_a_far_one_does_not():
    counts = counts_of([Chat([1], [2], True, [[(2, -0.8), (3, -0.8), (4, -6.0)]])])
    assert followers(counts, [1])[0] == pytest.approx({2: 0.5, 3: 0.5}, abs=1e-3)


def test_past_the_limit_the_rarest_counts_go(monkeypatch):
    monkeypatch.setattr(counting, "MOST_ENTRIES", 2)
    counts = counts_of([sure_chat([1], [2])] * 3 + [sure_chat([1], [3])] + [sure_chat([5], [6])] * 2)
    assert (followers(counts, [1])[0], followers(counts, [5])[0]) == ({2: 3}, {6: 2})


def chain(rng):
    """A token is followed by the one 7 higher in 8 cases of 10, and else by any."""
    answer = [rng.randrange(1, VOCAB_SIZE)]
    while len(answer) < 12:
        answer.append((answer[-1] + 7) % VOCAB_SIZE if rng.random() < 0.8 else rng.randrange(VOCAB_SIZE))
    return sure_chat([0], answer)


def fitted():
    """Its masks cannot tell the right token from another."""
    rng = random.Random(0)
    evidence, shown = Evidence(counts_of(chain(rng) for _ in range(300)), VOCAB_SIZE), []
    for chat in (chain(rng) for _ in range(100)):
        guesses = [[guess_of(*rng.sample([token, rng.randrange(VOCAB_SIZE)], 2))] for token in chat.answer[1:]]
        shown += scorer.examples(evidence, GREEDY, chat, guesses)
    return drafts_file.DraftStatistics(evidence, scorer.fit(shown))


@pytest.fixture(scope="module")
def statistics():
    return fitted()


def test_the_token_before_decides_between_guesses_that_a_mask_cannot_tell_apart(statistics):
    for before in (10, 50):
        proposal = proposals_after(statistics, before, guess_of(57, 17))
        assert proposal[before + 7] > 0.85 and sum(proposal.values()) < 1 + 1e-6


def test_without_a_mask_the_probability_is_the_true_one(statistics):
    found = []
    for token in range(20, 80):
        reader = FeatureReader(statistics.evidence, MaskProposer(GREEDY), NgramProposer([0], ()), [0])
        proposer = RescoringProposer(reader, statistics.scorer)
        proposer.append(token)
        found.append(proposer.propose(())[token + 7])
    assert np.mean(found) == pytest.approx(0.8, abs=0.08)


def test_the_file_keeps_what_was_fitted(statistics, tmp_path):
    (tmp_path / drafts_file.FILE).write_bytes(drafts_file.to_bytes(statistics))
    found, expected = (
        proposals_after(one, 10, guess_of(57, 17)) for one in (drafts_file.read(tmp_path, VOCAB_SIZE), statistics)
    )
    assert found == pytest.approx(expected, abs=0.005)


def test_a_file_of_format_1_still_gives_the_same_drafts():
    """Never change the sample. A change to the features shows here, and needs a new format."""
    proposal = proposals_after(drafts_file.read(FROZEN, VOCAB_SIZE), 10, guess_of(57, 17))
    assert (proposal[17], proposal[57]) == pytest.approx((0.99085, 0.00908), abs=1e-4)


@pytest.mark.parametrize(
    ("changes", "version", "cause"),
    [
        ({}, "2", "format 2, which a later release wrote"),
        ({"output_weights": lambda old: old[1:]}, "1", "damaged"),
        ({"slot_weights": lambda old: old * np.nan}, "1", "damaged"),
        ({"sizes": lambda old: old + 1}, "1", "damaged"),
        ({"followers": lambda old: old + VOCAB_SIZE}, "1", "another model's"),
    ],
)
def test_a_file_that_cannot_be_used_is_named(tmp_path, changes, version, cause):
    tensors = load_file(FROZEN / drafts_file.FILE)
    tensors |= {name: change(tensors[name]) for name, change in changes.items()}
    save_file(tensors, tmp_path / drafts_file.FILE, {"format": version})
    with pytest.raises(LoadError, match=f"{drafts_file.FILE}.*{cause}"):
        drafts_file.read(tmp_path, VOCAB_SIZE)


def test_a_scorer_is_never_fitted_to_a_handful_of_slots(llama, tmp_path, monkeypatch):
    engine, slots, examples = load(write_denoiser(tmp_path / "out", llama), threads=1), [], scorer.examples
    monkeypatch.setattr(scorer, "examples", lambda *given: slots.append(len(given[-1])) or examples(*given))

    def fit_with_no_time_left():
        return drafts.fit_drafts(engine, None, counting.Counter(), 0, lambda: 1.0)

    assert fit_with_no_time_left() and sum(slots[:-1]) < drafts.LEAST_SCORED_SLOTS <= sum(slots)
    monkeypatch.setattr(drafts, "MOST_OVERTIME_CHATS", 2)
    assert fit_with_no_time_left() is None


def test_serving_never_changes_the_text_or_the_counts(llama, tmp_path):
    """The drafts are another model's, and so mostly wrong."""
    shutil.copy(FROZEN / drafts_file.FILE, folder := write_denoiser(tmp_path / "out", llama))
    engine = load(folder, threads=1)
    before = drafts_file.to_bytes(engine.config.scheme.draft_statistics)
    for seed in range(4):
        ask = {"prompt": "Tell me of the sea.", "max_tokens": 32, "temperature": seed / 3, "seed": seed}
        assert len({engine.answer(Request(**ask, mode=mode)).ids for mode in ("ar", "speculative")}) == 1
    assert drafts_file.to_bytes(engine.config.scheme.draft_statistics) == before
