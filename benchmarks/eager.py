"""LFM2 as an ordinary eager PyTorch model, a module for each matrix. The baseline and the peers are made from it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn import functional

from lfm2_diffusion.backends.backend import Weights
from lfm2_diffusion.backends.network import Attention, Layer, Linear, Norm, ShortConv
from lfm2_diffusion.models.model import Checkpoint


@dataclass
class BlockCache:
    """A pass from position 0 replaces it. A later one replaces its own rows, and reads the others."""

    start: int = 0
    states: dict[nn.Module, dict[str, Tensor]] = field(default_factory=lambda: defaultdict(dict))

    def update(self, owner: nn.Module, name: str, rows: Tensor) -> Tensor:
        """Positions are on the last axis but one."""
        if self.start == 0:
            self.states[owner][name] = rows
        else:
            self.states[owner][name][..., self.start : self.start + rows.shape[-2], :] = rows
        return self.states[owner][name]


class RmsNorm(nn.Module):
    def __init__(self, weights: Weights, norm: Norm | None) -> None:
        super().__init__()
        assert norm is not None
        self.gain, self.eps = nn.Parameter(weights.tensor(norm.weight).float()), norm.eps

    def forward(self, x: Tensor) -> Tensor:
        return self.gain * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps))


class SelfAttention(nn.Module):
    def __init__(self, weights: Weights, into: Linear, shape: Attention) -> None:
        super().__init__()
        self.shape = shape
        self.query, self.key, self.value = _linears(weights, into)
        self.query_norm, self.key_norm = RmsNorm(weights, shape.query_norm), RmsNorm(weights, shape.key_norm)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, cache: BlockCache | None) -> Tensor:
        heads, kv_heads, size = self.shape.heads, self.shape.kv_heads, self.shape.head_dim

        def split(rows: Tensor, count: int) -> Tensor:
            return rows.view(1, -1, count, size).transpose(1, 2)

        def turn(rows: Tensor) -> Tensor:
            return rows * cos + torch.cat([-rows[..., size // 2 :], rows[..., : size // 2]], dim=-1) * sin

        def repeat(rows: Tensor) -> Tensor:
            return rows[:, :, None].expand(-1, -1, heads // kv_heads, -1, -1).reshape(1, heads, -1, size)

        queries = turn(self.query_norm(split(self.query(x), heads)))
        keys, values = turn(self.key_norm(split(self.key(x), kv_heads))), split(self.value(x), kv_heads)
        if cache:
            keys, values = cache.update(self, "keys", keys), cache.update(self, "values", values)
        mixed = functional.scaled_dot_product_attention(queries, repeat(keys), repeat(values))
        return mixed.transpose(1, 2).reshape(-1, heads * size)


class Convolution(nn.Module):
    """As three shifted slices: OpenVINO cannot compile the form with `conv1d`."""

    def __init__(self, weights: Weights, into: Linear, shape: ShortConv) -> None:
        super().__init__()
        self.channels = shape.channels
        [self.into] = _linears(weights, into)
        self.taps = nn.ParameterList(weights.tensor(shape.taps)[:, 0].T.float().contiguous().unbind())

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, cache: BlockCache | None) -> Tensor:
        b, c, x = self.into(x).split(self.channels, dim=1)
        here, edge = b * x, torch.zeros(1, self.channels)
        padded = torch.cat([edge, cache.update(self, "inputs", here) if cache else here, edge])
        if cache:
            padded = padded[cache.start : cache.start + len(here) + 2]
        return c * (padded[:-2] * self.taps[0] + here * self.taps[1] + padded[2:] * self.taps[2])


class Block(nn.Module):
    def __init__(self, weights: Weights, layer: Layer) -> None:
        super().__init__()
        self.mixer_norm, self.ffn_norm = RmsNorm(weights, layer.in_proj.norm), RmsNorm(weights, layer.gate_up.norm)
        self.mixer: nn.Module
        if isinstance(layer.mixer, Attention):
            self.mixer = SelfAttention(weights, layer.in_proj, layer.mixer)
        else:
            self.mixer = Convolution(weights, layer.in_proj, layer.mixer)
        self.out, self.gate, self.up, self.down = _linears(weights, layer.out_proj, layer.gate_up, layer.down)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, cache: BlockCache | None) -> Tensor:
        x = x + self.out(self.mixer(self.mixer_norm(x), cos, sin, cache))
        normed = self.ffn_norm(x)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))


class Eager(nn.Module):
    """From embeddings [rows, width] to the logits of the rows `outputs`. Every row sees every other."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        network, weights = checkpoint.network, checkpoint.weights
        self.blocks = nn.ModuleList(Block(weights, layer) for layer in network.layers)
        self.norm, [self.head] = RmsNorm(weights, network.lm_head.norm), _linears(weights, network.lm_head)
        self.frequencies = nn.Parameter(torch.tensor(network.rotary.frequencies * 2))
        self.requires_grad_(False).eval()

    def forward(self, x: Tensor, outputs: Tensor, cache: BlockCache | None = None) -> Tensor:
        positions = torch.arange(x.shape[0]) + (cache.start if cache else 0)
        angles = positions[:, None].float() * self.frequencies
        cos, sin = angles.cos(), angles.sin()
        for block in self.blocks:
            x = block(x, cos, sin, cache)
        return self.head(self.norm(x[outputs]))


def embed(checkpoint: Checkpoint, ids: Sequence[int]) -> Tensor:
    return checkpoint.weights.tensor(checkpoint.network.embedding)[list(ids)].float()


def _linears(weights: Weights, *stacks: Linear) -> list[nn.Module]:
    modules: list[nn.Module] = []
    for stack in stacks:
        for name, outputs in stack.parts.items():
            module = nn.Linear(stack.inputs, outputs, bias=False, device="meta")
            module.weight = nn.Parameter(weights.tensor(name)[:outputs].float())
            modules.append(module)
    return modules
