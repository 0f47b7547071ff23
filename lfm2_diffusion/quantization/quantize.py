"""A float matrix to smoothed, rotated int8, in the layout that the native kernels read.

With `s` the smoothing and `H` the rotation, x W' = ((x / s) H) ((W * s) H)'. Smoothing moves half of each input's
size into the weights (SmoothQuant, arXiv 2211.10438). The rotation spreads what outliers remain over their group
(QuaRot, arXiv 2404.00456). After it the rounding error follows the L2 norms, not the peaks, so those are what the
smoothing balances. A few inputs are huge at a text's first token, and those stay in float (LLM.int8, arXiv 2208.07339).
"""

import torch
from torch import Tensor
from torch.nn import functional

from lfm2_diffusion.backends.int8.layout import GROUP, PANEL, ZERO, Int8Adapter, Int8Matrix
from lfm2_diffusion.backends.int8.rotation import rotate, stored_order
from lfm2_diffusion.backends.network import Linear

CHUNK = 32 * PANEL  # outputs quantised at a time, which bounds the memory taken
# An input that was all but silent in calibration must not be blown up when it does speak.
LEAST_NORM = 0.05
OUTLIER_RATIO, MOST_OUTLIERS = 50, 8  # to a usual smoothed input; in a matrix


def quantize(matrix: Tensor, usual: Tensor, first: Tensor, linear: Linear) -> Int8Matrix:
    """`matrix` is [outputs, inputs]. `first` has the input rows seen at a text's first token, and `usual` the rest."""
    norms = _column_norms(usual)
    multipliers = (_floored(_column_norms(matrix)) / _floored(norms)).sqrt()
    usual_size = ((norms * multipliers).square().mean() / len(usual)).sqrt()
    sizes, largest = (first.abs().amax(0) * multipliers).topk(min(MOST_OUTLIERS, linear.inputs))
    multipliers[largest[sizes > OUTLIER_RATIO * usual_size]] = 0
    return _rounded(matrix, multipliers, linear)


def quantize_adapter(up: Tensor, down: Tensor, base: Int8Matrix, linear: Linear) -> Int8Adapter:
    """`up` is [outputs, ranks] and `down` [ranks, inputs]."""
    ranks, order = len(down), stored_order(linear)
    halves = (up[order] * (order >= 0)[:, None]).view(-1, PANEL // 2, ranks)
    used = halves.ne(0).any(1).int()
    firsts, stops = used.argmax(1), ranks - used.flip(1).argmax(1)
    window = max(int(((stops - firsts) * used.amax(1)).max()), 1)
    firsts = firsts.clamp(max=ranks - window)
    windows = halves.take_along_dim(firsts[:, None, None] + torch.arange(window), dim=2)
    multipliers = torch.from_numpy(base.multipliers[: linear.inputs])
    rounded = _rounded(down, multipliers, Linear({"down": ranks}, linear.inputs))
    return Int8Adapter(
        rounded.weights,
        rounded.scales,
        rounded.outlier_weights,
        windows.view(-1, PANEL, window).mT.bfloat16().contiguous().view(torch.uint16).numpy(),
        functional.pad(firsts.int(), (0, -len(firsts) % 16)).numpy(),
    )


def _rounded(matrix: Tensor, multipliers: Tensor, linear: Linear) -> Int8Matrix:
    order, is_outlier = stored_order(linear), multipliers == 0
    smoothing = torch.where(is_outlier, 0, 1 / multipliers)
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
    outlier_weights = (matrix[:, is_outlier][order] * (order >= 0)[:, None]).T.contiguous()
    multipliers = functional.pad(multipliers, (0, depth - linear.inputs))
    return Int8Matrix(weights.numpy(), scales.numpy(), multipliers.numpy(), outlier_weights.numpy())


def _column_norms(matrix: Tensor) -> Tensor:
    """Squared in chunks, which bounds the memory taken."""
    return torch.stack([rows.square().sum(0) for rows in matrix.split(256)]).sum(0).sqrt()


def _floored(norms: Tensor) -> Tensor:
    return norms.clamp(min=max(LEAST_NORM * float(norms.median()), 1e-8))
