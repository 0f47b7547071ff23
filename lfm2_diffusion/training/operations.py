"""The served network with gradients: `Network.forward` over frozen matrices and a LoRA that learns."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from lfm2_diffusion.backends.network import Attention, Linear
from lfm2_diffusion.backends.passes import Pass
from lfm2_diffusion.backends.torch_operations import LowRank, Mixing, Rows, TorchCache, TorchOperations
from lfm2_diffusion.models.model import Checkpoint

SPARE_POSITIONS = 256  # a block may run past the end of its chat


class _Prefill(TorchOperations):
    def lm_head(self, x: Tensor, linear: Linear) -> Tensor:
        """Stops short of the logits: the loss needs only some of them."""
        return self._norm(x, linear.norm)


class _ReadOnlyMixing(Mixing):
    def _with_cached(self, states: Tensor, attention: Attention) -> Tensor:
        """The rows follow the whole cache, which stays as it is for later steps."""
        return torch.cat([self._cache.states[attention], states], dim=2)


class _Denoising(_Prefill):
    mixing = _ReadOnlyMixing


class FrozenNetwork:
    """Only the matrices are in `dtype`. All else is in float32."""

    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device) -> None:
        network, weights = checkpoint.network, replace(checkpoint.weights, merges_lora=False)
        self.device, self._network = device, network
        self._matrices = {linear: weights.matrix(linear, dtype).to(device) for linear in network.linears}
        self._vectors = {name: weights.tensor(name).to(device, torch.float32, copy=True) for name in network.vectors}
        self._embedding = weights.tensor(network.embedding).to(device)
        self.vocab_size = network.lm_head.outputs

    def logits(self, hidden: Tensor, columns: Tensor | slice = slice(None)) -> Tensor:
        head = self._network.lm_head
        return sum(
            (self._vectors[bias][columns] for bias in head.biases), product(hidden, self._matrices[head][columns])
        )

    def empty_cache(self, positions: int, reach: int) -> TorchCache:
        """For passes that may run on to the position `reach`."""
        cache = TorchCache(self._network, positions, torch.float32, self.device)
        cache.rotaries = torch.from_numpy(self._network.rotary_tables(reach)).to(self.device)
        return cache

    @torch.no_grad()
    def prefill(self, ids: Sequence[int]) -> TorchCache:
        """The base model's keys and values."""
        cache = self.empty_cache(len(ids), len(ids) + SPARE_POSITIONS)
        self._forward(_Prefill, {}, [(cache, Pass(ids, 0, range(1, len(ids) + 1), ()))])
        return cache

    def hidden_states(self, lora: LowRank, batch: Sequence[tuple[TorchCache, Pass]]) -> Tensor:
        """[outputs of all passes, width], normalised for the LM head. Each pass starts where its cache ends."""
        return self._forward(_Denoising, lora, batch)

    def _forward(self, kind: type[_Prefill], lora: LowRank, batch: Sequence[tuple[TorchCache, Pass]]) -> Tensor:
        rows = [(cache, Rows.of(pass_, self.device)) for cache, pass_ in batch]
        operations = kind(self._vectors, lambda x, linear: product(x, self._matrices[linear]), lora, rows)
        return self._network.forward(operations, self._embedding[operations.ids].float())


def product(x: Tensor, matrix: Tensor) -> Tensor:
    return functional.linear(x.to(matrix.dtype), matrix).float()


def matrix_type(device: torch.device) -> torch.dtype:
    """bfloat16 where there are instructions for it."""
    if device.type == "cuda":
        return torch.bfloat16
    capabilities = torch.cpu.get_capabilities()
    return torch.bfloat16 if capabilities.get("amx_bf16") or capabilities.get("avx512_bf16") else torch.float32
