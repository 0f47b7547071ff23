"""Passes like those of real use, made from the chats in `chats.json`: for calibration, and to measure int8."""

import random
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel

from lfm2_diffusion.backends.passes import Pass
from lfm2_diffusion.decoding.request import Message
from lfm2_diffusion.models.blueprint import Blueprint
from lfm2_diffusion.models.card import Card

CHATS = Path(__file__).with_name("chats.json")
MAX_ANSWER_TOKENS = 96
DENOISE_PASSES = 3  # per chat, over a causal prefix

Sample = list[Pass]  # they share a cache, in this order


class Chat(BaseModel):
    messages: list[Message]
    answer: str


class Chats(BaseModel):
    source: str
    calibration: list[Chat]
    held_out: list[Chat]


def read_chats() -> Chats:
    return Chats.model_validate_json(CHATS.read_bytes())


def sample(blueprint: Blueprint, chat: Chat, outputs: bool = True) -> Sample:
    """The outputs are the answer's positions in a causal pass, and the masks of the block in a denoise pass."""
    card, chance = blueprint.card, random.Random(chat.answer)
    prompt = blueprint.chat.encode([(message.role, message.content) for message in chat.messages], {})
    answer = [*blueprint.tokenizer.encode(chat.answer)[:MAX_ANSWER_TOKENS], *card.closing_ids]
    passes = (_bidirectional if card.scheme == "bidirectional" else _causal_prefix)(card, prompt, answer, chance)
    return passes if outputs else [replace(pass_, outputs=()) for pass_ in passes]


def _bidirectional(card: Card, prompt: list[int], answer: list[int], chance: random.Random) -> Sample:
    """Blocks are settled up to one that is partly masked. Behind it all are masks."""
    start = chance.randrange(0, len(answer), card.block_size)
    stop = start + 2 * card.block_size
    padded = answer + [card.end_ids[0]] * (2 * card.block_size)
    masked = _some(range(start, stop), chance)
    ids = prompt + [card.mask_id if slot in masked or slot >= stop else token for slot, token in enumerate(padded)]
    return [Pass(ids, 0, [len(ids)] * len(ids), [len(prompt) + slot for slot in masked])]


def _causal_prefix(card: Card, prompt: list[int], answer: list[int], chance: random.Random) -> Sample:
    ids = prompt + answer
    passes = [Pass(ids, 0, range(1, len(ids) + 1), range(len(prompt) - 1, len(ids) - 1))]
    leads = range(len(prompt) - 1, len(ids) - 1)
    # From the right: a denoise pass overwrites the cache from its start on.
    for turn, start in enumerate(sorted(chance.sample(leads, min(DENOISE_PASSES, len(leads))), reverse=True)):
        block = ids[start : start + max(card.block_size, 16)]
        masked = _some(range(1, len(block)), chance)
        rows = [card.mask_id if row in masked else token for row, token in enumerate(block)]
        adapter = card.adapter_denoises or turn == 0
        passes.append(
            Pass(rows, start, [start + len(rows)] * len(rows), [row - card.shifted for row in masked], adapter)
        )
    return passes


def _some(places: range, chance: random.Random) -> list[int]:
    return sorted(chance.sample(places, chance.randint(-(-len(places) // 3), len(places))))
