"""A checkpoint that has been read and checked, before a backend runs it, and the families that read one."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from lfm2_diffusion.backends.backend import Backend
from lfm2_diffusion.backends.cuda import CudaBackend
from lfm2_diffusion.backends.network import Network
from lfm2_diffusion.backends.torch_backend import TorchBackend
from lfm2_diffusion.decoding.card import Card
from lfm2_diffusion.models.weights import CheckpointWeights
from lfm2_diffusion.text.chat import ChatFormat
from lfm2_diffusion.text.tokenizer import Tokenizer

# What a model is wanted for. All but the first need a `Blueprint`.
Use = Literal["answers", "int8", "check", "bench"]


@dataclass(frozen=True, kw_only=True)
class Model(ABC):
    card: Card
    tokenizer: Tokenizer
    chat: ChatFormat
    files: tuple[Path, ...]  # all that the network's numbers come from

    @abstractmethod
    def unquantized(self, gpu: bool) -> Backend:
        """In float32, or in bfloat16 on a GPU."""


@dataclass(frozen=True, kw_only=True)
class Blueprint(Model):
    """A model whose network is ours, so that every backend can run it."""

    network: Network
    weights: CheckpointWeights

    def unquantized(self, gpu: bool) -> Backend:
        return (CudaBackend if gpu else TorchBackend)(self.network, self.weights, self.card.banned_ids)


@dataclass(frozen=True)
class Family:
    read: Callable[[Path, str], Model]  # a folder, under a name
    # Raises `LoadError` for what will not work. It has only config.json, so that no weights are fetched in vain.
    vet: Callable[[Path, Use], None] = lambda folder, use: None
