"""The adapter's recipe, end to end on a tiny random Llama, against transformers and peft."""

import json
import random

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM

from lfm2_diffusion.models.causal import read_smol
from lfm2_diffusion.models.source import Source
from tests.passes import both_ways, causal, float_backend, run
from training import evaluate, self_chat, train_adapter
from training.chat_scripts import Scripts
from training.device import GPU
from training.lora import load_lora
from training.network import END, MASK, load_network, writable
from training.noise import Noiser, lead_odds

pytestmark = pytest.mark.skipif(GPU, reason="compares in float32, and a GPU trains in bfloat16")

SPECIALS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *(f"<special{token}>" for token in range(3, MASK + 1))]
LENGTH = 96
TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """Tensors this small gain nothing from threads, and lose much when the cores are busy."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    pieces = [*SPECIALS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIALS)
    tokenizer.add_tokens([" garden", " Paris", "Answer the question directly and concisely.", "assistant", "system"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=tokenizer.get_vocab_size(),
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.2,
        tie_word_embeddings=True,
        rope_parameters={"rope_type": "default", "rope_theta": 500.0},
    )
    LlamaForCausalLM(config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def chats(base):
    path = base / "chats.safetensors"
    self_chat.main([str(base), str(path), "--rounds=2", "--batch=48", f"--length={LENGTH}"])
    return path


@pytest.fixture(scope="module")
def adapter(base, chats):
    folder = base / "adapter"
    train_adapter.main([str(base), str(chats), str(folder), "--steps=15", "--batch=2", "--rate=0.01"])
    return folder


def test_training_lowers_the_held_out_loss(base, chats):
    torch.manual_seed(0)
    network = load_network(base)
    trainer = train_adapter.Trainer(network, train_adapter.new_lora(network), load_file(chats), batch=2)
    before = trainer.scores().loss
    for _ in range(20):
        trainer.step(rate=0.005)
    assert trainer.scores().loss < before - 0.1


def test_too_few_chats_are_refused(base, chats):
    network = load_network(base)
    with pytest.raises(ValueError, match="held out"):
        train_adapter.Trainer(network, train_adapter.new_lora(network), load_file(chats), batch=64)


def test_most_answers_are_the_base_models_greedy_text(base, chats):
    tokens, is_answer = (load_file(chats)[name] for name in ("tokens", "is_answer"))
    greedy = writable(LlamaForCausalLM.from_pretrained(base)(tokens.long()).logits).argmax(-1)
    agrees = ((greedy[:, :-1] == tokens[:, 1:]) | ~is_answer[:, 1:]).all(1)
    assert agrees[is_answer.any(1)].float().mean() > 0.8


def test_scripts_fill_every_field(base):
    random.seed(0)
    scripts = Scripts(Tokenizer.from_file(str(base / "tokenizer.json")))
    assert not any("{" in text for _ in range(300) for text, _ in scripts.outline())


def test_blocks_hold_the_answer_and_then_only_its_end():
    torch.manual_seed(0)
    tokens = torch.arange(100, 164).repeat(16, 1)
    tokens[:, 40] = END
    is_answer = ((torch.arange(64) >= 20) & (torch.arange(64) <= 40)).repeat(16, 1)
    noiser = Noiser()
    noisy = noiser(tokens, is_answer, lead_odds(tokens, is_answer))
    expected = torch.where(noisy.positions < 40, 100 + noisy.positions, END)
    masked = noisy.ids == MASK
    assert set((noisy.starts - noiser.is_branch.long()).flatten().tolist()) == set(range(19, 40))
    assert torch.equal(noisy.ids[~masked], expected[~masked])
    assert torch.equal(noisy.target, torch.where(noisy.positions < 39, 101 + noisy.positions, END))
    last = (noiser.offset + 1 == noiser.size).expand_as(masked)
    assert torch.equal(noisy.scored[~last], masked.roll(-1, 1)[~last])
    assert torch.equal(noisy.scored[last], noiser.is_branch.expand_as(masked)[last])
    assert torch.equal(
        masked[noisy.is_draft], (noiser.is_branch | (noiser.offset > 0)).expand_as(masked)[noisy.is_draft]
    )
    assert torch.equal(
        noisy.distance[noisy.is_draft], (noiser.offset + 1 + noiser.is_branch).expand_as(masked)[noisy.is_draft]
    )
    assert (masked[:, :-1] & ~masked[:, 1:] & (noiser.offset[1:] > 0)).any(), "no block has text after a mask"


def test_a_loop_leads_no_blocks():
    tokens = torch.arange(100, 105).repeat(1, 12)
    odds = lead_odds(tokens, torch.ones_like(tokens, dtype=torch.bool))
    assert (odds[0, :20] > 0).all()
    assert (odds[0, 21:] == 0).all()


@torch.no_grad()
def peft_denoise(base, adapter, prefix, block):
    model = PeftModel.from_pretrained(LlamaForCausalLM.from_pretrained(base), adapter)
    with model.disable_adapter():
        cache = model(prefix[None], use_cache=True).cache
    sees_all = torch.zeros(1, 1, len(block), len(prefix) + len(block))
    return model(block[None], attention_mask=sees_all, cache=cache).logits[0]


@pytest.mark.parametrize("slots", [slice(224, 232), slice(56, 59)], ids=["block", "branch"])
def test_training_and_the_server_compute_what_peft_does(base, chats, adapter, slots):
    network = load_network(base)
    lora = load_lora(network, adapter)
    trainer = train_adapter.Trainer(network, lora, load_file(chats), batch=2)
    tokens, noisy = trainer.held_out[0]
    prefix, block = tokens[1, : noisy.starts[1, slots.start]], noisy.ids[1, slots]
    expected = peft_denoise(base, adapter, prefix, block)

    losses = torch.nn.functional.cross_entropy(expected, noisy.target[1, slots], reduction="none")
    torch.testing.assert_close(trainer.forward(tokens, noisy)[0][1, slots], losses, atol=1e-3, rtol=0)

    backend = float_backend(read_smol(Source(base, "smol"), adapter))
    found = run(backend, causal(prefix.tolist()), both_ways(block.tolist(), len(prefix), adapter=True))
    torch.testing.assert_close(found[len(prefix) :], expected, atol=1e-3, rtol=0)


def test_evaluation_skips_seen_prompts_and_speculation_keeps_the_text(base, chats, adapter, tmp_path):
    prompts, answers = tmp_path / "prompts.txt", tmp_path / "answers.json"
    prompts.write_text("Why do cats purr?\nwhat is\nName a river.\nCount to ten, slowly.\n")
    options = [f"--prompts={prompts}", f"--chats={chats}", f"--answers={answers}", "--length=20", "--history=1"]
    evaluate.main([str(base), str(adapter), *options])
    record = json.loads(answers.read_text())
    plain = record["mode=ar"]
    assert [answer["prompt"] for answer in plain] == ["Why do cats purr?", "Name a river.", "Count to ten, slowly."]
    assert all(answer["passes"] == len(answer["ids"]) and not answer["slips"] for answer in plain)
    assert [answer["ids"] for answer in record["mode=speculative"]] == [answer["ids"] for answer in plain]
    assert not any(MASK in answer["ids"] for answers in record.values() for answer in answers)


def test_an_answer_is_judged_as_transformers_would(base, adapter):
    prompt, ids = [1, 30, 40], list(range(50, 90))
    logprobs = LlamaForCausalLM.from_pretrained(base)(torch.tensor([prompt + ids])).logits[0, 2:-1].log_softmax(-1)
    given = logprobs[range(len(ids)), ids]
    slips = int(((given - logprobs.amax(-1)).exp() < 0.01).sum())
    found = evaluate.judge(float_backend(read_smol(Source(base, "smol"), adapter)), prompt, ids)
    assert found == (pytest.approx(-given.sum().item(), abs=1e-2), slips) and 0 < slips < len(ids)


@pytest.mark.parametrize(("text", "count"), [("The the cat sat sat sat.", 3), ("the theory is, is it 2 2?", 0)])
def test_doubled_words(text, count):
    assert evaluate.doubled_words(text) == count
