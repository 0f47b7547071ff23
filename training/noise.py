"""Cut blocks out of the chats' answers and mask them as decoding will."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from training.device import DEVICE
from training.network import END, MASK

# What is cut from each chat, laid end to end: 272 slots. A block begins with its lead token. A branch has none of its
# own: it follows a token that the base model runs, as in a pass that checks and drafts at once.
BRANCHES = (1,) * 8 + (2,) * 24 + (3,) * 28 + (4,) * 15 + (6,) * 4
BLOCKS = BRANCHES + (8,) * 4 + (16,)
# Cumulative shares of the masking patterns; the rest are holes.
DRAFTS, SCATTERED, HALF_WRITTEN = 0.25, 0.5, 0.75
BRANCH_DRAFTS = 0.85  # the other branches are scattered
LOOP_TOKENS = 12


@dataclass(frozen=True)
class Noisy:
    """All [batch, slots]. From `target` on they are shifted as the logits are: entry i is about slot i + 1."""

    ids: Tensor
    positions: Tensor
    starts: Tensor  # the position of the block's first slot
    is_draft: Tensor  # everything but a lead token is masked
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
        self.block = torch.repeat_interleave(sizes)  # this and the next four: [slots]
        self.slot = torch.arange(len(self.block), device=DEVICE)
        self.size = sizes[self.block]
        self.offset = self.slot - (sizes.cumsum(0) - sizes)[self.block]
        self.is_branch = self.block < len(BRANCHES)
        self.same_block = self.block[:, None] == self.block

    def pattern(self, batch: int, only_drafts: bool) -> tuple[Tensor, Tensor]:
        """Which slots to mask, and which blocks are drafts."""
        kind, level, width = torch.rand(3, batch, len(BLOCKS), device=DEVICE)[:, :, self.block]
        draw, along = torch.rand_like(kind), self.offset / self.size
        scattered = draw < 0.1 + 0.9 * level
        half_written = (along > 0.8 * level) & (draw < 0.85)
        hole = (along > 0.5 * level) & (along <= 0.5 * level + 0.15 + 0.5 * width)  # an infill: text on both sides
        partial = torch.where(kind < SCATTERED, scattered, torch.where(kind < HALF_WRITTEN, half_written, hole))
        is_draft = (kind < torch.where(self.is_branch, BRANCH_DRAFTS, DRAFTS)) | only_drafts
        masked = is_draft | torch.where(self.is_branch, scattered, partial)
        return torch.where(self.offset > 0, masked, self.is_branch), is_draft

    def __call__(self, tokens: Tensor, is_answer: Tensor, odds: Tensor, only_drafts: bool = False) -> Noisy:
        batch, length = tokens.shape
        ladder = odds.cumsum(1)
        draws = torch.rand(batch, len(BLOCKS), device=DEVICE) * ladder[:, -1:]
        leads = torch.searchsorted(ladder, draws, right=True).clamp(max=length - 1)[:, self.block]
        starts = leads + self.is_branch
        positions = starts + self.offset
        ends = (is_answer & (tokens == END)).cumsum(1)

        def text_at(places: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            """The token, whether its answer has ended, and whether it is known. END follows an end, not a new turn."""
            after_end = ends.gather(1, (places - 1).clamp(0, length - 1)) > ends.gather(1, leads)
            clean = torch.where(after_end, END, tokens.gather(1, places.clamp(max=length - 1)))
            return clean, after_end, after_end | (places < length)

        (clean, _, known), (target, after_end, target_known) = text_at(positions), text_at(positions + 1)
        masked, is_draft = self.pattern(batch, only_drafts)
        masked |= ~known
        # A branch's last row is about the slot after it.
        open_next = torch.where(self.offset + 1 < self.size, masked.roll(-1, 1), self.is_branch)
        # Numbered with room for the token before each branch.
        place = self.slot + self.block
        shown = torch.where(masked, place - self.offset - 1, place).cummax(1).values
        ids = torch.where(masked, MASK, clean)
        return Noisy(ids, positions, starts, is_draft, target, open_next & target_known, after_end, place + 1 - shown)

    def sees(self, noisy: Noisy, length: int) -> Tensor:
        """[batch, slots, length + slots]: a block sees the chat before its start, and all of itself."""
        prefix = torch.arange(length, device=DEVICE) < noisy.starts[..., None]
        return torch.cat([prefix, self.same_block.expand(len(prefix), -1, -1)], -1)

    def sum_so_far(self, values: Tensor) -> Tensor:
        """For each slot, the sum over its block up to and including it."""
        return values @ self.same_block.triu().float()

    def sum_from_here(self, values: Tensor) -> Tensor:
        return values @ self.same_block.tril().float()
