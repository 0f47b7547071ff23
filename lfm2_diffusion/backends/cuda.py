"""bfloat16 on a GPU. A small batch is bound by kernel launches, so a shape that comes again is replayed as a graph."""

import logging
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lfm2_diffusion.backends.backend import Weights
from lfm2_diffusion.backends.network import Network
from lfm2_diffusion.backends.passes import Pass
from lfm2_diffusion.backends.torch_backend import TorchBackend, adapts
from lfm2_diffusion.backends.torch_operations import Rows, TorchCache
from lfm2_diffusion.errors import LoadError

MAX_REPLAYED_ROWS = 256
MAX_SHAPES = 48  # each graph holds its own logits
EXACT_ROWS, ROWS_STEP = 4, 16  # a pass with drafts has another size each time
KEYS_STEP = 256  # attention reads this many more positions at a time, so that a growing answer keeps its shape

Forward = Callable[[], Tensor]

logger = logging.getLogger(__name__)


def require_gpu() -> None:
    if torch.version.cuda is None:
        raise LoadError("The backend cuda needs a CUDA build of torch: install one, or set LFM2_BACKEND=int8.")
    if not torch.cuda.is_available():
        raise LoadError("The backend cuda found no GPU: give Docker --gpus all, or set LFM2_BACKEND=int8.")
    torch.backends.cuda.enable_cudnn_sdp(
        False
    )  # it would plan again for each shape, and nearly every pass has a new one


class GraphRecorder:
    """Records forward passes as CUDA graphs. They never run together, so they share their working memory."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def __call__(self, forward: Forward) -> Forward:
        # Libraries set themselves up per stream on first use, which a recording must not hold.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            forward()
        graph = torch.cuda.CUDAGraph()
        capture = torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local")
        # A capture that fails does not put the stream back by itself.
        with torch.cuda.stream(torch.cuda.current_stream()), capture:
            logits = forward()

        def replay() -> Tensor:
            graph.replay()
            return logits

        return replay


@dataclass(frozen=True)
class _Shape:
    """A graph holds the addresses of its KV caches, so it serves every sequence that is given them."""

    caches: tuple[TorchCache, ...]
    rows: tuple[int, ...]
    keys: tuple[int, ...]
    adapter: bool


@dataclass(frozen=True)
class _Replay:
    inputs: Tensor  # [7, rows of all passes]: their tables, and then their outputs
    run: Forward


class CudaBackend(TorchBackend):
    kernel = "cuda_graphs"

    def __init__(
        self,
        network: Network,
        weights: Weights,
        suppress_tokens: Sequence[int],
        dtype: torch.dtype = torch.bfloat16,
        device: str = "cuda",
        recorder: Callable[[], Callable[[Forward], Forward]] = GraphRecorder,
    ) -> None:
        try:
            super().__init__(network, weights, suppress_tokens, dtype=dtype, device=device)
        except torch.OutOfMemoryError as error:
            raise LoadError("The model does not fit in the GPU's free memory: free some, or use int8.") from error
        self.traits = replace(self.traits, ridge_rows=200.0, cache_step=KEYS_STEP)
        self._shapes: OrderedDict[_Shape, _Replay | None] = OrderedDict()  # the latest last; None if seen only once
        self._new_recorder = recorder
        self._recorder: Callable[[Forward], Forward] | None = None
        self._can_record = True

    def new_cache(self, positions: int) -> TorchCache:
        return super().new_cache(_round_up(positions))

    def drop_cache(self, cache: TorchCache) -> None:
        for shape in [shape for shape in self._shapes if cache in shape.caches]:
            del self._shapes[shape]

    def _logits(self, batch: Sequence[tuple[TorchCache, Pass]]) -> Sequence[Tensor]:
        caches, passes = zip(*batch, strict=True)
        rows = tuple(_padded(len(pass_.ids)) for pass_ in passes)
        shape = _Shape(caches, rows, tuple(_round_up(max(pass_.kv_end)) for pass_ in passes), adapts(batch))
        if sum(rows) > MAX_REPLAYED_ROWS or not (self._can_record or self._shapes.get(shape)):
            return super()._logits(batch)
        if shape not in self._shapes:
            if len(self._shapes) == MAX_SHAPES:
                self._shapes.popitem(last=False)
            self._shapes[shape] = None
            return super()._logits(batch)

        self._shapes.move_to_end(shape)
        inputs = torch.cat([_inputs_of(pass_) for pass_ in passes], dim=1)
        try:
            replay = self._shapes[shape] = self._shapes[shape] or self._record(shape, inputs.to(self._device))
        except RuntimeError as error:
            logits = super()._logits(batch)  # if this fails too, the fault is not the graph's
            self._can_record = False
            logger.warning("A CUDA graph cannot be recorded, so passes run without new ones, more slowly: %s", error)
            return logits
        replay.inputs.copy_(inputs)
        parts = zip(replay.run().split(rows), passes, strict=True)
        return [padded[: len(pass_.outputs)].clone() for padded, pass_ in parts]

    def _record(self, shape: _Shape, inputs: Tensor) -> _Replay:
        parts = zip(shape.caches, inputs.split(shape.rows, dim=1), shape.keys, strict=True)
        batch = [(cache, Rows(part[:-1], part[-1], keys)) for cache, part, keys in parts]
        # A memory pool ends with its last graph.
        if self._recorder is None or not any(self._shapes.values()):
            self._recorder = self._new_recorder()
        return _Replay(inputs, self._recorder(lambda: self._forward(batch, shape.adapter)))


def _inputs_of(pass_: Pass) -> Tensor:
    """There are as many outputs as rows, so that their number is no part of the shape. Padding repeats the last row."""
    rows = _padded(len(pass_.ids))
    columns = [*Rows.table_of(pass_), pass_.outputs or [0]]
    return torch.tensor([[*column, *[column[-1]] * (rows - len(column))] for column in columns], dtype=torch.long)


def _padded(rows: int) -> int:
    return rows if rows <= EXACT_ROWS else rows + -rows % ROWS_STEP


def _round_up(positions: int) -> int:
    return -(-positions // KEYS_STEP) * KEYS_STEP
