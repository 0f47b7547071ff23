"""The LoRA that is trained: on every projection of every layer."""

from typing import Any

import torch
from torch import Tensor

from lfm2_diffusion.backends.network import Network
from lfm2_diffusion.backends.torch_operations import LowRank
from lfm2_diffusion.errors import LoadError
from lfm2_diffusion.models.lora import Lora

RANK, ALPHA = 16, 32
SCALE = ALPHA / RANK


class Adapter:
    def __init__(self, network: Network, start: Lora | None, device: torch.device) -> None:
        """Without a `start` it begins as in PEFT: `down` is random and `up` is zero, so it changes nothing yet."""
        self._linears = [linear for linear in network.linears if linear is not network.lm_head]
        self._is_encoder = network.head_dense is not None
        self._factors: dict[str, tuple[Tensor, Tensor]] = {}  # by the matrix that they adapt: `up` and `down`
        rng = torch.Generator().manual_seed(0)
        for linear in self._linears:
            for part, outputs in linear.parts.items():
                up = torch.zeros(outputs, RANK)
                down = torch.randn(RANK, linear.inputs, generator=rng) / (3 * linear.inputs) ** 0.5
                if start and part in start.scales:
                    up, down = start.factors(part)
                if len(down) != RANK:
                    raise LoadError(f"Only a denoiser of rank {RANK} can be trained further: convert its base anew.")
                self._factors[part] = (up / SCALE).to(device).requires_grad_(), down.to(device).clone().requires_grad_()

    @property
    def parameters(self) -> list[Tensor]:
        return [factor for pair in self._factors.values() for factor in pair]

    def low_rank(self) -> LowRank:
        """For each stacked matrix, as the backends take it."""
        stacked = {}
        for linear in self._linears:
            ups, downs = zip(*(self._factors[part] for part in linear.parts), strict=True)
            stacked[linear] = torch.block_diag(*ups) * SCALE, torch.cat(downs)
        return stacked

    def peft_tensors(self) -> dict[str, Tensor]:
        return {
            f"base_model.model.{part.removesuffix('.weight')}.lora_{letter}.weight": factor.detach().bfloat16().cpu()
            for part, pair in self._factors.items()
            for letter, factor in zip("BA", pair, strict=True)
        }

    def peft_config(self, base: str, revision: str | None) -> dict[str, Any]:
        return {
            "peft_type": "LORA",
            "task_type": None if self._is_encoder else "CAUSAL_LM",  # PEFT has none for masked models
            "base_model_name_or_path": base,
            "revision": revision,
            "r": RANK,
            "lora_alpha": ALPHA,
            "lora_dropout": 0.0,
            "bias": "none",
            "target_modules": [*dict.fromkeys(part.split(".")[-2] for part in self._factors)],
        }
