"""A float matrix to smoothed, rotated int8, in the layout that the native kernels read.

With `s` the smoothing and `H` the rotation, x W' = ((x / s) H) ((W * s) H)'. Smoothing moves half of each input's
size into the weights. The rotation spreads what outliers remain over their group. After it the rounding error follows
the L2 norms, not the peaks, so those are what the smoothing balances.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from lfm2_diffusion.backends.operations import Linear

PANEL = 32  # outputs that are stored together
GROUP = 64  # inputs that are rotated together
ZERO = 128  # x86 multiplies unsigned bytes by signed ones, and the weights are the unsigned side
CHUNK = 32 * PANEL  # outputs quantised at a time, which bounds the memory taken
# An input that was all but silent in calibration must not be blown up when it does speak.
LEAST_NORM = 0.05


class Int8Matrix(NamedTuple):
    """Inputs are padded to whole groups and outputs to whole panels, with zeros."""

    weights: Tensor  # uint8 [panels, inputs / 4, PANEL, 4], each ZERO too high
    scales: Tensor  # [outputs]
    multipliers: Tensor  # [inputs]: 1 / s


# By the linear's name and whether the adapter is merged in. Only linears that it touches have both.
Int8Weights = dict[tuple[str, bool], Int8Matrix]


def quantize(matrix: Tensor, input_norms: Tensor, linear: Linear) -> Int8Matrix:
    """`matrix` is [outputs, inputs], and `input_norms` the L2 norm of what was seen at each input."""
    smoothing = (_floored(input_norms) / _floored(column_norms(matrix))).sqrt()
    order = stored_order(linear)
    depth = -(-linear.inputs // GROUP) * GROUP
    weights = torch.empty(len(order) // PANEL, depth // 4, PANEL, 4, dtype=torch.uint8)
    scales = torch.empty(len(order))
    for start in range(0, len(order), CHUNK):
        outputs = order[start : start + CHUNK]
        rows = rotate(matrix.index_select(0, outputs.clamp(min=0)).mul_(smoothing))
        rows[outputs < 0] = 0
        scale = (torch.maximum(rows.amax(1), -rows.amin(1)) / 127).clamp(min=1e-30)
        rows = rows.div_(scale[:, None]).round_().add_(ZERO)
        scales[start : start + CHUNK] = scale
        fours = rows.to(torch.uint8).view(torch.int32).unflatten(0, (-1, PANEL))  # four inputs move as one word
        weights.view(torch.int32)[start // PANEL : (start + CHUNK) // PANEL, ..., 0] = fours.transpose(1, 2)
    return Int8Matrix(weights, scales, functional.pad(1 / smoothing, (0, depth - linear.inputs)))


def column_norms(matrix: Tensor) -> Tensor:
    """Squared in chunks, which bounds the memory taken."""
    return torch.stack([rows.square().sum(0) for rows in matrix.split(256)]).sum(0).sqrt()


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


def _floored(norms: Tensor) -> Tensor:
    return norms.clamp(min=max(LEAST_NORM * float(norms.median()), 1e-8))
