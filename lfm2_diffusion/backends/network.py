"""The one network that all our architectures are, as plain data: pre-norm layers of a mixer and a gated feed-forward.

It is written over a few fused operations, which are all that a backend has to supply.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")


@dataclass(frozen=True)
class Norm:
    """RMS normalisation, or LayerNorm without a bias."""

    weight: str  # a tensor's name, as all names here are
    eps: float
    centred: bool = False  # the mean is taken off first, as in LayerNorm


@dataclass(frozen=True, eq=False)
class Linear:
    """One or more matrices of the checkpoint, stacked so that they take one product."""

    parts: Mapping[str, int]  # the outputs taken from each
    inputs: int
    norm: Norm | None = None  # applied to the input
    gated: bool = False  # the first half of the outputs gates the second
    gelu: bool = False  # in place of a gate's SiLU; without a gate, on every output
    biases: tuple[str, ...] = ()  # one for each part, or none; never with a gate

    @property
    def name(self) -> str:
        return next(iter(self.parts))

    @property
    def outputs(self) -> int:
        return sum(self.parts.values())


@dataclass(frozen=True)
class Rotary:
    """Half-split rotary positions: value j of a head turns with value j + head_dim / 2."""

    frequencies: tuple[float, ...]
    amplitude: float = 1.0
    query_beta: float = 0.0  # Llama 4: queries grow by 1 + beta * ln(1 + floor(position / period))
    query_period: int = 1

    def table(self, positions: int) -> NDArray[np.float32]:
        """[positions, head_dim + 1]: cosines, sines, and the factor on queries."""
        position = np.arange(positions, dtype=np.float32)[:, None]
        angles = (position * np.array(self.frequencies, np.float32)).astype(float)  # rounded as in training
        growth = 1 + self.query_beta * np.log1p(position // self.query_period)
        return np.hstack([np.cos(angles) * self.amplitude, np.sin(angles) * self.amplitude, growth], dtype=np.float32)


@dataclass(frozen=True, eq=False)
class Attention:
    """Reads rows of [queries, keys, values]. Caches keys and values."""

    heads: int
    kv_heads: int
    head_dim: int
    query_norm: Norm | None = None  # per head, before the rotation
    key_norm: Norm | None = None
    rotary: int = 0  # which of the network's
    window: int = 0  # a row sees so many positions to each side; with 0, all


@dataclass(frozen=True, eq=False)
class ShortConv:
    """Reads rows of [B, C, X] and gives C * conv(B * X), over a position and its two neighbours. Caches B * X."""

    taps: str
    channels: int


Mixer = Attention | ShortConv


class Operations(Protocol[T]):
    """`T` stands for the rows of one batch: a tensor, or the register that will hold them."""

    def norm_embeddings(self, x: T, norm: Norm) -> T: ...

    def norm_linear(self, x: T, linear: Linear) -> T: ...

    def add_linear(self, residual: T, x: T, linear: Linear) -> T: ...

    def norm_glu(self, x: T, linear: Linear) -> T: ...

    def attention(self, qkv: T, attention: Attention) -> T: ...

    def short_conv(self, bcx: T, conv: ShortConv) -> T: ...

    def narrow(self, residual: T, x: T, margin: int) -> tuple[T, T]:
        """Rows further than `margin` from every output row no longer matter. At 0, just the output rows remain."""

    def lm_head(self, x: T, linear: Linear) -> T: ...


@dataclass(frozen=True)
class Layer:
    in_proj: Linear
    mixer: Mixer
    out_proj: Linear
    gate_up: Linear
    down: Linear


@dataclass(frozen=True, kw_only=True)
class Network:
    embedding: str
    table_rows: int  # of the embedding and the LM head as stored, filler included
    embedding_norm: Norm | None = None
    layers: tuple[Layer, ...]
    head_dense: Linear | None = None  # before the LM head
    lm_head: Linear
    rotaries: tuple[Rotary, ...]

    def forward(self, operations: Operations[T], x: T) -> T:
        """From embeddings to the logits of the output rows."""
        if self.embedding_norm:
            x = operations.norm_embeddings(x, self.embedding_norm)
        for layer, reach in zip(self.layers, self._reaches, strict=True):
            projected = operations.norm_linear(x, layer.in_proj)
            if isinstance(layer.mixer, Attention):
                mixed = operations.attention(projected, layer.mixer)
            else:
                mixed = operations.short_conv(projected, layer.mixer)
            if reach is not None:
                x, mixed = operations.narrow(x, mixed, reach)
            x = operations.add_linear(x, mixed, layer.out_proj)
            x = operations.add_linear(x, operations.norm_glu(x, layer.gate_up), layer.down)
        if self.head_dense:
            x = operations.norm_linear(x, self.head_dense)
        return operations.lm_head(x, self.lm_head)

    def rotary_tables(self, positions: int) -> NDArray[np.float32]:
        """[rotaries, positions, head_dim + 1]"""
        return np.stack([rotary.table(positions) for rotary in self.rotaries])

    @cached_property
    def _reaches(self) -> list[int | None]:
        """By layer, how far the layers after it look to each side. None while attention is still to come."""
        later = [self.mixers[index + 1 :] for index in range(len(self.layers))]
        return [len(rest) if all(isinstance(mixer, ShortConv) for mixer in rest) else None for rest in later]

    @property
    def mixers(self) -> list[Mixer]:
        return [layer.mixer for layer in self.layers]

    @property
    def linears(self) -> list[Linear]:
        in_layers = [(layer.in_proj, layer.out_proj, layer.gate_up, layer.down) for layer in self.layers]
        return [*(linear for four in in_layers for linear in four), *filter(None, [self.head_dense, self.lm_head])]

    @property
    def cached_per_position(self) -> int:
        return sum(
            2 * mixer.kv_heads * mixer.head_dim if isinstance(mixer, Attention) else mixer.channels
            for mixer in self.mixers
        )

    @property
    def attention_share(self) -> float:
        """The multiply-adds of attending to one position, over those of a row's matrix products."""
        attending = sum(2 * mixer.heads * mixer.head_dim for mixer in self.mixers if isinstance(mixer, Attention))
        return attending / sum(linear.inputs * linear.outputs for linear in self.linears)

    @property
    def vectors(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the small tensors that stay in float: norm weights, biases and taps."""
        shapes: dict[str, tuple[int, ...]] = {
            linear.norm.weight: (linear.inputs,) for linear in self.linears if linear.norm
        }
        if self.embedding_norm:
            shapes[self.embedding_norm.weight] = (self.lm_head.inputs,)
        for linear in self.linears:
            shapes |= {bias: (size,) for bias, size in zip(linear.biases, linear.parts.values(), strict=False)}
        for mixer in self.mixers:
            if isinstance(mixer, ShortConv):
                shapes[mixer.taps] = (mixer.channels, 1, 3)
            else:
                shapes |= {norm.weight: (mixer.head_dim,) for norm in (mixer.query_norm, mixer.key_norm) if norm}
        return shapes

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor that a checkpoint of this network holds."""
        matrices = {name: (rows, linear.inputs) for linear in self.linears for name, rows in linear.parts.items()}
        tables = dict.fromkeys((self.embedding, self.lm_head.name), (self.table_rows, self.lm_head.inputs))
        return self.vectors | matrices | tables
