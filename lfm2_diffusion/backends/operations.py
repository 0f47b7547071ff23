"""The fused operations that every network is written over, and what a backend needs to run them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from lfm2_diffusion.backends.passes import Choice, Pass, Sampling

T = TypeVar("T")


@dataclass(frozen=True)
class Norm:
    """RMS normalisation."""

    gain: str  # a tensor's name, as all names here are
    eps: float


@dataclass(frozen=True, eq=False)
class Linear:
    """One or more matrices of the checkpoint, stacked so that they take one product."""

    parts: Mapping[str, int]  # the outputs taken from each
    inputs: int
    norm: Norm | None = None  # applied to the input
    gated: bool = False  # the first half of the outputs gates the second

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

    def table(self, positions: int) -> Tensor:
        """[positions, head_dim + 1]: cosines, sines, and the factor on queries."""
        position = torch.arange(positions, dtype=torch.float32)[:, None]
        angles = position * torch.tensor(self.frequencies)
        growth = 1 + self.query_beta * torch.log1p(torch.floor(position / self.query_period))
        return torch.cat([angles.cos() * self.amplitude, angles.sin() * self.amplitude, growth], dim=1)


@dataclass(frozen=True, eq=False)
class Attention:
    """Reads rows of [queries, keys, values]. Caches keys and values."""

    heads: int
    kv_heads: int
    head_dim: int
    query_norm: Norm | None = None  # per head, before the rotation
    key_norm: Norm | None = None


@dataclass(frozen=True, eq=False)
class ShortConv:
    """Reads rows of [B, C, X] and gives C * conv(B * X), over a position and its two neighbours. Caches B * X."""

    taps: str
    channels: int


Mixer = Attention | ShortConv


class Operations(Protocol[T]):
    """`T` stands for the rows of one pass: a tensor, or the register that will hold them."""

    def norm_linear(self, x: T, linear: Linear) -> T: ...

    def add_linear(self, residual: T, x: T, linear: Linear) -> T: ...

    def norm_swiglu(self, x: T, linear: Linear) -> T: ...

    def attention(self, qkv: T, attention: Attention) -> T: ...

    def short_conv(self, bcx: T, conv: ShortConv) -> T: ...

    def narrow(self, residual: T, x: T, margin: int) -> tuple[T, T]:
        """Rows further than `margin` from every output row no longer matter. At 0, just the output rows remain."""

    def head(self, x: T, linear: Linear) -> T: ...


class Graph(Protocol):
    """A network, as a backend sees it."""

    @property
    def embedding(self) -> str: ...

    @property
    def rotary(self) -> Rotary: ...

    @property
    def linears(self) -> Sequence[Linear]: ...

    @property
    def mixers(self) -> Sequence[Mixer]: ...

    @property
    def vectors(self) -> Mapping[str, tuple[int, ...]]:
        """The shapes of the small tensors that stay in float: gains and taps."""

    def forward(self, operations: Operations[T], x: T) -> T:
        """From embeddings to the logits of the output rows."""


class Weights(Protocol):
    def tensor(self, name: str) -> Tensor:
        """Mapped from its file, in the file's type."""

    def matrix(self, linear: Linear, dtype: torch.dtype) -> Tensor:
        """[outputs, inputs]"""

    def adapts(self, linear: Linear) -> bool: ...

    def low_rank(self, linear: Linear) -> tuple[Tensor, Tensor]:
        """Float32 `up` [outputs, rank] and `down` [rank, inputs]: the adapter adds their product to the matrix."""


class Backend(Protocol):
    """Runs passes, one at a time. A cache is whatever `new_cache` returns."""

    kernel: str
    exact_rows: bool  # a causal row's bits do not depend on how rows are split over passes
    free_rows: float  # a pass of this many rows spends as long on arithmetic as on reading the weights

    def new_cache(self, positions: int) -> Any: ...

    def logits(self, cache: Any, pass_: Pass) -> Tensor:
        """Float32 [outputs, vocabulary]. Banned ids are at minus infinity."""

    def choose(self, cache: Any, pass_: Pass, sampling: Sampling) -> list[Choice]: ...
