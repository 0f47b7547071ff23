"""Cut blocks out of the chats' answers and mask them as decoding will."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from training.device import DEVICE
from training.network import END, MASK

BLOCKS = (8,) * 36 + (16,) * 10 + (32,) * 2  # the blocks cut from each chat, laid end to end: 512 slots
DRAFTS, SCATTERED, HALF_WRITTEN = 0.6, 0.75, 0.9  # cumulative shares of the masking patterns; the rest are holes
LOOP_TOKENS = 12


@dataclass(frozen=True)
class Noisy:
    """All [batch, slots]. From `target` on they are shifted as the logits are: entry i is about slot i + 1."""

    ids: Tensor
    positions: Tensor
    starts: Tensor  # the position of the block's lead token
    is_draft: Tensor  # everything but the lead token is masked
    target: Tensor
    scored: Tensor  # masked, and the chat says what belongs there
    after_end: Tensor
    distance: Tensor  # from the nearest shown token on the left


def lead_odds(tokens: Tensor, is_answer: Tensor) -> Tensor:
    """How often each token should lead a block, relative to the others of its chat.

    First answers and their first tokens count extra, since every chat has them. A run of tokens that comes for the
    third time counts for nothing: the model is looping.
    """
    multipliers = torch.randint(1, 2**40, (LOOP_TOKENS,), device=tokens.device)
    runs = (tokens.unfold(1, LOOP_TOKENS, 1) * multipliers).sum(-1)
    looping = F.pad((runs[:, :, None] == runs[:, None, :]).tril(-1).sum(-1) >= 2, (LOOP_TOKENS - 1, 0))
    ends = is_answer & (tokens == END)
    first_answer, first_token = ends.cumsum(1) == 0, is_answer & ~is_answer.roll(1, 1)
    leads = F.pad(is_answer[:, 1:], (0, 1)) & ~looping
    return leads * (1.0 + 1.5 * first_answer) * (1.0 + 2.0 * first_token)


class Noiser:
    def __init__(self) -> None:
        sizes = torch.tensor(BLOCKS, device=DEVICE)
        self.block = torch.repeat_interleave(sizes)  # this and the next three: [slots]
        self.slot = torch.arange(len(self.block), device=DEVICE)
        self.size = sizes[self.block]
        self.offset = self.slot - (sizes.cumsum(0) - sizes)[self.block]
        self.same_block = self.block[:, None] == self.block

    def pattern(self, batch: int, drafts: float) -> tuple[Tensor, Tensor]:
        """Which slots to mask, and which blocks are drafts."""
        kind, level, width = torch.rand(3, batch, len(BLOCKS), device=DEVICE)[:, :, self.block]
        chance, along = torch.rand_like(kind), self.offset / self.size
        scattered = chance < 0.1 + 0.9 * level
        half_written = (along > 0.8 * level) & (chance < 0.85)
        hole = (along > 0.5 * level) & (along <= 0.5 * level + 0.15 + 0.5 * width)  # an infill: text on both sides
        partial = torch.where(kind < SCATTERED, scattered, torch.where(kind < HALF_WRITTEN, half_written, hole))
        return (kind < drafts) | partial, kind < drafts

    def __call__(self, tokens: Tensor, is_answer: Tensor, odds: Tensor, drafts: float = DRAFTS) -> Noisy:
        batch, length = tokens.shape
        ladder = odds.cumsum(1)
        draws = torch.rand(batch, len(BLOCKS), device=DEVICE) * ladder[:, -1:]
        starts = torch.searchsorted(ladder, draws, right=True).clamp(max=length - 1)[:, self.block]
        positions = starts + self.offset
        at = positions.clamp(max=length - 1)

        # Once its answer has ended, a block holds END and not the next turn.
        ends = (is_answer & (tokens == END)).cumsum(1)
        after_end = ends.gather(1, (positions - 1).clamp(0, length - 1)) > ends.gather(1, starts)
        clean = torch.where(after_end, END, tokens.gather(1, at))
        known = after_end | (positions < length)

        masked, is_draft = self.pattern(batch, drafts)
        masked = (masked | ~known) & (self.offset > 0)
        distance = self.slot - torch.where(masked, 0, self.slot).cummax(1).values
        shifted = (column.roll(-1, 1) for column in (clean, masked & known, after_end, distance))
        return Noisy(torch.where(masked, MASK, clean), positions, starts, is_draft, *shifted)

    def sees(self, noisy: Noisy, length: int) -> Tensor:
        """[batch, slots, length + slots]: a block sees the chat before its lead token, and all of itself."""
        prefix = torch.arange(length, device=DEVICE) < noisy.starts[..., None]
        return torch.cat([prefix, self.same_block.expand(len(prefix), -1, -1)], -1)

    def sum_so_far(self, values: Tensor) -> Tensor:
        """For each slot, the sum over its block up to and including it."""
        return values @ self.same_block.triu().float()

    def sum_from_here(self, values: Tensor) -> Tensor:
        return values @ self.same_block.tril().float()
