"""Teaches the adapter to restore masked blocks of chats."""

import math
import random
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from lfm2_diffusion.backends.torch_operations import TorchCache
from lfm2_diffusion.decoding.denoiser import Denoiser
from lfm2_diffusion.training.adapter import Adapter
from lfm2_diffusion.training.canvases import Canvases
from lfm2_diffusion.training.chats import TOP_TOKENS, Chat
from lfm2_diffusion.training.muon import Muon
from lfm2_diffusion.training.noise import Block, cut_blocks, pass_over
from lfm2_diffusion.training.operations import FrozenNetwork

PIECES = 8  # in a step, each from a random chat
TEACHER_SHARE, TEACHER_TEMPERATURE = 0.5, 0.5  # the rest of a target is the token that was written
OTHER_TOKENS = 2048  # stand in the softmax for all that no chat in hand has among its likeliest (arXiv 1412.2007)


class Piece(NamedTuple):
    chat: Chat
    cache: TorchCache
    cached: int  # positions of the chat
    blocks: list[Block]

    @property
    def rows(self) -> int:
        return sum(len(block.ids) for block in self.blocks)


class Step(NamedTuple):
    pieces: Sequence[Piece]
    known_ids: Tensor  # by id, whether it may be a target


class Score(NamedTuple):
    loss: float  # the weighted cross-entropy of the chats' own tokens, in nats
    first_right: float  # the share of first drafts that are right


@dataclass
class Trainer(ABC):
    network: FrozenNetwork
    adapter: Adapter
    peak_rate: ClassVar[float]

    def __post_init__(self) -> None:
        self._optimizer = Muon(self.adapter.parameters)

    @abstractmethod
    def pieces(self, chat: Chat, rows: int, rng: random.Random) -> list[Piece]:
        """The chat's blocks, about so many `rows` at a time."""

    def steps(self, pieces: Sequence[Piece], rng: random.Random) -> Iterator[Step]:
        known_ids = torch.zeros(self.network.vocab_size, dtype=torch.bool)
        for chat in {piece.chat for piece in pieces}:
            known_ids[chat.answer + [token for best in chat.likeliest for token, _ in best]] = True
        shuffled, count = rng.sample(pieces, len(pieces)), math.ceil(len(pieces) / PIECES)
        return (Step(shuffled[first::count], known_ids.to(self.network.device)) for first in range(count))

    def learn(self, step: Step, rate: float) -> None:
        ids, shares, weights = self._targets(step.pieces)
        hidden = self._hidden_states(step.pieces)
        columns, log_counts = _sampled_columns(step.known_ids)
        logprobs = (self.network.logits(hidden, columns) + log_counts).log_softmax(-1)
        losses = -(logprobs.gather(1, torch.searchsorted(columns, ids)) * shares).sum(-1)
        (losses @ weights / weights.sum()).backward()
        self._optimizer.step(rate)

    @torch.no_grad()
    def score(self, pieces: Sequence[Piece]) -> Score:
        """Over the whole vocabulary, a piece's logits at a time."""
        ids, _, weights = self._targets(pieces)
        hidden, losses, right = self._hidden_states(pieces), [], []
        for rows, written in zip(hidden.split(128), ids[:, 0].split(128), strict=True):
            logits = self.network.logits(rows)
            losses.append(torch.nn.functional.cross_entropy(logits, written, reduction="none"))
            right += (logits.argmax(-1) == written).tolist()
        blocks = (block for piece in pieces for block in piece.blocks)
        is_first = (block.is_branch and not place for block in blocks for place in range(len(block.targets)))
        firsts = [is_right for is_right, counts in zip(right, is_first, strict=True) if counts]
        return Score(float(torch.cat(losses) @ weights / weights.sum()), sum(firsts) / max(len(firsts), 1))

    def _hidden_states(self, pieces: Sequence[Piece]) -> Tensor:
        batch = [(piece.cache, pass_over(piece.blocks, piece.cached)) for piece in pieces]
        return self.network.hidden_states(self.adapter.low_rank(), batch)

    def _targets(self, pieces: Sequence[Piece]) -> tuple[Tensor, Tensor, Tensor]:
        """By output: the written token and the teacher's likeliest, their shares of the target, and its weight."""
        ids, logprobs, weights = [], [], []
        for chat, *_, blocks in pieces:
            for _, slot, weight in (target for block in blocks for target in block.targets):
                written = chat.answer[min(slot, len(chat.answer) - 1)]
                best = chat.likeliest[slot] if slot < len(chat.likeliest) else [(written, 0.0)] * TOP_TOKENS
                ids.append([written, *(token for token, _ in best)])
                logprobs.append([logprob for _, logprob in best])
                weights.append(weight)
        device = self.network.device
        taught = (torch.tensor(logprobs, device=device) / TEACHER_TEMPERATURE).softmax(-1) * TEACHER_SHARE
        shares = torch.nn.functional.pad(taught, (1, 0), value=1 - TEACHER_SHARE)
        return torch.tensor(ids, device=device), shares, torch.tensor(weights, device=device)


@dataclass
class CausalTrainer(Trainer):
    denoiser: Denoiser
    block_size: int
    peak_rate = 1e-2

    def pieces(self, chat: Chat, rows: int, rng: random.Random) -> list[Piece]:
        """This runs the base model over the chat."""
        cache, pieces = self.network.prefill(chat.ids), list[Piece]()
        for block in cut_blocks(chat, self.denoiser, self.block_size, rng):
            if not pieces or pieces[-1].rows >= rows:
                pieces.append(Piece(chat, cache, len(chat.ids), []))
            pieces[-1].blocks.append(block)
        return pieces


@dataclass
class EncoderTrainer(Trainer):
    canvases: Canvases
    peak_rate = 3e-3

    def pieces(self, chat: Chat, rows: int, rng: random.Random) -> list[Piece]:
        """Nothing can be cached, as every position sees the masks. So a piece is one canvas, however long."""
        return [Piece(chat, self.network.empty_cache(0, len(one.ids)), 0, [one]) for one in self.canvases(chat, rng)]


def _sampled_columns(known_ids: Tensor) -> tuple[Tensor, Tensor]:
    """The known ids and some of the others, in order. With each, the logarithm of how many ids it stands for."""
    chance = min(OTHER_TOKENS / max(int((~known_ids).sum()), 1), 1.0)
    (columns,) = torch.where(known_ids | (torch.rand(len(known_ids), device=known_ids.device) < chance))
    return columns, ~known_ids[columns] * -math.log(chance)
