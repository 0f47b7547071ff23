"""int8 weights where the native kernels cannot run: widened to float a little at a time, with plain torch operations.

It saves the memory but not the time. Activations stay in float, as nothing here would be faster for rounding them.
"""

import torch
from torch import Tensor

from lfm2_diffusion.backends.int8.quantize import ZERO, Int8Matrix, Int8Weights, rotate, stored_order
from lfm2_diffusion.backends.operations import Graph, Linear

CHUNK_WEIGHTS = 1 << 19  # widened at a time, so that they stay in the CPU's cache


class PortableProducts:
    def __init__(self, graph: Graph, quantized: Int8Weights) -> None:
        linears = {linear.name: linear for linear in graph.linears}
        self._matrices = {key: _unpack(matrix, linears[key[0]]) for key, matrix in quantized.items()}

    def __call__(self, adapter: bool, x: Tensor, linear: Linear) -> Tensor:
        plain = self._matrices[linear.name, False]
        weights, scales, multipliers = self._matrices.get((linear.name, adapter), plain)
        columns = rotate(x * multipliers).T
        chunks = weights.split(max(CHUNK_WEIGHTS // weights.shape[1], 1))
        return torch.cat([chunk.float() @ columns for chunk in chunks]).T.contiguous() * scales


def _unpack(matrix: Int8Matrix, linear: Linear) -> tuple[Tensor, Tensor, Tensor]:
    """Weights as [outputs, padded inputs], their scales, and the inputs' multipliers."""
    places = stored_order(linear).argsort()[-linear.outputs :]
    rows = matrix.weights.view(torch.int32)[..., 0].transpose(1, 2).flatten(0, 1)[places].contiguous()
    return (
        rows.view(torch.uint8).sub_(ZERO).view(torch.int8),
        matrix.scales[places],
        matrix.multipliers[: linear.inputs].clone(),
    )
