import math
from collections import Counter

import pytest
import torch

from lfm2_diffusion import Request, load
from lfm2_diffusion.tasks.classify import Classification
from lfm2_diffusion.tasks.label_scores import TRUST
from lfm2_diffusion.tasks.overlap import WordOverlap
from tests.models.test_nemotron import ministral

LABELS = ["very good", "very", " odd, 語 ", "bad"]


def chosen(engine, labels, prompt="How was it?", **fields):
    return [*engine.generate(Request(prompt=prompt, structured_outputs={"choice": labels}, **fields))][-1]


def test_the_likeliest_label_is_written_whatever_their_order(engine):
    one, other = chosen(engine, LABELS), chosen(engine, [*LABELS[::-1], "bad"])
    assert (one.text, one.scores) == (other.text, other.scores)
    assert (one.text, one.finish_reason) == (max(one.scores, key=one.scores.get), "stop")
    assert set(one.scores) == set(LABELS) and sum(one.scores.values()) == pytest.approx(1)
    assert chosen(engine, [" odd, 語 "]).text == " odd, 語 "


def test_a_label_is_scored_by_all_its_tokens(causal_folder):
    engine, library = load(causal_folder, backend="float", threads=1), ministral(causal_folder)
    plan = engine.plan(Request(prompt="How was it?", structured_outputs={"choice": LABELS}))

    def logprob(prompt, ids):
        logits = library(torch.tensor([[*prompt, *ids[:-1]]])).logits[0, -len(ids) :].detach()
        return float(logits.log_softmax(-1)[torch.arange(len(ids)), ids].sum())

    [neutral] = plan.task.calibration.prompts
    spelt = [engine.tokenizer.encode('very".' if label == "very" else label.strip()) for label in LABELS]
    gains = torch.tensor([logprob(plan.prompt.ids, ids) - logprob(neutral, ids) for ids in spelt])
    gains = TRUST * gains + torch.tensor(WordOverlap(LABELS).nats("How was it?"))
    scores = chosen(engine, LABELS).scores
    assert [math.log(scores[label]) for label in LABELS] == pytest.approx(gains.log_softmax(0).tolist(), abs=2e-3)


def test_more_labels_take_no_more_passes_and_256_are_allowed(causal_engine):
    labels = [f"label {number}" for number in range(256)]
    assert chosen(causal_engine, labels[:20]).step == chosen(causal_engine, labels[:2]).step
    assert len(chosen(causal_engine, labels).scores) == 256
    with pytest.raises(ValueError, match="at most 256"):
        chosen(causal_engine, [*labels, "more"])


def test_examples_count_in_any_order_and_are_read_once(causal_engine):
    examples = [{"text": f"It was {label}, I think.", "label": label} for label in LABELS]
    asked = Classification(question="How was it?", labels=LABELS, texts=["A", "B"], examples=examples, cache_salt="new")
    first, second = causal_engine.finish_all(plans := asked.plans(causal_engine.planner))
    assert second.cached_tokens > 0.7 * len(plans[1].prompt.ids)
    [plain], [shown] = (causal_engine.classify("How was it?", LABELS, ["A"], some) for some in ([], examples[::-1]))
    assert plain != shown == asked.result(first)
    with pytest.raises(ValueError, match=r"examples\.0\.label"):
        causal_engine.classify("How was it?", ["a", "b"], ["A"], examples)


def test_a_sampled_label_follows_its_score(causal_engine):
    labels = ["a", "b", "c"]
    drawn = Counter(chosen(causal_engine, labels, temperature=1, seed=seed).text for seed in range(200))
    assert {label: drawn[label] / 200 for label in labels} == pytest.approx(
        chosen(causal_engine, labels).scores, abs=0.1
    )


def test_classifying_scores_as_choice_does_and_texts_do_not_bear_on_each_other(engine):
    other, some = engine.classify("How was it?", LABELS, ["Poor.", "Fine."])
    assert some["scores"] == pytest.approx(chosen(engine, LABELS, "How was it?\n\nFine.").scores)
    assert some["scores"] != pytest.approx(other["scores"]) and some["label"] == max(LABELS, key=some["scores"].get)
    [alone] = engine.classify("How was it?", LABELS[::-1], [" Fine.\r\n"])
    assert alone == some


@pytest.mark.parametrize(
    ("labels", "texts", "cause"),
    [
        ([], ["a"], "labels"),
        (["a", ""], ["a"], "labels.1"),
        (["a"], "one text", "texts"),
        (["a"], ["a", "b " * 9000], "texts.1"),
    ],
)
def test_a_bad_classification_names_its_fault(toy_engine, labels, texts, cause):
    with pytest.raises(ValueError, match=cause):
        toy_engine.classify("What?", labels, texts)


def test_letter_case_and_a_closing_full_stop_change_nothing(engine):
    for plain, written in [(["billing", "a refund"], ["Billing.", "A REFUND"]), (["yes", "no"], ["Yes", "No."])]:
        [one], [other] = (engine.classify("Is it so?", labels, ["Send my invoice."]) for labels in (plain, written))
        assert [*one["scores"].values()] == [*other["scores"].values()]


def test_shared_words_count_for_a_label_unless_they_are_denied():
    overlap = WordOverlap(["urgent", "not urgent", "billing invoices"])
    for text, best in [("It is urgent!", 0), ("It isn't urgent.", 1), ("My invoice is wrong.", 2)]:
        assert (nats := overlap.nats(text)).index(max(nats)) == best
    assert overlap.nats("Hello.") == [0, 0, 0]
