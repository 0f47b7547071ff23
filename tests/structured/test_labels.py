from collections import Counter

import pytest
import torch

from lfm2_diffusion import Request, load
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
    for label, found in chosen(engine, LABELS).result.items():
        ids = engine.tokenizer.encode(f" {label}.")
        logits = library(torch.tensor([[*plan.prompt.ids, *ids[:-1]]])).logits[0, -len(ids) :].detach()
        assert found == pytest.approx(float(logits.log_softmax(-1)[torch.arange(len(ids)), ids].sum()), abs=1e-3)


def test_a_sampled_label_follows_its_score(causal_engine):
    labels = ["a", "b", "c"]
    drawn = Counter(chosen(causal_engine, labels, temperature=1, seed=seed).text for seed in range(200))
    assert {label: drawn[label] / 200 for label in labels} == pytest.approx(
        chosen(causal_engine, labels).scores, abs=0.1
    )


def test_classifying_takes_out_the_bias_and_texts_do_not_bear_on_each_other(engine):
    nothing, some = engine.classify("How was it?", LABELS, ["N/A", "Fine."])
    assert nothing["scores"] == pytest.approx(dict.fromkeys(LABELS, 0.25))
    assert some["scores"] != pytest.approx(nothing["scores"]) and some["label"] == max(LABELS, key=some["scores"].get)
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
