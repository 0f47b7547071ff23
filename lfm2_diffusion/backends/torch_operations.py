"""The operations in plain torch: the readable reference. The float, CUDA and portable int8 backends all run it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn import functional

from lfm2_diffusion.backends.network import Attention, Linear, Mixer, Network, Norm, ShortConv
from lfm2_diffusion.backends.passes import Pass

Product = Callable[[Tensor, Linear], Tensor]  # [rows, inputs] to [rows, outputs]
LowRank = Mapping[Linear, Sequence[Tensor]]  # an adapter's `up` and `down`


class TorchCache:
    def __init__(self, network: Network, positions: int, dtype: torch.dtype, device: torch.device) -> None:
        def shape(mixer: Mixer) -> tuple[int, ...]:
            if isinstance(mixer, Attention):
                return (2, mixer.kv_heads, positions, mixer.head_dim)
            return (positions + 2, mixer.channels)  # position p is row p + 1

        self.states = {mixer: torch.zeros(shape(mixer), dtype=dtype, device=device) for mixer in network.mixers}
        self.rotaries = torch.from_numpy(network.rotary_tables(positions)).to(device, dtype)


@dataclass(frozen=True)
class Rows:
    """A pass as tensors. Nothing reads their values on the host, so a CUDA graph can replay it with others."""

    table: Tensor  # [6, rows], as `table_of` gives it
    outputs: Tensor
    keys: int  # places of the cache that attention reads
    all_visible: bool = False  # every row sees every one of them

    @classmethod
    def of(cls, pass_: Pass, device: torch.device) -> "Rows":
        table, outputs = (
            torch.tensor(values, dtype=torch.long, device=device) for values in (cls.table_of(pass_), pass_.outputs)
        )
        return cls(table, outputs, max(pass_.kv_end), min(pass_.kv_end) == max(pass_.kv_end) and not pass_.kv_skip)

    @staticmethod
    def table_of(pass_: Pass) -> list[Sequence[int]]:
        """Ids, whether the adapter is on, places, sees, and the skips' starts and stops."""
        zeros = [0] * len(pass_.ids)
        kv_skip = zip(*pass_.kv_skip, strict=True) if pass_.kv_skip else (zeros, zeros)
        return [pass_.ids, pass_.use_lora or zeros, range(pass_.start, pass_.stop), pass_.kv_end, *kv_skip]


class Mixing:
    """The operations in which rows see each other, for one pass on its cache."""

    def __init__(self, cache: TorchCache, rows: Rows) -> None:
        self._cache, self._rows = cache, rows
        self._places, self._kv_end, self._skip_starts, self._skip_stops = rows.table[2:]
        self._positions = self._places - (self._skip_stops - self._skip_starts)
        table = cache.rotaries[:, self._positions, None]
        cos, sin = table[..., :-1].chunk(2, dim=-1)
        self._cos, self._sin = torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)
        self._query_growth = table[..., -1:]
        self._biases: dict[tuple[int, int], Tensor] = {}

    def attention(self, qk: Tensor, v: Tensor, attention: Attention) -> Tensor:
        heads, kv_heads, rotary = attention.heads, attention.kv_heads, attention.rotary
        qk = torch.addcmul(qk * self._cos[rotary], qk.roll(attention.head_dim // 2, dims=-1), self._sin[rotary])
        q, k = qk.split([heads, kv_heads], dim=1)

        states = self._with_cached(torch.stack([k, v]).transpose(1, 2), attention)
        keys, values = states[:, None, :, : self._rows.keys]
        # The query heads that share a key head become rows of one head: [1, kv_heads, group * rows, head_dim].
        grouped = (q * self._query_growth[rotary]).transpose(0, 1).reshape(1, kv_heads, -1, attention.head_dim)
        bias = self._bias(heads // kv_heads, attention.window, q.dtype)
        mixed = functional.scaled_dot_product_attention(grouped, keys, values, bias)
        return torch.unflatten(mixed[0], 1, (-1, len(qk))).permute(2, 0, 1, 3).flatten(1)

    def short_conv(self, bcx: Tensor, conv: ShortConv, taps: Tensor) -> Tensor:
        b, c, x = bcx.chunk(3, dim=-1)
        here, places, state = b * x, self._places, self._cache.states[conv]
        state.index_copy_(0, places + 1, here)
        right = state[places + 2] * (places + 1 < self._kv_end)[:, None]
        left = state[torch.where(places == self._skip_stops, self._skip_starts, places)]
        return c * (taps[0] * left).addcmul(taps[1], here).addcmul(taps[2], right)

    def _with_cached(self, states: Tensor, attention: Attention) -> Tensor:
        """Given the rows' keys and values, those of all places: [2, kv_heads, places, head_dim]."""
        return self._cache.states[attention].index_copy_(2, self._places, states)

    def _bias(self, group: int, window: int, dtype: torch.dtype) -> Tensor | None:
        """[group * rows, keys]: minus infinity where a row does not see."""
        if self._rows.all_visible and not 0 < window < self._rows.keys - 1:
            return None
        if (group, window) not in self._biases:
            keys = torch.arange(self._rows.keys, device=self._kv_end.device)
            skipped = (keys >= self._skip_starts[:, None]) & (keys < self._skip_stops[:, None])
            hidden = skipped | (keys >= self._kv_end[:, None])
            if window:  # it counts positions, so not what is skipped
                distances = torch.where(
                    keys < self._skip_starts[:, None], self._positions[:, None], self._places[:, None]
                )
                hidden |= (distances - keys).abs() > window
            bias = torch.zeros_like(hidden, dtype=dtype).masked_fill(hidden, -torch.inf)
            self._biases[group, window] = bias.repeat(group, 1)
        return self._biases[group, window]


class TorchOperations:
    """For a batch, whose passes' rows lie one after another. Passes mix in order, so they may share a cache."""

    mixing = Mixing

    def __init__(
        self,
        vectors: Mapping[str, Tensor],
        product: Product,
        low_rank: LowRank,
        batch: Sequence[tuple[TorchCache, Rows]],
    ) -> None:
        self._vectors, self._product, self._low_rank = vectors, product, low_rank
        self._mixing = [self.mixing(cache, rows) for cache, rows in batch]
        self._sizes = [rows.table.shape[1] for _, rows in batch]
        firsts = accumulate(self._sizes, initial=0)
        self.outputs = torch.cat([rows.outputs + first for (_, rows), first in zip(batch, firsts, strict=False)])
        self.ids, self._use_lora = torch.cat([rows.table[:2] for _, rows in batch], dim=1)

    def norm_embeddings(self, x: Tensor, norm: Norm) -> Tensor:
        return self._norm(x, norm)

    def norm_linear(self, x: Tensor, linear: Linear) -> Tensor:
        y = self._multiply(self._norm(x, linear.norm), linear)
        return functional.gelu(y) if linear.gelu and not linear.gated else y

    def add_linear(self, residual: Tensor, x: Tensor, linear: Linear) -> Tensor:
        return residual + self._multiply(x, linear)

    def norm_glu(self, x: Tensor, linear: Linear) -> Tensor:
        gate, up = self.norm_linear(x, linear).chunk(2, dim=-1)
        return (functional.gelu(gate) if linear.gelu else functional.silu(gate)) * up

    def lm_head(self, x: Tensor, linear: Linear) -> Tensor:
        return self.norm_linear(x, linear).float()

    def attention(self, qkv: Tensor, attention: Attention) -> Tensor:
        heads, kv_heads = attention.heads, attention.kv_heads
        q, k, v = qkv.unflatten(1, (-1, attention.head_dim)).split([heads, kv_heads, kv_heads], dim=1)
        qk = torch.cat([self._norm(q, attention.query_norm), self._norm(k, attention.key_norm)], dim=1)
        parts = zip(self._mixing, qk.split(self._sizes), v.split(self._sizes), strict=True)
        return torch.cat([mixing.attention(qk, v, attention) for mixing, qk, v in parts])

    def short_conv(self, bcx: Tensor, conv: ShortConv) -> Tensor:
        taps = self._vectors[conv.taps][:, 0].T
        parts = zip(self._mixing, bcx.split(self._sizes), strict=True)
        return torch.cat([mixing.short_conv(rows, conv, taps) for mixing, rows in parts])

    def narrow(self, residual: Tensor, x: Tensor, margin: int) -> tuple[Tensor, Tensor]:
        if margin:
            return residual, x
        self._use_lora = self._use_lora[self.outputs]
        return residual[self.outputs], x[self.outputs]

    def _multiply(self, x: Tensor, linear: Linear) -> Tensor:
        y = self._product(x, linear)
        if linear.biases:
            y += torch.cat([self._vectors[bias] for bias in linear.biases])
        if linear in self._low_rank:
            up, down = self._low_rank[linear]
            y.addmm_(x @ down.T * self._use_lora[:, None], up.T)
        return y

    def _norm(self, x: Tensor, norm: Norm | None) -> Tensor:
        if not norm:
            return x
        normalize = functional.layer_norm if norm.centred else functional.rms_norm
        return normalize(x, x.shape[-1:], self._vectors[norm.weight], eps=norm.eps)
