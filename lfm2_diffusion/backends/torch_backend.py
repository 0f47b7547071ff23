"""A backend over `TorchOperations`. What differs between float, CUDA and portable int8 is the matrix product."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from lfm2_diffusion.backends.backend import Weights
from lfm2_diffusion.backends.network import Attention, Linear, Network
from lfm2_diffusion.backends.passes import Pass, Result, Traits
from lfm2_diffusion.backends.sampler import result_of
from lfm2_diffusion.backends.torch_operations import LowRank, Product, Rows, TorchCache, TorchOperations


class FloatProduct:
    """The checkpoint's matrices as they are."""

    def __init__(self, network: Network, weights: Weights, dtype: torch.dtype, device: torch.device) -> None:
        self._matrices = {linear: weights.matrix(linear, dtype).to(device) for linear in network.linears}

    def __call__(self, x: Tensor, linear: Linear) -> Tensor:
        return functional.linear(x, self._matrices[linear])


def low_rank_of(network: Network, weights: Weights, dtype: torch.dtype, device: torch.device) -> LowRank:
    with_lora = filter(weights.adapts, network.linears)
    return {linear: [factor.to(device, dtype) for factor in weights.low_rank(linear)] for linear in with_lora}


class TorchBackend:
    kernel = "torch"

    def __init__(
        self,
        network: Network,
        weights: Weights,
        suppress_tokens: Sequence[int],
        product: Product | None = None,
        dtype: torch.dtype = torch.float32,
        device: str = "cpu",
    ) -> None:
        self.traits = Traits(
            ridge_rows=8.0, bytes_per_position=network.cached_per_position * dtype.itemsize, device=device
        )
        self._network = network
        self._dtype, self._device = dtype, torch.device(device)
        self._product = product or FloatProduct(network, weights, dtype, self._device)
        self._low_rank = low_rank_of(network, weights, dtype, self._device)
        self._embedding = weights.tensor(network.embedding).to(device)
        self._vectors = {name: weights.tensor(name).to(device, dtype, copy=True) for name in network.vectors}
        self._banned = torch.tensor(suppress_tokens, dtype=torch.long, device=device)

    def new_cache(self, positions: int) -> TorchCache:
        return TorchCache(self._network, positions, self._dtype, self._device)

    def copy_cache(self, source: TorchCache, target: TorchCache, length: int) -> None:
        for mixer, state in source.states.items():
            places = slice(length) if isinstance(mixer, Attention) else slice(1, length + 1)
            target.states[mixer][..., places, :] = state[..., places, :]

    def drop_cache(self, cache: TorchCache) -> None:
        pass

    def run(self, batch: Sequence[tuple[TorchCache, Pass]]) -> list[Result]:
        passes = zip((pass_ for _, pass_ in batch), self._logits(batch), strict=True)
        return [result_of(pass_, self._ban(pass_, logits)) for pass_, logits in passes]

    def _ban(self, pass_: Pass, logits: Tensor) -> Tensor:
        """A row that scores a token chooses none, and keeps the model's whole distribution."""
        given = (pass_.sampling and pass_.sampling.scored_ids) or [None] * len(logits)
        rows = self._banned.new_tensor([row for row, token in enumerate(given) if token is None])
        with torch.inference_mode():
            logits[rows[:, None], self._banned] = -torch.inf
        return logits

    def _logits(self, batch: Sequence[tuple[TorchCache, Pass]]) -> Sequence[Tensor]:
        rows = [(cache, Rows.of(pass_, self._device)) for cache, pass_ in batch]
        return torch.split(self._forward(rows, adapts(batch)), [len(pass_.outputs) for _, pass_ in batch])

    def _forward(self, batch: Sequence[tuple[TorchCache, Rows]], adapter: bool) -> Tensor:
        with torch.inference_mode():
            operations = TorchOperations(self._vectors, self._product, self._low_rank if adapter else {}, batch)
            return self._network.forward(operations, self._embedding[operations.ids].to(self._dtype))


def adapts(batch: Sequence[tuple[TorchCache, Pass]]) -> bool:
    return any(any(pass_.use_lora) for _, pass_ in batch)
