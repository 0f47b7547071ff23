"""Cuts masked blocks out of a chat, in the forms that the decoders will show the model."""

import random
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from lfm2_diffusion.backends.passes import Pass
from lfm2_diffusion.decoding.branches import Branches
from lfm2_diffusion.decoding.denoiser import Denoiser
from lfm2_diffusion.training.chats import Chat

BRANCH_GUESSES = {1: 30, 2: 34, 3: 22, 4: 10, 6: 4}  # by how often each comes
WINDOW_SHARE = 0.15  # of the blocks, which is a third of the rows
GAP_SHARE, ALL_MASKS_SHARE = 0.15, 0.4  # of the windows; the others have drafts, mostly near their start
NEAR_SLOTS, NEAR_DRAFTS, FAR_DRAFTS = 4, 0.35, 0.12
DECAY, LEAST_WEIGHT = 0.55, 0.05  # a guess counts less with each mask before it, as few deep ones are accepted
PAST_END_WEIGHT = 0.2
LOOP_TOKENS = 12


class Target(NamedTuple):
    row: int
    slot: int  # of the answer; past its end, the end token is right
    weight: float


class Block(NamedTuple):
    start: int  # it sees the chat before this position, and all of itself
    ids: list[int]
    targets: list[Target]
    is_branch: bool  # its first target is a first draft


def cut_blocks(chat: Chat, denoiser: Denoiser, block_size: int, rng: random.Random) -> list[Block]:
    """One before each slot of the answer, in a random order."""
    blocks = [
        _window(chat, denoiser, slot, block_size, rng)
        if rng.random() < WINDOW_SHARE
        else _branch(chat, denoiser, slot, rng)
        for slot in range(_loop_start(chat.answer))
    ]
    rng.shuffle(blocks)
    return [block for block in blocks if block.targets]


def pass_over(blocks: Sequence[Block], cached: int) -> Pass:
    """The blocks side by side, behind so many `cached` positions of their chat. The outputs are their targets."""
    branches = Branches(Pass((), cached, (), ()))
    for start, ids, targets, _ in blocks:
        branches.fork(start).add(ids, [target.row for target in targets], both_ways=True, use_lora=True)
    return branches.pass_(None)


def _branch(chat: Chat, denoiser: Denoiser, slot: int, rng: random.Random) -> Block:
    """Speculative decoding's drafts, for what follows the `slot` that the causal model fills in the same pass."""
    [guesses] = rng.choices([*BRANCH_GUESSES], [*BRANCH_GUESSES.values()])
    slots = range(slot + 1, min(slot + 1 + guesses, len(chat.answer)))
    ids = denoiser.branch(len(slots))
    rows = range(len(ids) - len(slots), len(ids))
    targets = [Target(row, at, _weight(at - slot)) for row, at in zip(rows, slots, strict=True)]
    return Block(len(chat.prompt) + slot, ids, targets, is_branch=True)


def _window(chat: Chat, denoiser: Denoiser, first: int, block_size: int, rng: random.Random) -> Block:
    """Denoising's block: the token before `first` as a lead, and then masks, some of which have given way to text."""
    width, length = max(block_size - 1, 1), len(chat.answer)
    slots = range(first, first + width if chat.has_ended else min(first + width, length))
    shown = _shown(len(slots), rng)
    text = [chat.answer[slot] if slot < length and shown[slot - first] else None for slot in slots]
    start = len(chat.prompt) + first - 1
    ids, rows = denoiser.window(chat.ids[start], text)

    weighted, masks_before = [], 0
    for slot, token in zip(slots, text, strict=True):
        if token is None:
            weighted.append((slot, _weight(masks_before) * (1 if slot < length else PAST_END_WEIGHT)))
        masks_before = masks_before + 1 if token is None else 0
    return Block(start, ids, [Target(row, *one) for row, one in zip(rows, weighted, strict=True)], is_branch=False)


def _shown(width: int, rng: random.Random) -> list[bool]:
    if (kind := rng.random()) < GAP_SHARE:
        masks = rng.randint(1, 3)
        return [place >= masks for place in range(width)]
    if kind < GAP_SHARE + ALL_MASKS_SHARE:
        return [False] * width
    return [place > 0 and rng.random() < (NEAR_DRAFTS if place < NEAR_SLOTS else FAR_DRAFTS) for place in range(width)]


def _weight(masks_before: int) -> float:
    return DECAY ** max(masks_before - 1, 0) + LEAST_WEIGHT


def _loop_start(answer: Sequence[int]) -> int:
    """Where a run of tokens comes for the third time, or else the end. A model that loops teaches nothing more."""
    seen = Counter[tuple[int, ...]]()
    for slot in range(len(answer) - LOOP_TOKENS + 1):
        seen[run := tuple(answer[slot : slot + LOOP_TOKENS])] += 1
        if seen[run] == 3:
            return slot
    return len(answer)
