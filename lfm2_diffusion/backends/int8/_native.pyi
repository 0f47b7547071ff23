from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float32]

KEY_BLOCK: int

def kernels() -> list[str]: ...

class Matrix:
    def __init__(
        self,
        weights: NDArray[np.uint8],
        scales: Floats,
        multipliers: Floats,
        inputs: int,
        outputs: int,
        norm_eps: float | None,
        gated: bool,
    ) -> None: ...

class Cache: ...

class Pass:
    def __init__(
        self, ids: Sequence[int], start: int, sees: Sequence[int], outputs: Sequence[int], adapter: bool, /
    ) -> None: ...

class Program:
    def __init__(self, kernel: str, threads: int, table: Floats | NDArray[np.uint16], head_dim: int, /) -> None: ...
    def linear(self, source: int, target: int, plain: Matrix, adapted: Matrix, add: bool, /) -> None: ...
    def attention(
        self,
        source: int,
        target: int,
        heads: int,
        kv_heads: int,
        head_dim: int,
        query_gain: Floats,
        key_gain: Floats,
        eps: float,
        /,
    ) -> None: ...
    def short_conv(self, source: int, target: int, taps: Floats, /) -> None: ...
    def narrow(self, residual: int, other: int, margin: int, /) -> None: ...
    def finish(self, logits: int, banned_ids: Sequence[int], /) -> None: ...
    def new_cache(self, positions: int, rotary: Floats, /) -> Cache: ...
    def logits(self, cache: Cache, pass_: Pass, /) -> Floats: ...
    def choose(
        self, cache: Cache, pass_: Pass, temperature: float, top_p: float, uniforms: Sequence[float], listed: int, /
    ) -> list[tuple[int, float]]: ...
