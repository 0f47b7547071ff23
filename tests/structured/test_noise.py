"""`noise`, and what a researcher gets at in Python."""

from itertools import pairwise

import numpy as np
import pytest
import torch

from lfm2_diffusion import Request, load
from lfm2_diffusion.cli import main
from tests.cli.test_commands import MODEL
from tests.models.test_nemotron import ministral

TEXT = "The sky is blue because the air scatters blue light more than red light."


def masks(engine, noise, seed):
    ids = next(engine.generate(Request(canvas=[TEXT], noise=noise, seed=seed))).ids
    return {slot for slot, token in enumerate(ids) if token is None}


def test_noise_masks_its_share_by_the_seed_and_more_only_adds_masks(engine):
    size, by_share = len(engine.tokenize(TEXT)), {share: masks(engine, share, 1) for share in (0.001, 0.15, 0.7, 1)}
    assert [len(own) for own in by_share.values()] == pytest.approx([1, 0.15 * size, 0.7 * size, size], abs=0.5)
    assert by_share[0.15] < by_share[0.7] == masks(engine, 0.7, 1) != masks(engine, 0.7, 2)


def test_the_other_tokens_stay_and_a_drawn_seed_repeats_the_run(engine):
    first, *_, last = engine.generate(Request(canvas=[TEXT], noise=0.3))
    assert all(given in (None, found) for given, found in zip(first.ids, last.ids, strict=True))
    assert (last.finish_reason, last.completion_tokens) == ("stop", len(last.ids))
    assert engine.answer(Request(canvas=[TEXT], noise=0.3, seed=last.seed)).ids == last.ids


def test_a_bidirectional_model_denoises_everywhere_at_once(toy_engine):
    frames = [*toy_engine.generate(Request(canvas=[TEXT * 8], noise=0.7, seed=0))]
    assert {frame.block for frame in frames[1:]} == {(0, len(frames[0].ids))} and frames[-1].step <= 32


@pytest.mark.parametrize("fields", [{"prompt": "Hi"}, {"template": "A ___."}, {"prompt": "Hi", "canvas": [None]}])
def test_noise_without_a_fixed_text_is_refused(toy_engine, fields):
    with pytest.raises(ValueError, match="noise needs a canvas"):
        toy_engine.answer(Request(noise=0.5, **fields))


def test_the_routes_and_the_command_agree_on_the_noise(toy_server, toy_engine, capsys):
    first, *_, done = toy_server.generate(canvas=[TEXT], noise=0.5, seed=3)
    told = toy_server.post("/api/noise", {"text": TEXT, "seed": 3}).json()
    masked = {slot for slot, token in enumerate(first["tokens"]) if token is None}
    assert masked == {*told["order"][: len(masked)]} and "".join(first["original"]) == "".join(told["tokens"]) == TEXT
    assert main(["chat", *MODEL, "--noise", "0.5", "--seed", "3", TEXT]) == 0
    assert capsys.readouterr().out == done["text"] + "\n"


def test_logits_are_what_a_pass_samples_from(engine):
    canvas = [None, np.int64(engine.tokenize(" is")[0]), None, None]
    logits = engine.logits([{"role": "user", "content": "Where is Rome?"}], canvas)
    assert (logits.shape, logits.dtype) == ((4, engine.config.vocab_size), np.float32)
    request = Request(
        prompt="Where is Rome?", canvas=[None, int(canvas[1]), None, None], closed=False, plain=True, steps=1
    )
    assert engine.answer(request).ids[0] == logits[0].argmax()


def test_a_causal_score_is_that_of_transformers(causal_folder):
    engine, library = load(causal_folder, backend="float", threads=1), ministral(causal_folder)
    prompt, answers = engine.plan(Request(prompt="Hi")).prompt.ids, ["Hello there.", "No"]

    def logprob(ids):
        logits = library(torch.tensor([[*prompt, *ids[:-1]]])).logits[0, -len(ids) :].detach()
        return float(logits.log_softmax(-1)[torch.arange(len(ids)), ids].sum())

    assert engine.score("Hi", answers) == pytest.approx([logprob(engine.tokenize(one)) for one in answers], abs=2e-3)


def test_a_masked_score_is_the_chain_rule_over_its_logits(toy_engine):
    ids, closing = toy_engine.tokenize("Rome is in Peru."), toy_engine.config.closing_ids
    rows = (
        toy_engine.logits("Where is Rome?", [*ids[:at], *[None] * (len(ids) - at), *closing])[at]
        for at in range(len(ids))
    )
    expected = sum(float(torch.tensor(row).log_softmax(-1)[token]) for row, token in zip(rows, ids, strict=True))
    assert toy_engine.score("Where is Rome?", ["Rome is in Peru."]) == pytest.approx([expected], abs=1e-3)


def test_plain_diffusion_may_reveal_neighbours_and_keeps_to_its_steps(toy_engine):
    def revealed(plain):
        request = Request(
            prompt="Why is the sky blue?", max_tokens=16, steps=8, order=lambda guess: -guess.slot, plain=plain
        )
        return [frame.revealed for frame in toy_engine.generate(request)][1:]

    assert revealed(True) == [(slot, slot + 1) for slot in range(0, 16, 2)] and revealed(False)[0] == (0, 2)


def test_what_is_masked_again_was_never_final(engine):
    def first_again(revealed, steps_left):
        return [min(guess.slot for guess in revealed)] if steps_left % 3 == 0 else []

    request = Request(prompt="Where is Rome?", max_tokens=8, block_size=8, steps=16, plain=True, remask=first_again)
    frames = [*engine.generate(request.model_copy(update={"order": "left_to_right"}))]
    pairs = [*pairwise(frames)]
    assert any(was is not None and now is None for a, b in pairs for was, now in zip(a.ids, b.ids, strict=True))
    assert all(
        b.text.startswith(a.text) and b.ids[: a.completion_tokens] == a.ids[: a.completion_tokens] for a, b in pairs
    )
    with pytest.raises(ValueError, match="remask needs"):
        engine.answer(Request(template="A ___.", remask=first_again))
