"""A network's weights, read from the checkpoint when asked for, and its LoRA adapter in PEFT's format."""

from pathlib import Path
from typing import Literal

import torch
from pydantic import BaseModel, Field, PositiveInt
from torch import Tensor

from lfm2_diffusion.backends.network import Linear, Network
from lfm2_diffusion.models.checkpoint import TensorFiles, read_config


class LoraConfig(BaseModel):
    r: PositiveInt
    lora_alpha: float
    target_modules: list[str]
    use_rslora: bool = False
    use_dora: Literal[False] = False
    alpha_pattern: dict[str, float] = Field(default={}, max_length=0)


class Lora:
    def __init__(self, folder: Path, network: Network) -> None:
        config = read_config(folder / "adapter_config.json", LoraConfig)
        self.files = TensorFiles([folder / "adapter_model.safetensors"])
        self.rank = config.r
        self.scale: float = config.lora_alpha / (config.r**0.5 if config.use_rslora else config.r)
        self.targets: set[str] = set()
        shapes: dict[str, tuple[int, ...]] = {}
        for linear in network.linears:
            for part, outputs in linear.parts.items():
                if part.split(".")[-2] in config.target_modules:
                    self.targets.add(part)
                    shapes |= {_factor(part, "A"): (config.r, linear.inputs), _factor(part, "B"): (outputs, config.r)}
        self.files.expect(shapes)


class CheckpointWeights:
    def __init__(self, files: TensorFiles, lora: Lora | None = None) -> None:
        self._files = files
        self._lora = lora

    def tensor(self, name: str) -> Tensor:
        return self._files.tensor(name)

    def matrix(self, linear: Linear, dtype: torch.dtype) -> Tensor:
        stacked = torch.empty(linear.outputs, linear.inputs, dtype=dtype)
        for part, rows in zip(linear.parts, stacked.split(list(linear.parts.values())), strict=True):
            rows.copy_(self.tensor(part)[: len(rows)])
        return stacked

    def adapts(self, linear: Linear) -> bool:
        return self._lora is not None and not self._lora.targets.isdisjoint(linear.parts)

    def low_rank(self, linear: Linear) -> tuple[Tensor, Tensor]:
        lora = self._lora
        assert lora is not None
        ups, downs = [], []
        for part, outputs in linear.parts.items():
            adapted = part in lora.targets
            ups.append(lora.files.tensor(_factor(part, "B")).float() if adapted else torch.zeros(outputs, 0))
            downs.append(lora.files.tensor(_factor(part, "A")).float() if adapted else torch.zeros(0, linear.inputs))
        return torch.block_diag(*ups) * lora.scale, torch.cat(downs)


def _factor(part: str, letter: str) -> str:
    return f"base_model.model.{part.removesuffix('.weight')}.lora_{letter}.weight"
