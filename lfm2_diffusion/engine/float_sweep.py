"""Many passes in float32 with one matrix in memory at a time: all their rows go through each operation together."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lfm2_diffusion.backends.operations import Attention, Linear, ShortConv
from lfm2_diffusion.backends.torch_operations import RowOperations, Rows, TorchCache, TorchOperations
from lfm2_diffusion.engine.samples import Sample
from lfm2_diffusion.models.blueprint import Blueprint

# Shown each linear once: its float32 matrix, and its input [rows of all passes, inputs].
Observer = Callable[[Linear, Tensor, Tensor], None]


def float_logits(blueprint: Blueprint, samples: Sequence[Sample], observe: Observer | None = None) -> list[Tensor]:
    """The logits of each pass of each sample, in order."""
    network, weights = blueprint.network, blueprint.weights
    passes = [pass_ for sample in samples for pass_ in sample]
    with torch.no_grad():
        ids = torch.tensor([token for pass_ in passes for token in pass_.ids])
        x = weights.tensor(network.embedding)[ids].float()
        logits = network.forward(_Sweep(blueprint, samples, observe), x)
    logits[:, list(blueprint.card.banned_ids)] = -torch.inf
    return list(logits.split([len(pass_.outputs) for pass_ in passes]))


class _Sweep(RowOperations):
    def __init__(self, blueprint: Blueprint, samples: Sequence[Sample], observe: Observer | None) -> None:
        network, cpu = blueprint.network, torch.device("cpu")
        vectors = {name: blueprint.weights.tensor(name).to(torch.float32, copy=True) for name in network.vectors}
        super().__init__(vectors, self._multiply)
        self._weights, self._head, self._observe = blueprint.weights, network.head, observe

        self._mixing: list[TorchOperations] = []
        self._sizes: list[int] = []
        outputs, adapted = [], []
        for sample in samples:
            cache = TorchCache(network, max(max(pass_.sees) for pass_ in sample), torch.float32, cpu)
            for pass_ in sample:
                outputs += [sum(self._sizes) + row for row in pass_.outputs]
                adapted += [pass_.adapter] * len(pass_.ids)
                self._sizes.append(len(pass_.ids))
                self._mixing.append(TorchOperations(vectors, self._multiply, cache, Rows.of(pass_, cpu)))
        self._outputs, self._adapted = torch.tensor(outputs, dtype=torch.long), torch.tensor(adapted)

    def attention(self, qkv: Tensor, attention: Attention) -> Tensor:
        parts = zip(self._mixing, qkv.split(self._sizes), strict=True)
        return torch.cat([operations.attention(rows, attention) for operations, rows in parts])

    def short_conv(self, bcx: Tensor, conv: ShortConv) -> Tensor:
        parts = zip(self._mixing, bcx.split(self._sizes), strict=True)
        return torch.cat([operations.short_conv(rows, conv) for operations, rows in parts])

    def narrow(self, residual: Tensor, x: Tensor, margin: int) -> tuple[Tensor, Tensor]:
        return residual, x  # the observer is shown every row

    def _multiply(self, x: Tensor, linear: Linear) -> Tensor:
        matrix = self._weights.matrix(linear, torch.float32)
        if self._observe:
            self._observe(linear, matrix, x)
        y = (x[self._outputs] if linear is self._head else x) @ matrix.T
        if self._weights.adapts(linear):
            up, down = self._weights.low_rank(linear)
            y[self._adapted] += x[self._adapted] @ down.T @ up.T
        return y
