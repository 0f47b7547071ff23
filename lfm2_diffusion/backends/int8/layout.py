"""How int8 weights lie in memory, for every kernel and in the warm cache."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

PANEL = 32  # outputs that are stored together
GROUP = 64  # inputs that are rotated together
ZERO = 128  # x86 multiplies unsigned bytes by signed ones, and the weights are the unsigned side


class Int8Matrix(NamedTuple):
    """Inputs are padded to whole groups and outputs to whole panels, with zeros."""

    weights: NDArray[np.uint8]  # [panels, inputs / 4, PANEL, 4], each ZERO too high
    scales: NDArray[np.float32]  # [outputs]
    multipliers: NDArray[np.float32]  # [inputs]: one over the smoothing, or 0 for an outlier
    outlier_weights: NDArray[np.float32]  # [outliers, outputs], which are not smoothed or rounded

    def outliers(self, inputs: int) -> NDArray[np.intp]:
        """The few inputs that stay in float."""
        return np.flatnonzero(self.multipliers[:inputs] == 0)


class Int8Adapter(NamedTuple):
    """A LoRA beside a matrix. `down` is int8 and has that matrix's smoothing, so both read the same bytes.

    Each part of a stacked matrix has ranks of its own, so half a panel needs only a window of them.
    """

    down_weights: NDArray[np.uint8]
    down_scales: NDArray[np.float32]
    down_outlier_weights: NDArray[np.float32]
    up: NDArray[np.uint16]  # bfloat16 [panels, window, PANEL]
    firsts: NDArray[np.int32]  # [half panels, padded to whole cache lines]: where each one's window begins

    def down(self, base: Int8Matrix) -> Int8Matrix:
        return Int8Matrix(self.down_weights, self.down_scales, base.multipliers, self.down_outlier_weights)


class Int8Weights(NamedTuple):
    """By the linear's name."""

    matrices: dict[str, Int8Matrix]
    adapters: dict[str, Int8Adapter]
