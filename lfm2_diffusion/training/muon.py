"""Muon (arXiv 2502.16982): momentum, orthogonalised.

`torch.optim.Muon` takes one matrix at a time in bfloat16, which most CPUs lack. Here, those of a shape go together.
"""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

MOMENTUM, DECAY = 0.9, 0.02
UPDATE_RMS = 0.2  # about that of AdamW, so that the two take like rates


class Muon:
    def __init__(self, parameters: Sequence[Tensor]) -> None:
        by_shape = defaultdict(list)
        for parameter in parameters:
            by_shape[parameter.shape].append(parameter)
        self._groups = [(group, group[0].new_zeros(len(group), *shape)) for shape, group in by_shape.items()]

    @torch.no_grad()
    def step(self, rate: float) -> None:
        """Uses up the parameters' gradients."""
        for group, momentum in self._groups:
            gradient = torch.stack([parameter.grad for parameter in group if parameter.grad is not None])
            momentum.lerp_(gradient, 1 - MOMENTUM)
            update = _orthogonalised(gradient.lerp_(momentum, MOMENTUM))
            for parameter, change in zip(group, update, strict=True):
                parameter.mul_(1 - rate * DECAY).sub_(change, alpha=rate * UPDATE_RMS * max(change.shape) ** 0.5)
                parameter.grad = None


def _orthogonalised(stack: Tensor) -> Tensor:
    """Five Newton-Schulz steps, which bring every singular value near 1."""
    is_tall = stack.shape[1] > stack.shape[2]
    x: Tensor = stack.mT if is_tall else stack
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, -4.775 * gram + 2.0315 * gram @ gram, x, beta=3.4445)
    return x.mT if is_tall else x
