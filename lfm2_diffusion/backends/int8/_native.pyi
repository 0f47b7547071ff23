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
        outliers: Sequence[int],
        outlier_weights: Floats,
        bias: Sequence[float],
        inputs: int,
        outputs: int,
        norm_eps: float | None,
        gated: bool,
        centred: bool,
        gelu: bool,
    ) -> None: ...

class Adapter:
    def __init__(self, down: Matrix, up: NDArray[np.uint16], firsts: Sequence[int]) -> None: ...

class Cache: ...

class Penalties:
    def __init__(
        self,
        bias: Sequence[tuple[int, float]],
        repetition: float,
        frequency: float,
        presence: float,
        prompt_ids: Sequence[int],
        answer_ids: Sequence[int],
        drafted: Sequence[Sequence[int]],
        /,
    ) -> None: ...

class Sampling:
    def __init__(
        self,
        temperature: float,
        top_p: float,
        uniforms: Sequence[float],
        top_logprobs: int,
        scored: Sequence[int],
        drafts: Sequence[int],
        tolerance: float,
        bitmasks: Sequence[bytes],
        top_k: int,
        min_p: float,
        entropy: bool,
        penalties: Penalties | None,
        logprob_token_ids: Sequence[int],
        constrained: bool,
        biases: Sequence[Sequence[tuple[int, float]]],
        /,
    ) -> None: ...

class Pass:
    def __init__(
        self,
        cache: Cache,
        ids: Sequence[int],
        start: int,
        kv_end: Sequence[int],
        outputs: Sequence[int],
        kv_skip: Sequence[tuple[int, int]],
        use_lora: Sequence[bool],
        sampling: Sampling | None,
        logits: Floats | None,
    ) -> None: ...

class Program:
    def __init__(self, kernel: str, threads: int, table: Floats | NDArray[np.uint16], head_dim: int, /) -> None: ...
    def norm_embeddings(self, weight: Floats, eps: float, centred: bool, /) -> None: ...
    def linear(self, source: int, target: int, matrix: Matrix, adapter: Adapter | None, add: bool, /) -> None: ...
    def attention(
        self,
        source: int,
        target: int,
        heads: int,
        kv_heads: int,
        head_dim: int,
        query_weight: Floats,
        key_weight: Floats,
        eps: float,
        rotary: int,
        window: int,
        /,
    ) -> None: ...
    def short_conv(self, source: int, target: int, taps: Floats, /) -> None: ...
    def narrow(self, residual: int, other: int, margin: int, /) -> None: ...
    def finish(self, logits: int, suppress_tokens: Sequence[int], /) -> None: ...
    def new_cache(self, positions: int, rotary: Floats, /) -> Cache: ...
    def copy_cache(self, source: Cache, target: Cache, length: int, /) -> None: ...
    def vocab_size(self) -> int: ...
    def ridge_rows(self) -> float: ...
    def int16_cost(self) -> float: ...
    def bytes_per_position(self) -> int: ...
    def run(self, passes: Sequence[Pass], /) -> list[list[tuple[int, float]]]: ...
