"""The network on the C++ kernels. Its operations are recorded once, and each batch is then one call without the GIL."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lfm2_diffusion.backends.backend import Weights
from lfm2_diffusion.backends.int8 import _native
from lfm2_diffusion.backends.int8.layout import Int8Matrix, Int8Weights
from lfm2_diffusion.backends.network import Attention, Linear, Network, Norm, ShortConv
from lfm2_diffusion.backends.passes import Pass, Result, SampledToken, Sampling, Traits

RESIDUAL, PROJECTED, MIXED, HIDDEN, LOGITS = range(5)  # the program's registers


@dataclass(frozen=True)
class _Recorder:
    """The operations, over registers."""

    program: _native.Program
    weights: Weights
    quantized: Int8Weights

    def norm_embeddings(self, x: int, norm: Norm) -> int:
        self.program.norm_embeddings(self._norm_weight(norm), norm.eps, norm.centred)
        return x

    def norm_linear(self, x: int, linear: Linear) -> int:
        return self._linear(x, PROJECTED, linear)

    def add_linear(self, residual: int, x: int, linear: Linear) -> int:
        return self._linear(x, residual, linear, add=True)

    def norm_glu(self, x: int, linear: Linear) -> int:
        return self._linear(x, HIDDEN, linear)

    def lm_head(self, x: int, linear: Linear) -> int:
        return self._linear(x, LOGITS, linear)

    def attention(self, qkv: int, attention: Attention) -> int:
        query_weight, key_weight = self._norm_weight(attention.query_norm), self._norm_weight(attention.key_norm)
        eps = attention.query_norm.eps if attention.query_norm else 0.0
        heads = attention.heads, attention.kv_heads, attention.head_dim
        self.program.attention(qkv, MIXED, *heads, query_weight, key_weight, eps, attention.rotary, attention.window)
        return MIXED

    def short_conv(self, bcx: int, conv: ShortConv) -> int:
        self.program.short_conv(bcx, MIXED, _floats(self.weights.array(conv.taps))[:, 0].T.copy())
        return MIXED

    def narrow(self, residual: int, x: int, margin: int) -> tuple[int, int]:
        self.program.narrow(residual, x, margin)
        return residual, x

    def _linear(self, source: int, target: int, linear: Linear, add: bool = False) -> int:
        matrix, adapter = self.quantized.matrices[linear.name], None
        if stored := self.quantized.adapters.get(linear.name):
            ranks = Linear({"ranks": len(stored.down_scales)}, linear.inputs, linear.norm)
            adapter = _native.Adapter(
                self._matrix(stored.down(matrix), ranks),
                stored.up,
                stored.firsts[: 2 * len(stored.up)].tolist(),
            )
        self.program.linear(source, target, self._matrix(matrix, linear), adapter, add)
        return target

    def _matrix(self, matrix: Int8Matrix, linear: Linear) -> _native.Matrix:
        weight = np.ones_like(matrix.multipliers)
        if linear.norm:
            weight[: linear.inputs] = self._norm_weight(linear.norm)
        outliers = matrix.outliers(linear.inputs)
        return _native.Matrix(
            weights=matrix.weights,
            scales=matrix.scales,
            multipliers=matrix.multipliers * weight,
            outliers=outliers.tolist(),
            outlier_weights=matrix.outlier_weights * weight[outliers, None],
            bias=[value for bias in linear.biases for value in _floats(self.weights.array(bias)).tolist()],
            inputs=linear.inputs,
            outputs=linear.outputs,
            norm_eps=linear.norm.eps if linear.norm else None,
            gated=linear.gated,
            centred=bool(linear.norm and linear.norm.centred),
            gelu=linear.gelu,
        )

    def _norm_weight(self, norm: Norm | None) -> NDArray[np.float32]:
        return _floats(self.weights.array(norm.weight)) if norm else np.empty(0, np.float32)


class NativeBackend:
    def __init__(
        self,
        network: Network,
        weights: Weights,
        suppress_tokens: Sequence[int],
        quantized: Int8Weights,
        kernel: str,
        threads: int,
    ) -> None:
        self.kernel, self._network = kernel, network
        # The table stays mapped from the checkpoint, so only the rows that are used take memory.
        table = weights.array(network.embedding)
        table = np.require(table, np.uint16 if table.dtype == np.uint16 else np.float32, "A")
        self._program = _native.Program(kernel, threads, table, 2 * len(network.rotaries[0].frequencies))
        self._program.finish(network.forward(_Recorder(self._program, weights, quantized), RESIDUAL), suppress_tokens)
        self.traits = Traits(
            ridge_rows=self._program.ridge_rows(),
            attention_cost=network.attention_share * self._program.int16_cost(),
            exact_rows=True,
            bytes_per_position=self._program.bytes_per_position(),
            cache_step=_native.KEY_BLOCK,
        )

    def new_cache(self, positions: int) -> _native.Cache:
        positions += -positions % _native.KEY_BLOCK
        return self._program.new_cache(positions, self._network.rotary_tables(positions))

    def copy_cache(self, source: _native.Cache, target: _native.Cache, length: int) -> None:
        self._program.copy_cache(source, target, length)

    def drop_cache(self, cache: _native.Cache) -> None:
        pass

    def run(self, batch: Sequence[tuple[_native.Cache, Pass]]) -> list[Result]:
        passes, all_logits = [], []
        for cache, pass_ in batch:
            sampling = _fused(pass_.sampling)
            logits = None if sampling else np.empty((len(pass_.outputs), self._program.vocab_size()), np.float32)
            rows = (pass_.ids, pass_.start, pass_.kv_end, pass_.outputs, pass_.kv_skip, pass_.use_lora)
            passes.append(_native.Pass(cache, *rows, sampling, logits))
            all_logits.append(logits)
        return [
            _choices(found, pass_) if logits is None else logits
            for (_, pass_), found, logits in zip(batch, self._program.run(passes), all_logits, strict=True)
        ]


def _floats(array: NDArray[Any]) -> NDArray[np.float32]:
    return (array.astype(np.uint32) << 16).view(np.float32) if array.dtype == np.uint16 else array.astype(np.float32)


def _fused(sampling: Sampling | None) -> _native.Sampling | None:
    if sampling is None:
        return None
    given, drafts = ([-1 if one is None else one for one in ids] for ids in (sampling.scored_ids, sampling.draft_ids))
    bitmasks = [bits or b"" for bits in sampling.bitmasks]
    return _native.Sampling(
        sampling.temperature,
        sampling.top_p,
        sampling.uniforms,
        sampling.top_logprobs,
        given,
        drafts,
        sampling.tolerance,
        bitmasks,
        sampling.top_k,
        sampling.min_p,
        sampling.entropy,
        sampling.penalties and _native.Penalties(*sampling.penalties),
        sampling.logprob_token_ids,
        sampling.constrained,
        sampling.biases,
    )


def _choices(found: list[tuple[int, float]], pass_: Pass) -> list[SampledToken]:
    each = len(found) // len(pass_.outputs) if pass_.outputs else 1
    has_entropy = pass_.sampling and pass_.sampling.entropy
    rows = (found[at : at + each] for at in range(0, len(found), each))
    return [SampledToken(*row[0], tuple(row[1:-1]), row[-1][1] if has_entropy else None) for row in rows]
