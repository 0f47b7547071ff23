"""int8 weights where the native kernels cannot run: widened to float a little at a time, with plain torch operations.

It saves the memory but not the time. Activations stay in float, as nothing here would be faster for rounding them.
"""

import torch
from torch import Tensor

from lfm2_diffusion.backends.int8.layout import ZERO, Int8Matrix, Int8Weights
from lfm2_diffusion.backends.int8.rotation import rotate, stored_order
from lfm2_diffusion.backends.network import Linear, Network

CHUNK_WEIGHTS = 1 << 19  # widened at a time, so that they stay in the CPU's cache


class PortableProduct:
    def __init__(self, network: Network, quantized: Int8Weights) -> None:
        self._matrices = {linear: _unpack(quantized.matrices[linear.name], linear) for linear in network.linears}

    def __call__(self, x: Tensor, linear: Linear) -> Tensor:
        weights, scales, multipliers = self._matrices[linear]
        columns = rotate(x * multipliers).T
        chunks = weights.split(max(CHUNK_WEIGHTS // weights.shape[1], 1))
        return torch.cat([chunk.float() @ columns for chunk in chunks]).T.contiguous() * scales


def _unpack(matrix: Int8Matrix, linear: Linear) -> tuple[Tensor, Tensor, Tensor]:
    """Weights as [outputs, padded inputs], their scales, and the inputs' multipliers."""
    places = stored_order(linear).argsort()[-linear.outputs :]
    weights, scales, multipliers = map(torch.as_tensor, matrix)
    rows = weights.view(torch.int32)[..., 0].transpose(1, 2).flatten(0, 1)[places].contiguous()
    return (
        rows.view(torch.uint8).sub_(ZERO).view(torch.int8),
        scales[places],
        multipliers[: linear.inputs].clone(),
    )
