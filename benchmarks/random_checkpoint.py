"""Writes a checkpoint of random weights in the file layout of a released model. Its answers are noise.

python -m benchmarks.random_checkpoint tests/data/released/lfm2-350m.config.json build/random-lfm2
"""

import argparse
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from lfm2_diffusion.models import lfm2, llama
from lfm2_diffusion.quantization.samples import read_chats

Shapes = Mapping[str, tuple[int, ...]]

RELEASED = Path(__file__).parent.parent / "tests/data/released"
LFM2_CONTROLS = {0: "<|pad|>", 1: "<|startoftext|>", 7: "<|im_end|>", 16: "<|mask|>"}
LFM2_FILLER_SHARE = 1134 / 65536
NEMOTRON_CONTROLS = {
    1: "<s>",
    2: "</s>",
    10: "<|im_start|>",
    11: "<|im_end|>",
    12: "<think>",
    13: "</think>",
    100: "<SPECIAL_100>",
}
NEMOTRON_TEMPLATE = (
    "{% if messages[0].role != 'system' %}{{ '<|im_start|>system\\n<|im_end|>\\n' }}{% endif %}"
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}{{ '<|im_start|>assistant\\n<think>' + ('\\n' if enable_thinking else '</think>') }}"
)


def released_config(name: str) -> dict[str, Any]:
    """`name` is `lfm2-350m` or `nemotron-3b`, say."""
    config: dict[str, Any] = json.loads((RELEASED / f"{name}.config.json").read_text())
    return config


def write(folder: Path, config: dict[str, Any], shard_bytes: int = 2 << 30, lora_rank: int = 128) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    rows = config["vocab_size"]
    if config["model_type"] == "lfm2":
        tokenizer = _tokenizer(LFM2_CONTROLS, rows - round(rows * LFM2_FILLER_SHARE))
        shapes = lfm2.network(lfm2.Lfm2Config.model_validate(config), "lfm2.", rows).shapes
    else:
        tokenizer = _tokenizer(NEMOTRON_CONTROLS, rows)
        chat = {"bos_token": "<s>", "eos_token": "<|im_end|>", "chat_template": NEMOTRON_TEMPLATE}
        (folder / "tokenizer_config.json").write_text(json.dumps(chat | {"tokenizer_class": "PreTrainedTokenizerFast"}))
        shapes = llama.network(
            llama.LlamaConfig.model_validate(config), "encoder.", "diffusion_head.weight", rows
        ).shapes
        _write_lora(folder / "linear_spec_lora", shapes, lora_rank)
    tokenizer.save(str(folder / "tokenizer.json"))
    _write_shards(folder, shapes, getattr(torch, config.get("dtype") or config["torch_dtype"]), shard_bytes)
    return folder


def random_tensors(shapes: Shapes, dtype: torch.dtype = torch.float32, seed: int = 0) -> dict[str, torch.Tensor]:
    """Matrices keep the size of their input. Gains scatter around 1, so that a gain left out shows."""
    rng = torch.Generator().manual_seed(seed)
    return {
        name: torch.empty(shape)
        .normal_(*((1, 0.3) if len(shape) == 1 else (0, shape[-1] ** -0.5)), generator=rng)
        .to(dtype)
        for name, shape in shapes.items()
    }


def _write_shards(folder: Path, shapes: Shapes, dtype: torch.dtype, shard_bytes: int) -> None:
    shard_of, written = {}, 0
    for name, shape in shapes.items():
        shard_of[name] = written // shard_bytes
        written += torch.Size(shape).numel() * dtype.itemsize
    count = len(shards := sorted(set(shard_of.values())))
    files = {}
    for number, shard in enumerate(shards, start=1):
        file = f"model-{number:05}-of-{count:05}.safetensors" if count > 1 else "model.safetensors"
        held = {name: shape for name, shape in shapes.items() if shard_of[name] == shard}
        save_file(random_tensors(held, dtype, seed=number), folder / file)
        files |= dict.fromkeys(held, file)
    if count > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def _write_lora(folder: Path, shapes: Shapes, rank: int) -> None:
    factors: dict[str, tuple[int, ...]] = {}
    for name, shape in shapes.items():
        if name.endswith("o_proj.weight"):
            stem = f"base_model.model.{name.removesuffix('.weight')}"
            factors |= {f"{stem}.lora_A.weight": (rank, shape[1]), f"{stem}.lora_B.weight": (shape[0], rank)}
    folder.mkdir(exist_ok=True)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 4 * rank, "target_modules": ["o_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    small = {name: factor / 4 for name, factor in random_tensors(factors).items()}
    save_file(small, folder / "adapter_model.safetensors")


def _tokenizer(controls: Mapping[int, str], size: int) -> Tokenizer:
    """Byte-level BPE learnt from the calibration chats, so that they take about as many tokens as with a real one."""
    specials = [controls.get(token, f"<|reserved_{token}|>") for token in range(max(controls) + 1)]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    chats = read_chats()
    texts = [part for chat in chats.calibration + chats.held_out for part in (chat.messages[-1].content, chat.answer)]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([*texts, *["yes", "no"] * 1000], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(f"{controls[1]} $A", special_tokens=[(controls[1], 1)])

    stored = json.loads(tokenizer.to_str())
    stored["model"]["vocab"] |= {f"Ġword{token}": token for token in range(tokenizer.get_vocab_size(), size)}
    return Tokenizer.from_str(json.dumps(stored))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, help="the config.json of an LFM2 or a Nemotron")
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    write(arguments.folder, json.loads(arguments.config.read_bytes()))


if __name__ == "__main__":
    main()
