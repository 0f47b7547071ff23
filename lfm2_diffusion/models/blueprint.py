"""A checkpoint that has been read and checked, before a backend runs it."""

from dataclasses import dataclass
from pathlib import Path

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
