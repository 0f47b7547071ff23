"""The operations in plain torch: the readable reference. The float, CUDA and portable int8 backends all run it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from lfm2_diffusion.backends.operations import Attention, Graph, Linear, Mixer, Norm, ShortConv
from lfm2_diffusion.backends.passes import Pass

Product = Callable[[Tensor, Linear], Tensor]  # [rows, inputs] to [rows, outputs]


class TorchCache:
    def __init__(self, graph: Graph, positions: int, dtype: torch.dtype, device: torch.device) -> None:
        def shape(mixer: Mixer) -> tuple[int, ...]:
            if isinstance(mixer, Attention):
                return (2, mixer.kv_heads, positions, mixer.head_dim)
            return (positions + 2, mixer.channels)  # position p is row p + 1

        self.states = {mixer: torch.zeros(shape(mixer), dtype=dtype, device=device) for mixer in graph.mixers}
        self.rotary = graph.rotary.table(positions).to(device, dtype)


@dataclass(frozen=True)
class Rows:
    """A pass as tensors. Nothing reads their values on the host, so a CUDA graph can replay it with others."""

    ids: Tensor
    positions: Tensor
    sees: Tensor
    outputs: Tensor
    keys: int  # positions of the cache that attention reads
    all_visible: bool = False  # every row sees every one of them

    @classmethod
    def of(cls, pass_: Pass, device: torch.device) -> "Rows":
        positions = range(pass_.start, pass_.start + len(pass_.ids))
        ids, places, sees, outputs = (
            torch.tensor(values, dtype=torch.long, device=device)
            for values in (pass_.ids, positions, pass_.sees, pass_.outputs)
        )
        return cls(ids, places, sees, outputs, max(pass_.sees), min(pass_.sees) == max(pass_.sees))


class RowOperations:
    """The operations that treat each row alone."""

    def __init__(self, vectors: Mapping[str, Tensor], product: Product) -> None:
        self._vectors = vectors
        self._product = product

    def norm_linear(self, x: Tensor, linear: Linear) -> Tensor:
        return self._product(self._norm(x, linear.norm), linear)

    def add_linear(self, residual: Tensor, x: Tensor, linear: Linear) -> Tensor:
        return residual + self._product(x, linear)

    def norm_swiglu(self, x: Tensor, linear: Linear) -> Tensor:
        gate, up = self.norm_linear(x, linear).chunk(2, dim=-1)
        return functional.silu(gate) * up

    def head(self, x: Tensor, linear: Linear) -> Tensor:
        return self.norm_linear(x, linear).float()

    def _norm(self, x: Tensor, norm: Norm | None) -> Tensor:
        return functional.rms_norm(x, x.shape[-1:], self._vectors[norm.gain], norm.eps) if norm else x


class TorchOperations(RowOperations):
    """All the operations, for one pass."""

    def __init__(self, vectors: Mapping[str, Tensor], product: Product, cache: TorchCache, rows: Rows) -> None:
        super().__init__(vectors, product)
        self._cache = cache
        self._rows = rows
        table = cache.rotary[rows.positions, None]
        cos, sin = table[..., :-1].chunk(2, dim=-1)
        self._cos, self._sin = torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)
        self._query_growth = table[..., -1:]
        self._biases: dict[int, Tensor] = {}

    def attention(self, qkv: Tensor, attention: Attention) -> Tensor:
        heads, kv_heads, rows = attention.heads, attention.kv_heads, self._rows
        q, k, v = qkv.unflatten(1, (-1, attention.head_dim)).split([heads, kv_heads, kv_heads], dim=1)
        qk = torch.cat([self._norm(q, attention.query_norm), self._norm(k, attention.key_norm)], dim=1)
        qk = torch.addcmul(qk * self._cos, qk.roll(attention.head_dim // 2, dims=-1), self._sin)
        q, k = qk.split([heads, kv_heads], dim=1)

        state = self._cache.states[attention]
        state.index_copy_(2, rows.positions, torch.stack([k, v]).transpose(1, 2))
        keys, values = state[:, None, :, : rows.keys]
        # The query heads that share a key head become rows of one head: [1, kv_heads, group * rows, head_dim].
        grouped = (q * self._query_growth).transpose(0, 1).reshape(1, kv_heads, -1, attention.head_dim)
        mixed = functional.scaled_dot_product_attention(grouped, keys, values, self._bias(heads // kv_heads, q.dtype))
        return torch.unflatten(mixed[0], 1, (-1, len(qkv))).permute(2, 0, 1, 3).flatten(1)

    def short_conv(self, bcx: Tensor, conv: ShortConv) -> Tensor:
        b, c, x = bcx.chunk(3, dim=-1)
        here, positions, state = b * x, self._rows.positions, self._cache.states[conv]
        state.index_copy_(0, positions + 1, here)
        right = state[positions + 2] * (positions + 1 < self._rows.sees)[:, None]
        taps = self._vectors[conv.taps][:, 0].T
        return c * (taps[0] * state[positions]).addcmul(taps[1], here).addcmul(taps[2], right)

    def narrow(self, residual: Tensor, x: Tensor, margin: int) -> tuple[Tensor, Tensor]:
        return (residual, x) if margin else (residual[self._rows.outputs], x[self._rows.outputs])

    def _bias(self, group: int, dtype: torch.dtype) -> Tensor | None:
        """[group * rows, keys]: minus infinity where a row does not see."""
        rows = self._rows
        if rows.all_visible:
            return None
        if group not in self._biases:
            hidden = torch.arange(rows.keys, device=rows.sees.device) >= rows.sees.repeat(group)[:, None]
            self._biases[group] = torch.zeros_like(hidden, dtype=dtype).masked_fill(hidden, -torch.inf)
        return self._biases[group]
