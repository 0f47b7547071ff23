"""The network on the C++ kernels. Its operations are recorded once, and each pass is then one call without the GIL."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lfm2_diffusion.backends import choosing
from lfm2_diffusion.backends.int8 import _native
from lfm2_diffusion.backends.int8.quantize import Int8Matrix, Int8Weights
from lfm2_diffusion.backends.operations import Attention, Graph, Linear, Norm, ShortConv, Weights
from lfm2_diffusion.backends.passes import Choice, Pass, Sampling

RESIDUAL, PROJECTED, MIXED, HIDDEN, LOGITS = range(5)  # the program's registers
FREE_ROWS = {"avx512_vnni": 14.0, "avx512": 5.5, "avx2": 3.5}


@dataclass(frozen=True)
class _Recorder:
    """The operations, over registers."""

    program: _native.Program
    weights: Weights
    quantized: Int8Weights

    def norm_linear(self, x: int, linear: Linear) -> int:
        return self._linear(x, PROJECTED, linear)

    def add_linear(self, residual: int, x: int, linear: Linear) -> int:
        return self._linear(x, residual, linear, add=True)

    def norm_swiglu(self, x: int, linear: Linear) -> int:
        return self._linear(x, HIDDEN, linear)

    def head(self, x: int, linear: Linear) -> int:
        return self._linear(x, LOGITS, linear)

    def attention(self, qkv: int, attention: Attention) -> int:
        query_gain, key_gain = self._gain(attention.query_norm), self._gain(attention.key_norm)
        eps = attention.query_norm.eps if attention.query_norm else 0.0
        self.program.attention(
            qkv, MIXED, attention.heads, attention.kv_heads, attention.head_dim, query_gain, key_gain, eps
        )
        return MIXED

    def short_conv(self, bcx: int, conv: ShortConv) -> int:
        self.program.short_conv(bcx, MIXED, self.weights.tensor(conv.taps)[:, 0].T.float().contiguous().numpy())
        return MIXED

    def narrow(self, residual: int, x: int, margin: int) -> tuple[int, int]:
        self.program.narrow(residual, x, margin)
        return residual, x

    def _linear(self, source: int, target: int, linear: Linear, add: bool = False) -> int:
        plain = self.quantized[linear.name, False]
        adapted = self.quantized.get((linear.name, True), plain)
        self.program.linear(source, target, self._matrix(plain, linear), self._matrix(adapted, linear), add)
        return target

    def _matrix(self, matrix: Int8Matrix, linear: Linear) -> _native.Matrix:
        multipliers = matrix.multipliers.numpy().copy()
        if linear.norm:
            multipliers[: linear.inputs] *= self._gain(linear.norm)
        return _native.Matrix(
            weights=matrix.weights.numpy(),
            scales=matrix.scales.numpy(),
            multipliers=multipliers,
            inputs=linear.inputs,
            outputs=linear.outputs,
            norm_eps=linear.norm.eps if linear.norm else None,
            gated=linear.gated,
        )

    def _gain(self, norm: Norm | None) -> NDArray[np.float32]:
        return self.weights.tensor(norm.gain).float().numpy() if norm else np.empty(0, np.float32)


class NativeBackend:
    exact_rows = True

    def __init__(
        self,
        graph: Graph,
        weights: Weights,
        banned_ids: Sequence[int],
        quantized: Int8Weights,
        kernel: str,
        threads: int,
    ) -> None:
        self.kernel, self.free_rows = kernel, FREE_ROWS[kernel]
        self._rotary = graph.rotary
        # The table stays mapped from the checkpoint, so only the rows that are used take memory.
        table = weights.tensor(graph.embedding)
        table = table.view(torch.uint16) if table.dtype == torch.bfloat16 else table.float()
        self._program = _native.Program(kernel, threads, table.numpy(), 2 * len(graph.rotary.frequencies))
        self._program.finish(graph.forward(_Recorder(self._program, weights, quantized), RESIDUAL), banned_ids)

    def new_cache(self, positions: int) -> _native.Cache:
        positions += -positions % _native.KEY_BLOCK
        return self._program.new_cache(positions, self._rotary.table(positions).numpy())

    def logits(self, cache: _native.Cache, pass_: Pass) -> Tensor:
        return torch.from_numpy(self._program.logits(cache, _native_pass(pass_)))

    def choose(self, cache: _native.Cache, pass_: Pass, sampling: Sampling) -> list[Choice]:
        if sampling.watched_ids or sampling.given_ids:
            return choosing.choose(self.logits(cache, pass_), sampling)
        found = self._program.choose(
            cache, _native_pass(pass_), sampling.temperature, sampling.top_p, sampling.uniforms, sampling.alternatives
        )
        each = 1 + sampling.alternatives
        return [Choice(*found[at], tuple(found[at + 1 : at + each])) for at in range(0, len(found), each)]


def _native_pass(pass_: Pass) -> _native.Pass:
    return _native.Pass(pass_.ids, pass_.start, pass_.sees, pass_.outputs, pass_.adapter)
