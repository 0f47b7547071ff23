"""How int8 weights lie in memory, for every kernel and in the warm cache."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from lfm2_diffusion.backends.network import Linear

PANEL = 32  # outputs that are stored together
GROUP = 64  # inputs that are rotated together
ZERO = 128  # x86 multiplies unsigned bytes by signed ones, and the weights are the unsigned side


class Int8Matrix(NamedTuple):
    """Inputs are padded to whole groups and outputs to whole panels, with zeros."""

    weights: Tensor  # uint8 [panels, inputs / 4, PANEL, 4], each ZERO too high
    scales: Tensor  # [outputs]
    multipliers: Tensor  # [inputs]: one over the smoothing


class Int8Adapter(NamedTuple):
    """A LoRA beside a matrix. `down` is int8 and has that matrix's smoothing, so both read the same bytes.

    Each part of a stacked matrix has ranks of its own, so half a panel needs only a window of them.
    """

    down_weights: Tensor
    down_scales: Tensor
    up: Tensor  # bfloat16 [panels, window, PANEL]
    firsts: Tensor  # int32 [half panels, padded to whole cache lines]: where each one's window begins


class Int8Weights(NamedTuple):
    """By the linear's name."""

    matrices: dict[str, Int8Matrix]
    adapters: dict[str, Int8Adapter]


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
