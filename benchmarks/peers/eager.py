"""A bidirectional network as an ordinary eager PyTorch model, a module for each matrix.

The baseline and the peers are made from it, so it keeps to operations that their exporters know.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn import functional

from lfm2_diffusion.backends.network import Attention, Linear, Mixer, Norm, ShortConv
from lfm2_diffusion.models.model import Checkpoint


@dataclass
class BlockCache:
    """A pass from position 0 replaces it. A later one replaces its own rows, and reads the others."""

    start: int = 0
    states: dict[tuple[Mixer, str], Tensor] = field(default_factory=dict)

    def update(self, mixer: Mixer, name: str, rows: Tensor) -> Tensor:
        """Positions are on the last axis but one."""
        if self.start == 0:
            self.states[mixer, name] = rows
        else:
            self.states[mixer, name][..., self.start : self.start + rows.shape[-2], :] = rows
        return self.states[mixer, name]


class Eager(nn.Module):
    """From embeddings [rows, width] to the logits of the rows `outputs`. Every row sees every other."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        self.network, weights = checkpoint.network, checkpoint.weights
        self.vectors = {name: weights.tensor(name).float() for name in self.network.vectors}
        self.stacks = nn.ModuleList(
            nn.ModuleList(map(_module, weights.matrix(linear, torch.float32).split([*linear.parts.values()])))
            for linear in self.network.linears
        )
        self.places = {linear: place for place, linear in enumerate(self.network.linears)}
        self.requires_grad_(False).eval()

    def forward(self, x: Tensor, outputs: Tensor, cache: BlockCache | None = None) -> Tensor:
        return self.network.forward(_Operations(self, x.shape[0], outputs, cache), x)


class _Operations:
    def __init__(self, model: Eager, rows: int, outputs: Tensor, cache: BlockCache | None) -> None:
        self._model, self._outputs, self._cache = model, outputs, cache
        self._positions = torch.arange(rows) + (cache.start if cache else 0)
        angles = (
            self._positions[:, None].float() * torch.tensor(one.frequencies * 2) for one in model.network.rotaries
        )
        self._turns = [(one.cos(), one.sin()) for one in angles]

    def norm_embeddings(self, x: Tensor, norm: Norm | None) -> Tensor:
        if not norm:
            return x
        gain = self._model.vectors[norm.weight]
        if norm.centred:
            return functional.layer_norm(x, gain.shape, gain, eps=norm.eps)
        return gain * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + norm.eps))

    def norm_linear(self, x: Tensor, linear: Linear) -> Tensor:
        x = self.norm_embeddings(x, linear.norm)
        parts = [module(x) for module in self._model.stacks[self._model.places[linear]].children()]
        y = torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]
        if linear.biases:
            y = y + torch.cat([self._model.vectors[bias][: linear.outputs] for bias in linear.biases])
        return functional.gelu(y) if linear.gelu and not linear.gated else y

    lm_head = norm_linear

    def add_linear(self, residual: Tensor, x: Tensor, linear: Linear) -> Tensor:
        return residual + self.norm_linear(x, linear)

    def norm_glu(self, x: Tensor, linear: Linear) -> Tensor:
        gate, up = self.norm_linear(x, linear).split(linear.outputs // 2, dim=1)
        return (functional.gelu(gate) if linear.gelu else functional.silu(gate)) * up

    def attention(self, qkv: Tensor, attention: Attention) -> Tensor:
        heads, kv_heads, size = attention.heads, attention.kv_heads, attention.head_dim
        cos, sin = self._turns[attention.rotary]

        def turn(rows: Tensor, norm: Norm | None) -> Tensor:
            rows = self.norm_embeddings(rows, norm)
            return rows * cos + torch.cat([-rows[..., size // 2 :], rows[..., : size // 2]], dim=-1) * sin

        def repeat(rows: Tensor) -> Tensor:
            if heads == kv_heads:
                return rows
            return rows[:, :, None].expand(-1, -1, heads // kv_heads, -1, -1).reshape(1, heads, -1, size)

        by_head = qkv.view(1, -1, heads + 2 * kv_heads, size).transpose(1, 2)
        queries, keys, values = by_head.split([heads, kv_heads, kv_heads], dim=1)
        queries, keys = turn(queries, attention.query_norm), turn(keys, attention.key_norm)
        if cache := self._cache:
            keys, values = cache.update(attention, "keys", keys), cache.update(attention, "values", values)
        bias = None
        if attention.window:
            bias = ((self._positions[:, None] - torch.arange(keys.shape[2])).abs() > attention.window).float() * -1e4
        mixed = functional.scaled_dot_product_attention(queries, repeat(keys), repeat(values), bias)
        return mixed.transpose(1, 2).reshape(-1, heads * size)

    def short_conv(self, bcx: Tensor, conv: ShortConv) -> Tensor:
        """As three shifted slices: OpenVINO cannot compile the form with `conv1d`."""
        b, c, x = bcx.split(conv.channels, dim=1)
        here, edge, cache = b * x, torch.zeros(1, conv.channels), self._cache
        padded = torch.cat([edge, cache.update(conv, "inputs", here) if cache else here, edge])
        if cache:
            padded = padded[cache.start : cache.start + len(here) + 2]
        left, middle, right = self._model.vectors[conv.taps][:, 0].T.contiguous()
        return c * (padded[:-2] * left + here * middle + padded[2:] * right)

    def narrow(self, residual: Tensor, x: Tensor, margin: int) -> tuple[Tensor, Tensor]:
        return (residual, x) if margin else (residual[self._outputs], x[self._outputs])


def embed(checkpoint: Checkpoint, ids: Sequence[int]) -> Tensor:
    return checkpoint.weights.tensor(checkpoint.network.embedding)[list(ids)].float()


def _module(matrix: Tensor) -> nn.Module:
    module = nn.Linear(matrix.shape[1], len(matrix), bias=False, device="meta")
    module.weight = nn.Parameter(matrix)
    return module
