"""The adapter's weights: a LoRA on every projection, stored in PEFT's format."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from training.device import DEVICE
from training.network import FUSED, Layer, Network

RANK, ALPHA = 16, 32
WEIGHTS = "adapter_model.safetensors"

Lora = list[Layer]  # for each layer, float32 factors by name, such as "mlp.up_proj.lora_A"


def new_lora(network: Network) -> Lora:
    """PEFT's start: A is random and B is zero, so the adapter changes nothing yet."""
    lora: Lora = [{} for _ in network.layers]
    for factors in lora:
        for part, (outputs, inputs) in network.projections.items():
            factors[f"{part}.lora_A"] = torch.randn(RANK, inputs, device=DEVICE) / (3 * inputs) ** 0.5
            factors[f"{part}.lora_B"] = torch.zeros(outputs, RANK, device=DEVICE)
    return lora


def adapted(layer: Layer, factors: Layer) -> Layer:
    """The layer with a low-rank side path on each fused projection."""
    side = {}
    for name, parts in FUSED.items():
        side[f"{name}.A"] = torch.cat([factors[f"{part}.lora_A"] for part in parts])
        up = torch.block_diag(*(factors[f"{part}.lora_B"] for part in parts))
        side[f"{name}.B"] = up * (ALPHA / RANK)
    return layer | {name: factor.to(layer["qkv"].dtype) for name, factor in side.items()}


def peft_names(lora: Lora) -> dict[str, Tensor]:
    return {
        f"base_model.model.model.layers.{index}.{name}.weight": factor.detach()
        for index, factors in enumerate(lora)
        for name, factor in factors.items()
    }


def load_lora(network: Network, folder: Path) -> Lora:
    lora, stored = new_lora(network), load_file(folder / WEIGHTS)
    for name, factor in peft_names(lora).items():
        factor.copy_(stored[name])
    return lora


def save_lora(lora: Lora, folder: Path, base_name: str) -> None:
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_name,
        "r": RANK,
        "lora_alpha": ALPHA,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": [part.split(".")[1] for parts in FUSED.values() for part in parts],
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n")
    partial = folder / f"{WEIGHTS}.partial"  # a run killed while saving keeps its previous checkpoint
    save_file({name: factor.bfloat16().cpu() for name, factor in peft_names(lora).items()}, partial, {"format": "pt"})
    partial.replace(folder / WEIGHTS)
