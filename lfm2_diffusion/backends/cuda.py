"""bfloat16 on a GPU. A small pass is bound by kernel launches, so a shape that comes again is replayed as a graph."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lfm2_diffusion.backends.operations import Graph, Weights
from lfm2_diffusion.backends.passes import Pass
from lfm2_diffusion.backends.torch_backend import TorchBackend
from lfm2_diffusion.backends.torch_operations import Rows, TorchCache
from lfm2_diffusion.errors import LoadError

MAX_REPLAYED_ROWS = 256
MAX_SHAPES = 48  # each graph holds its own logits
KEYS_STEP = 256  # attention reads this many more positions at a time, so that a growing answer keeps its shape

Forward = Callable[[], Tensor]
Shape = tuple[int, int, bool]  # rows, keys, adapter


def require_gpu() -> None:
    if torch.version.cuda is None:
        raise LoadError("The backend cuda needs a CUDA build of torch: install one, or set LFM2_BACKEND=int8.")
    if not torch.cuda.is_available():
        raise LoadError("The backend cuda found no GPU: give Docker --gpus all, or set LFM2_BACKEND=int8.")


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
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            logits = forward()

        def replay() -> Tensor:
            graph.replay()
            return logits

        return replay


@dataclass(frozen=True)
class _Replay:
    inputs: Tensor  # [4, rows]: ids, positions, sees, outputs
    run: Forward


class CudaCache(TorchCache):
    """A graph holds the addresses of one cache, and so lives and dies with it."""

    def __init__(self, graph: Graph, positions: int, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(graph, _round_up(positions), dtype, device)
        self.shapes: OrderedDict[Shape, _Replay | None] = OrderedDict()  # the latest last; None if seen only once
        self.record: Callable[[Forward], Forward] | None = None


class CudaBackend(TorchBackend):
    kernel = "cuda_graphs"
    free_rows = 200.0

    def __init__(
        self,
        graph: Graph,
        weights: Weights,
        banned_ids: Sequence[int],
        dtype: torch.dtype = torch.bfloat16,
        device: str = "cuda",
        recorder: Callable[[], Callable[[Forward], Forward]] = GraphRecorder,
    ) -> None:
        try:
            super().__init__(graph, weights, banned_ids, dtype=dtype, device=device)
        except torch.OutOfMemoryError as error:
            raise LoadError("The model does not fit in the GPU's free memory: free some, or use int8.") from error
        self._recorder = recorder

    def new_cache(self, positions: int) -> CudaCache:
        return CudaCache(self._graph, positions, self._dtype, self._device)

    def logits(self, cache: TorchCache, pass_: Pass) -> Tensor:
        assert isinstance(cache, CudaCache)
        rows = len(pass_.ids)
        shape = (rows, _round_up(max(pass_.sees)), pass_.adapter)
        if rows > MAX_REPLAYED_ROWS:
            return super().logits(cache, pass_)
        if shape not in cache.shapes:
            if len(cache.shapes) == MAX_SHAPES:
                cache.shapes.popitem(last=False)
            cache.shapes[shape] = None
            return super().logits(cache, pass_)

        cache.shapes.move_to_end(shape)
        outputs = [*pass_.outputs, *[0] * (rows - len(pass_.outputs))]
        inputs = torch.tensor([pass_.ids, range(pass_.start, pass_.start + rows), pass_.sees, outputs])
        replay = cache.shapes[shape] = cache.shapes[shape] or self._record(cache, inputs.to(self._device), shape)
        replay.inputs.copy_(inputs)
        return replay.run()[: len(pass_.outputs)].clone()

    def _record(self, cache: CudaCache, inputs: Tensor, shape: Shape) -> _Replay:
        _, keys, adapter = shape
        ids, positions, sees, outputs = inputs
        rows = Rows(ids, positions, sees, outputs, keys)
        # A memory pool ends with its last graph.
        if cache.record is None or not any(cache.shapes.values()):
            cache.record = self._recorder()
        return _Replay(inputs, cache.record(lambda: self._forward(cache, rows, adapter)))


def _round_up(positions: int) -> int:
    return -(-positions // KEYS_STEP) * KEYS_STEP
