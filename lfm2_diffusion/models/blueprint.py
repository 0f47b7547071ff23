"""A checkpoint that has been read and checked, before a backend runs it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from lfm2_diffusion.backends.operations import Backend
from lfm2_diffusion.models.card import Card
from lfm2_diffusion.models.network import Network
from lfm2_diffusion.models.weights import CheckpointWeights
from lfm2_diffusion.text.chat import ChatFormat
from lfm2_diffusion.text.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class Blueprint:
    card: Card
    tokenizer: Tokenizer
    chat: ChatFormat
    network: Network
    weights: CheckpointWeights
    files: tuple[Path, ...]  # all that the network's numbers come from


@dataclass(frozen=True, kw_only=True)
class LibraryBlueprint:
    """A checkpoint whose network another library runs: there is nothing of it to quantise or to compare."""

    card: Card
    tokenizer: Tokenizer
    chat: ChatFormat
    backend: Callable[[torch.dtype, str], Backend]  # on a device
    files: tuple[Path, ...]
