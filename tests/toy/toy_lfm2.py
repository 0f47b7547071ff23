"""Train the toy LFM2 that the tests ask for right answers: `python -m tests.toy.toy_lfm2 tests/data/toy-lfm2`."""

import argparse
import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from torch import Tensor, nn
from torch.nn import functional
from tqdm import trange

from tests.toy.toy_network import BidirectionalLfm2
from tests.toy.toy_pairs import Pair, context_pairs, fact_pairs, one_off_pairs

PAD, BOS, END, MASK = 0, 1, 7, 16
SPECIALS = {PAD: "<|pad|>", BOS: "<|startoftext|>", END: "<|im_end|>", MASK: "<|mask|>"}
MARKERS = {"system": "SYS", "user": "Question", "assistant": "Answer"}
SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
MAX_TOKENS = 864  # the embedding's rows past the last token are filler

# The keys of LFM2.5-Encoder-350M's config.json, less `auto_map`, which names code that the toy does not ship.
CONFIG: dict[str, Any] = {
    "architectures": ["Lfm2BidirectionalForMaskedLM"],
    "block_auto_adjust_ff_dim": True,
    "block_dim": 128,
    "block_ffn_dim_multiplier": 1.0,
    "block_mlp_init_scale": 1.0,
    "block_multiple_of": 256,
    "block_norm_eps": 1e-05,
    "block_out_init_scale": 1.0,
    "block_use_swiglu": True,
    "block_use_xavier_init": True,
    "bos_token_id": BOS,
    "conv_L_cache": 3,
    "conv_bias": False,
    "conv_dim": 128,
    "conv_dim_out": 128,
    "conv_use_xavier_init": True,
    "dtype": "float32",
    "eos_token_id": END,
    "full_attn_idxs": None,
    "hidden_size": 128,
    "initializer_range": 0.02,
    "intermediate_size": 352,  # auto-adjusted: the weights are 256 wide
    "layer_types": ["conv", "full_attention", "conv", "full_attention", "conv"],
    "max_position_embeddings": 128000,
    "model_type": "lfm2",
    "norm_eps": 1e-05,
    "num_attention_heads": 4,
    "num_heads": 4,
    "num_hidden_layers": 5,
    "num_key_value_heads": 2,
    "pad_token_id": PAD,
    "rope_parameters": {"rope_theta": 1000000.0, "rope_type": "default"},
    "tie_word_embeddings": True,
    "transformers_version": "5.12.0",
    "use_cache": False,
    "use_pos_enc": True,
    "vocab_size": 896,
}

BATCH_TOKENS = 1024
LENGTH_SHARES = {(28, 56): 0.45, (56, 112): 0.35, (112, 240): 0.2}  # prompt plus canvas; short rows teach more a token
FAR_PAD_WEIGHT = 0.05  # pads well past the answer are easy, and would otherwise be most of the loss
MATRIX_RATE, OTHER_RATE, MOMENTUM, WEIGHT_DECAY = 0.01, 0.004, 0.9, 0.03


@dataclass(frozen=True)
class Example:
    prompt: list[int]
    answer: list[int]  # with its closing marker


def render(pair: Pair) -> tuple[str, str]:
    """Spell out a pair's prompt and its closed answer in the model's chat format."""
    turns = [(MARKERS[message["role"]], message["content"]) for message in pair["messages"]]
    prompt = "".join(f"[{marker}]\n{content}\n[/{marker}]\n\n" for marker, content in turns)
    return f"{prompt}[Answer]\n", f"{pair['answer']}\n[/Answer]\n\n"


def train_tokenizer(pairs: list[Pair]) -> Tokenizer:
    """Learn a byte-level BPE with the real split rule and special ids."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(SPLIT), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{SPECIALS[BOS]} $A", special_tokens=[(SPECIALS[BOS], BOS)]
    )
    trainer = trainers.BpeTrainer(
        vocab_size=MAX_TOKENS,
        special_tokens=[SPECIALS.get(i, f"<|reserved_{i}|>") for i in range(MASK + 1)],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    # Merges come from ASCII alone, so every other character is split over several slots.
    tokenizer.train_from_iterator([text for pair in pairs for text in render(pair) if text.isascii()], trainer)
    return tokenizer


def encode(pair: Pair, tokenizer: Tokenizer) -> Example:
    prompt, answer = render(pair)
    return Example(tokenizer.encode(prompt).ids, tokenizer.encode(answer, add_special_tokens=False).ids)


def draw_masks(canvas: int, answer: int, rng: random.Random) -> list[bool]:
    """Choose the masked slots of a canvas whose first `answer` slots hold text, as some decoder might leave them."""
    rate = min(1.0, rng.uniform(0.1, 1.3))  # a whole block of masks is the hardest case, so it is a common one
    if rng.random() < 0.25:
        start, stop = 0, canvas
    else:
        block = rng.choice((1, 8, 16, 16, 32, rng.randint(2, 64)))
        start = rng.randrange(0, min(answer, canvas), block)
        stop = start + block
    return [slot >= stop or (slot >= start and rng.random() < rate) for slot in range(canvas)]


def draw_batch(examples: list[Example], rng: random.Random) -> tuple[Tensor, Tensor, Tensor]:
    """Draw inputs, targets and loss weights, each [rows, length]. Canvases fill their rows, so nothing is padded."""
    length = rng.randint(*rng.choices(list(LENGTH_SHARES), list(LENGTH_SHARES.values()))[0])
    fitting = [example for example in examples if len(example.prompt) + 8 <= length]
    targets, weights = [], []
    for example in rng.sample(fitting, BATCH_TOKENS // length):
        canvas, answer = length - len(example.prompt), len(example.answer)
        masks = draw_masks(canvas, answer, rng)
        targets.append((example.prompt + example.answer + [PAD] * canvas)[:length])
        slots = [masked * (1.0 if slot < answer + 3 else FAR_PAD_WEIGHT) for slot, masked in enumerate(masks)]
        weights.append([0.0] * len(example.prompt) + slots)
    target, weight = torch.tensor(targets), torch.tensor(weights)
    return target.masked_fill(weight > 0, MASK), target, weight


@torch.no_grad()
def muon_step(momenta: dict[nn.Parameter, Tensor], rate: float) -> None:
    """Move each matrix along its orthogonalised momentum (Muon; Jordan et al., 2024).

    torch.optim.Muon iterates in bfloat16, which crawls on a CPU without it.
    """
    for matrix, momentum in momenta.items():
        assert matrix.grad is not None
        update = matrix.grad.lerp(momentum.lerp_(matrix.grad, 1 - MOMENTUM), MOMENTUM)
        tall = matrix.shape[0] > matrix.shape[1]
        update = (update.T if tall else update) / (update.norm() + 1e-12)
        for _ in range(5):  # Newton-Schulz
            gram = update @ update.T
            update = torch.addmm(update, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), update, beta=3.4445)
        matrix.mul_(1 - rate * WEIGHT_DECAY).sub_(update.T if tall else update, alpha=rate)


def train(examples: list[Example], vocab_size: int, steps: int, seed: int) -> BidirectionalLfm2:
    """Fit a fresh network by masked diffusion. The filler rows stay out of the softmax, so nothing lowers them."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    network = BidirectionalLfm2(CONFIG)
    for name, parameter in network.named_parameters():
        if parameter.ndim > 1:  # the stock 0.02 suits wide layers: at this width it leaves the convolutions silent
            nn.init.normal_(parameter, std=0.5 if name.endswith("conv.conv.weight") else 0.05)
    momenta = {p: torch.zeros_like(p) for p in network.lfm2.layers.parameters() if p.ndim == 2}
    adam = torch.optim.Adam([p for p in network.parameters() if p not in momenta], betas=(0.9, 0.98), fused=True)

    progress, mean_loss = trange(steps, unit="step", mininterval=5), 0.0
    for step in progress:
        inputs, targets, weights = draw_batch(examples, rng)
        masked = weights > 0
        logits = network.logits(network(inputs)[masked])[:, :vocab_size]
        losses = functional.cross_entropy(logits, targets[masked], reduction="none")
        loss = losses @ weights[masked] / weights.sum()
        network.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1.0)

        schedule = min((step + 1) / 50, 1.0, (steps - step) / (0.8 * steps))
        adam.param_groups[0]["lr"] = OTHER_RATE * schedule
        adam.step()
        muon_step(momenta, MATRIX_RATE * schedule)
        mean_loss += (loss.item() - mean_loss) / min(step + 1, 50)
        progress.set_postfix(loss=f"{mean_loss:.4f}", refresh=False)
    return network


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="folder for the checkpoint and pairs.json")
    parser.add_argument("--steps", type=int, default=4000, help="optimiser steps (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="seed of weights, batches and masks (default: %(default)s)")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    torch.set_flush_denormal(True)  # near-zero probabilities slow the CPU down once the network is sure

    facts, contexts, one_offs = fact_pairs(), context_pairs(), one_off_pairs()
    lessons = facts + 2 * contexts + 4 * one_offs  # the rarer a pattern, the more often each of its pairs is drawn
    tokenizer = train_tokenizer(lessons)
    examples = [encode(pair, tokenizer) for pair in lessons]
    network = train(examples, tokenizer.get_vocab_size(), args.steps, args.seed)

    save_file(network.state_dict(), args.out / "model.safetensors", metadata={"format": "pt"})
    tokenizer.save(str(args.out / "tokenizer.json"), pretty=False)
    (args.out / "config.json").write_text(json.dumps(CONFIG, indent=2) + "\n", encoding="utf-8")
    lines = ",\n".join(json.dumps(pair, ensure_ascii=False) for pair in facts + contexts + one_offs)
    (args.out / "pairs.json").write_text(f"[\n{lines}\n]\n", encoding="utf-8")


if __name__ == "__main__":
    main()
