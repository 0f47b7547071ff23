"""What training computes, against transformers and peft."""

import random

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from lfm2_diffusion import load
from lfm2_diffusion.decoding.denoiser import Denoiser
from lfm2_diffusion.errors import LoadError
from lfm2_diffusion.models.conversion import Conversion
from lfm2_diffusion.training import trainer as trainer_module
from lfm2_diffusion.training.adapter import Adapter
from lfm2_diffusion.training.chats import Chat, plan_answer, write_chats
from lfm2_diffusion.training.folder import Folder
from lfm2_diffusion.training.mask import find_mask
from lfm2_diffusion.training.muon import DECAY, MOMENTUM, Muon
from lfm2_diffusion.training.noise import LOOP_TOKENS, cut_blocks, pass_over
from lfm2_diffusion.training.operations import FrozenNetwork
from lfm2_diffusion.training.prompts import HELD_OUT, Asked, GivenPrompts, OwnPrompts
from lfm2_diffusion.training.trainer import CausalTrainer
from tests import causal_checkpoints
from tests.checkpoints import read
from tests.passes import some_ids

CPU, MASK, END = torch.device("cpu"), 645, 644
DENOISER = Denoiser(MASK, logit_shift=1, use_lora=True)


def chat_of(answer, has_ended=True):
    likeliest = [[(token, 0.0), *[(5, -30.0)] * 7] for token in answer]
    return Chat(prompt=some_ids(9), answer=answer, has_ended=has_ended, likeliest=likeliest)


def trainer_of(folder, dtype=torch.float32):
    checkpoint = read(folder)
    return CausalTrainer(FrozenNetwork(checkpoint, dtype, CPU), Adapter(checkpoint.network, None, CPU), DENOISER, 8)


def learn(trainer, chat, epochs):
    rng = random.Random(0)
    for _ in range(epochs):
        for step in trainer.steps(trainer.pieces(chat, 12, rng), rng):
            trainer.learn(step, 0.02)


def test_logits_and_gradients_are_those_of_peft(base, tmp_path):
    trainer, chat = trainer_of(base), chat_of([*some_ids(20, seed=1), END])
    learn(trainer, chat, 2)
    with torch.no_grad():
        for factor in trainer.adapter.parameters:
            factor.copy_(factor.bfloat16())  # as it is saved
    Folder(tmp_path).save_adapter(trainer.adapter, Conversion(format=1, base=str(base), mask_id=MASK))
    theirs = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), tmp_path, is_trainable=True)

    [piece] = trainer.pieces(chat, 1000, random.Random(3))
    assert {block.is_branch for block in piece.blocks} == {True, False}
    expected = []
    for block in piece.blocks:
        with theirs.disable_adapter(), torch.no_grad():
            cache = theirs(torch.tensor([chat.ids[: block.start]]), use_cache=True).cache
        sees_all = torch.zeros(1, 1, len(block.ids), block.start + len(block.ids))
        logits = theirs(torch.tensor([block.ids]), attention_mask=sees_all, cache=cache).logits[0]
        expected.append(logits[[target.row for target in block.targets], : trainer.network.vocab_size])
    hidden = trainer.network.hidden_states(trainer.adapter.low_rank(), [(piece.cache, pass_over(piece.blocks, 30))])
    found, expected = trainer.network.logits(hidden), torch.cat(expected)
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=1e-3)

    for logits in (found, expected):
        logits.logsumexp(-1).mean().backward()
    gradients = {name.replace(".default", ""): factor.grad for name, factor in theirs.named_parameters()}
    for name, factor in zip(trainer.adapter.peft_tensors(), trainer.adapter.parameters, strict=True):
        assert (factor.grad - gradients[name]).norm() < 0.01 * gradients[name].norm(), name


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_chat_is_learnt_by_heart_through_a_sampled_softmax(llama, dtype, monkeypatch):
    monkeypatch.setattr(trainer_module, "OTHER_TOKENS", 100)
    torch.manual_seed(0)
    trainer, chat = trainer_of(llama, dtype), chat_of([*some_ids(12, seed=1), END])
    pieces = trainer.pieces(chat, 1000, random.Random(9))
    before = trainer.score(pieces)
    learn(trainer, chat, 60)
    after = trainer.score(pieces)
    assert before.first_right < 0.2 and after.first_right > 0.7 and after.loss < before.loss / 4


def test_muon_steps_as_torchs_does():
    torch.manual_seed(0)
    start = [torch.randn(shape) for shape in [(16, 40), (16, 40), (70, 16)]]
    ours, theirs = ([one.clone().requires_grad_() for one in start] for _ in range(2))
    muon = Muon(ours)
    reference = torch.optim.Muon(theirs, 0.1, DECAY, MOMENTUM, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        for one, other in zip(ours, theirs, strict=True):
            other.grad = torch.randn_like(one)
            one.grad = other.grad.clone()
        muon.step(0.1)
        reference.step()
    for first, one, other in zip(start, ours, theirs, strict=True):
        assert (one - other).norm() < 0.05 * (other - first).norm()


@pytest.mark.parametrize("logit_shift", [0, 1])
@pytest.mark.parametrize("has_ended", [True, False])
def test_a_target_is_the_masked_slot_that_its_row_is_about(has_ended, logit_shift):
    chat, denoiser = chat_of(list(range(100, 140)), has_ended), Denoiser(MASK, logit_shift)
    blocks = [block for seed in range(20) for block in cut_blocks(chat, denoiser, 8, random.Random(seed))]
    for start, ids, targets, _ in blocks:
        assert all(token in (MASK, *chat.ids[at : at + 1]) for at, token in enumerate(ids, start))
        for row, slot, _ in targets:
            assert start + row + logit_shift == len(chat.prompt) + slot
            assert ids[row + logit_shift :][:1] in ([MASK], [])
    assert (max(target.slot for block in blocks for target in block.targets) >= 40) == has_ended
    assert any(block.ids[1] == MASK != block.ids[-1] for block in blocks if len(block.ids) > 2), "none has a gap"


def test_nothing_is_cut_from_a_loop():
    chat = chat_of([100, 101, 102, 103, 104] * 20, has_ended=False)
    assert max(block.start for block in cut_blocks(chat, DENOISER, 8, random.Random(0))) < 9 + LOOP_TOKENS


def test_chats_are_the_base_models_greedy_answers_to_its_own_prompts(base):
    engine = load(base, backend="float", threads=1)
    asked = OwnPrompts(engine, "Be kind.").held_out
    texts = [engine.tokenizer.decode(one.ids) for one in asked]
    assert len(set(texts)) == HELD_OUT and sum("Be kind." in text for text in texts) > HELD_OUT / 2
    stock = AutoModelForCausalLM.from_pretrained(base)
    for chat in write_chats(engine, [plan_answer(engine, one, random.Random(0), is_short=True) for one in asked[:2]]):
        best = stock(torch.tensor([chat.ids])).logits[0, len(chat.prompt) - 1 : -1].topk(3).indices
        assert chat.answer == best[:, 0].tolist()
        assert [[token for token, _ in listed[:3]] for listed in chat.likeliest] == best.tolist()


def test_given_prompts_are_held_out_for_good_and_go_on_where_they_stopped():
    prompts = GivenPrompts([Asked((token,)) for token in range(20)] * 2)
    stream = prompts.stream(0)
    trained = [next(stream) for _ in range(24)]
    assert {one.ids for one in trained} | {one.ids for one in prompts.held_out} == {(token,) for token in range(20)}
    assert not {one.ids for one in trained} & {one.ids for one in prompts.held_out}
    assert trained[12] == Asked(trained[0].ids, 0.7) and next(prompts.stream(5)) == trained[5]


def test_a_tokenizer_with_no_spare_token_gives_its_unknown_one_as_the_mask(tmp_path):
    causal_checkpoints.write(tmp_path, "llama")
    causal_checkpoints.write_sentencepiece(tmp_path, "first", unk_token="<unk>")
    assert find_mask(read(tmp_path)) == 0
    (tmp_path / "chat_template.jinja").write_text("{{ unk_token }}{{ messages[-1].content }}")
    with pytest.raises(LoadError, match="no unused special token"):
        find_mask(read(tmp_path))
