"""A backend over `TorchOperations`. What differs between float, CUDA and portable int8 is the matrix product."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from lfm2_diffusion.backends import choosing
from lfm2_diffusion.backends.operations import Graph, Linear, Weights
from lfm2_diffusion.backends.passes import Choice, Pass, Sampling
from lfm2_diffusion.backends.torch_operations import Rows, TorchCache, TorchOperations

Products = Callable[[bool, Tensor, Linear], Tensor]  # a `Product` with the adapter on or off


class FloatProducts:
    """The checkpoint's matrices as they are, with the adapter as a side path."""

    def __init__(self, graph: Graph, weights: Weights, dtype: torch.dtype, device: torch.device) -> None:
        self._matrices = {linear: weights.matrix(linear, dtype).to(device) for linear in graph.linears}
        self._low_rank = {
            linear: [factor.to(device, dtype) for factor in weights.low_rank(linear)]
            for linear in graph.linears
            if weights.adapts(linear)
        }

    def __call__(self, adapter: bool, x: Tensor, linear: Linear) -> Tensor:
        y = functional.linear(x, self._matrices[linear])
        if adapter and linear in self._low_rank:
            up, down = self._low_rank[linear]
            y.addmm_(x @ down.T, up.T)
        return y


class TorchBackend:
    kernel = "torch"
    exact_rows = False
    free_rows = 5.0

    def __init__(
        self,
        graph: Graph,
        weights: Weights,
        banned_ids: Sequence[int],
        products: Products | None = None,
        dtype: torch.dtype = torch.float32,
        device: str = "cpu",
    ) -> None:
        self._graph = graph
        self._dtype, self._device = dtype, torch.device(device)
        self._products = products or FloatProducts(graph, weights, dtype, self._device)
        self._embedding = weights.tensor(graph.embedding).to(device)
        self._vectors = {name: weights.tensor(name).to(device, dtype, copy=True) for name in graph.vectors}
        self._banned = torch.tensor(banned_ids, dtype=torch.long, device=device)

    def new_cache(self, positions: int) -> TorchCache:
        return TorchCache(self._graph, positions, self._dtype, self._device)

    def logits(self, cache: TorchCache, pass_: Pass) -> Tensor:
        return self._forward(cache, Rows.of(pass_, self._device), pass_.adapter)

    def choose(self, cache: TorchCache, pass_: Pass, sampling: Sampling) -> list[Choice]:
        return choosing.choose(self.logits(cache, pass_), sampling)

    def _forward(self, cache: TorchCache, rows: Rows, adapter: bool) -> Tensor:
        with torch.inference_mode():
            operations = TorchOperations(self._vectors, partial(self._products, adapter), cache, rows)
            logits = self._graph.forward(operations, self._embedding[rows.ids].to(self._dtype))
            return logits.index_fill_(1, self._banned, -torch.inf)
