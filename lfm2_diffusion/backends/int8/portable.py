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
        self._matrices = {linear: _Unpacked(quantized.matrices[linear.name], linear) for linear in network.linears}

    def __call__(self, x: Tensor, linear: Linear) -> Tensor:
        return self._matrices[linear].product(x)


class _Unpacked:
    def __init__(self, matrix: Int8Matrix, linear: Linear) -> None:
        places = stored_order(linear).argsort()[-linear.outputs :]
        weights, scales, multipliers, outlier_weights = map(torch.as_tensor, matrix)
        rows = weights.view(torch.int32)[..., 0].transpose(1, 2).flatten(0, 1)[places].contiguous()
        self._weights = rows.view(torch.uint8).sub_(ZERO).view(torch.int8)  # [outputs, padded inputs]
        self._scales, self._multipliers = scales[places], multipliers[: linear.inputs].clone()
        self._outliers = torch.as_tensor(matrix.outliers(linear.inputs))
        self._outlier_weights = outlier_weights[:, places]

    def product(self, x: Tensor) -> Tensor:
        columns = rotate(x * self._multipliers).T
        chunks = self._weights.split(max(CHUNK_WEIGHTS // self._weights.shape[1], 1))
        y = torch.cat([chunk.float() @ columns for chunk in chunks]).T.contiguous() * self._scales
        return y.addmm_(x[:, self._outliers], self._outlier_weights)
