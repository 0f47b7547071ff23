"""The search among answers, the priors, and what they cost a masked model."""

import random
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lfm2_diffusion import Request
from lfm2_diffusion.decoding.ranking import Listed, Question
from lfm2_diffusion.tasks import calibration
from lfm2_diffusion.tasks.classify import Classification
from tests.decoding.scripted import ranked

ANSWERS = st.lists(st.lists(st.integers(0, 3), min_size=1, max_size=5).map(tuple), min_size=1, max_size=9, unique=True)
CITIES = [
    "Rome",
    "Oslo",
    "Paris",
    "Berlin",
    "Madrid",
    "Lisbon",
    "Vienna",
    "Athens",
    "Dublin",
    "Prague",
    "Cairo",
    "Lima",
]
LABELS = [f"{kind} {city}" for kind in ("trip to", "weather in", "hotels near") for city in (*CITIES, "Tokyo")]
EXAMPLES = [{"text": f"Where is {city}?", "label": f"trip to {city}"} for city in CITIES[:3]]


def logprob(ids):
    return -3 * random.Random(str(ids)).random()


def total(ids):
    return sum(logprob(ids[: size + 1]) for size in range(len(ids)))


@given(ANSWERS, st.sampled_from([1, 6, 1000]))
def test_every_answer_gets_its_sum_however_the_rounds_fall(answers, rows_a_round):
    [ranking], _ = ranked([Question(Listed(tuple(answers)))], logprob, rows_a_round)
    assert [node.score for node in ranking.by_path()] == pytest.approx([*map(total, answers)])


@given(ANSWERS, st.sampled_from([0.1, 2.0]))
def test_a_margin_keeps_the_best_and_all_that_are_within_it(answers, margin):
    [ranking], _ = ranked([Question(Listed(tuple(answers)), margin=margin)], logprob, 1)
    assert {node.ids for node in ranking.whole} >= {
        one for one in answers if total(one) > max(map(total, answers)) - margin
    }


def test_an_answer_that_falls_far_behind_its_prior_is_scored_no_further():
    answers, prior = ((1, 2, 3), (4, 5, 6)), [[-1.0] * 3] * 2
    question = Question(Listed(answers), margin=4, prior=prior)
    [ranking], probes = ranked([question], lambda ids: -0.5 if ids[0] == 1 else -9, 1)
    assert [node.score for node in ranking.by_path()] == [1.5, -8] and not any(4 in one.ids for one in probes)


def classified(engine, texts, **fields):
    asked = Classification(**{"question": "What is it about?", "labels": LABELS, "texts": texts} | fields)
    return list(engine.finish_all(asked.plans(engine.planner)))


def test_a_masked_model_takes_few_passes_for_labels_fields_and_gaps(toy_engine):
    engine = replace(toy_engine, planner=replace(toy_engine.planner))
    classified(engine, ["Hello"])
    for text in ("Where is Rome?", "What is the capital of France?", "It may rain in Oslo."):
        before = engine.batcher.batches
        classified(engine, [text])
        assert engine.batcher.batches - before <= 60
    before = engine.batcher.batches
    engine.extract(["name", "city", "age", "day"], ["Ada, 36, moved to Rome on Monday."])
    assert engine.batcher.batches - before <= 30
    last = engine.answer(Request(prompt="What is the capital of France?", template="The ___ of ___ is ___."))
    assert last.gaps == ("capital", "France", "Paris") and last.step <= 14


def test_the_gaps_of_a_masked_model_fill_together(toy_engine):
    frames = list(
        toy_engine.generate(Request(prompt="What is the capital of France?", template="The ___ of ___ is ___."))
    )
    assert any(sum(guess is not None for guess in frame.guesses) >= 3 for frame in frames)
    assert any(len([slot for slot in frame.revealed if frame.tokens[slot]]) == 3 for frame in frames)


@pytest.mark.parametrize("model", ["toy", "causal"])
def test_a_prior_is_scored_once_for_each_salt_and_changes_no_bit(request, model):
    engine = request.getfixturevalue(f"{model}_engine")
    first, *others = classified(engine, ["Rome"] * 4, cache_salt="one")
    [again], [stranger] = (classified(engine, ["Rome"], cache_salt=salt) for salt in ("one", "another"))
    assert stranger.step == first.step > again.step == max(other.step for other in others)
    assert all(one.scores == first.scores for one in (*others, again, stranger))


def test_a_text_goes_on_when_the_one_that_scored_the_prior_leaves(toy_engine):
    asked = Classification(question="Who left?", labels=LABELS, texts=["Rome"] * 2, cache_salt="left")
    leaving, staying = map(toy_engine.batcher.open, asked.plans(toy_engine.planner))
    assert [sequence for sequence, _ in toy_engine.batcher.step()] == [leaving]
    leaving.abandoned, last = True, {}
    while toy_engine.batcher.sequences:
        last.update(toy_engine.batcher.step())
    assert last[staying].scores == classified(toy_engine, ["Rome"], question="Who left?")[0].scores


def test_priors_are_forgotten_from_the_longest_unused_on(causal_engine, monkeypatch):
    def steps(question):
        return classified(causal_engine, ["Rome"], question=question, labels=["a", "b"])[0].step

    monkeypatch.setattr(calibration, "MAX_CACHED_NUMBERS", 50)  # two such questions
    new, _, known, _ = map(steps, ("One?", "Two?", "One?", "Three?"))
    assert [*map(steps, ("One?", "Two?"))] == [known, new] and known < new


def test_a_masked_model_reads_its_examples_once_and_no_other_examples_bear_on_them(toy_engine):
    [alone] = classified(toy_engine, ["Rome"], examples=EXAMPLES, cache_salt="alone")
    classified(toy_engine, ["Oslo"], examples=[*EXAMPLES, {"text": "Zzz", "label": LABELS[0]}], cache_salt="shared")
    _, second = classified(toy_engine, ["Oslo", "Rome"], examples=EXAMPLES, cache_salt="shared")
    assert second.cached_tokens > 64 and second.scores == alone.scores


def test_without_the_cache_each_view_is_a_whole_pass_of_its_own(toy_engine):
    def scores(labels, cache):
        found = toy_engine.answer(Request(prompt="Where is it?", structured_outputs={"choice": labels}, cache=cache))
        return found.scores["Rome"] / found.scores["Oslo"]

    few, more = CITIES[:2], CITIES[:4]
    assert scores(few, "none") == pytest.approx(scores(more, "none"))
    assert scores(few, "none") != scores(few, "block") == pytest.approx(scores(more, "block"))
