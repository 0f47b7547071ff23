"""Muon (arXiv 2502.16982) for LoRA factors: momentum, orthogonalised. The layers' factors of one name go together."""

from collections.abc import Sequence

import torch
from torch import Tensor

from training.lora import Lora

MOMENTUM, DECAY = 0.95, 0.02
UPDATE_RMS = 0.2  # about that of AdamW, so that the two take like rates


def orthogonalised(stack: Tensor) -> Tensor:
    """Five Newton-Schulz steps, which bring every singular value near 1."""
    tall = stack.shape[1] > stack.shape[2]
    x: Tensor = stack.mT if tall else stack
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(5):
        gram = x @ x.mT
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return x.mT if tall else x


class Muon:
    def __init__(self, lora: Lora) -> None:
        self._stacks = [[factors[name].requires_grad_() for factors in lora] for name in lora[0]]
        self._momenta = [torch.zeros_like(torch.stack(stack)) for stack in self._stacks]
        self.parameters = [factor for stack in self._stacks for factor in stack]

    @torch.no_grad()
    def step(self, gradients: Sequence[Tensor], rate: float) -> None:
        """`gradients` are those of `parameters`."""
        left = iter(gradients)
        for stack, momentum in zip(self._stacks, self._momenta, strict=True):
            gradient = torch.stack([next(left) for _ in stack])
            momentum.lerp_(gradient, 1 - MOMENTUM)
            update = orthogonalised(gradient.lerp(momentum, MOMENTUM)) * (UPDATE_RMS * max(stack[0].shape) ** 0.5)
            for factor, change in zip(stack, update, strict=True):
                factor.mul_(1 - rate * DECAY).sub_(change, alpha=rate)
