"""What quantising does in torch, and the portable product undoes."""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from lfm2_diffusion.backends.int8.layout import GROUP, PANEL
from lfm2_diffusion.backends.network import Linear


def stored_order(linear: Linear) -> Tensor:
    """The output at each stored place, or -1 for padding. A gated panel holds 16 gates and then their 16 values."""
    halves = 2 if linear.gated else 1
    outputs = torch.arange(linear.outputs).view(halves, -1)
    padded = functional.pad(outputs, (0, -outputs.shape[1] % (PANEL // halves)), value=-1)
    return padded.view(halves, -1, PANEL // halves).transpose(0, 1).flatten()


def rotate(x: Tensor) -> Tensor:
    """The orthonormal Hadamard transform of each group of the last axis, which is padded to whole groups."""
    if missing := -x.shape[-1] % GROUP:
        x = functional.pad(x, (0, missing))
    return (x.reshape(-1, GROUP) @ _hadamard()).view(x.shape)


@cache
def _hadamard() -> Tensor:
    signs = [[(-1) ** (row & column).bit_count() for column in range(GROUP)] for row in range(GROUP)]
    return torch.tensor(signs).div(GROUP**0.5)
