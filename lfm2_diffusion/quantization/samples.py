"""Passes like those of real use, made from the chats in `chats.json`: for calibration, and to measure int8."""

import math
import random
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel

from lfm2_diffusion.backends.passes import Pass, Sampling
from lfm2_diffusion.decoding.scheme import TypicalChat, with_masks
from lfm2_diffusion.models.model import Checkpoint
from lfm2_diffusion.text.chat import Message

CHATS = Path(__file__).with_name("chats.json")
MAX_ANSWER_TOKENS = 96
GAP_SHARE = 0.3
CHATS_PER_CPU = 4
FEWEST_CHATS, MOST_CHATS = 2, 8

Sample = list[Pass]  # they share a KV cache, in this order


class Chat(BaseModel):
    messages: list[Message]
    answer: str


class Chats(BaseModel):
    source: str
    calibration: list[Chat]
    held_out: list[Chat]


def chats_for(cpus: float) -> int:
    """How many chats a CPU budget can afford to calibrate on."""
    return min(max(int(cpus * CHATS_PER_CPU), FEWEST_CHATS), MOST_CHATS)


def read_chats() -> Chats:
    return Chats.model_validate_json(CHATS.read_bytes())


def sample(checkpoint: Checkpoint, chat: Chat, outputs: bool = True) -> Sample:
    """The outputs are the answer's positions in a causal pass, and the masks of the block in a denoise pass."""
    config = checkpoint.config
    prompt = checkpoint.chat.encode([(message.role, message.content) for message in chat.messages], {})
    answer = [*checkpoint.tokenizer.encode(chat.answer)[:MAX_ANSWER_TOKENS], *config.closing_ids]
    rng = random.Random(chat.answer)
    if config.chats:
        passes = config.scheme.typical_passes(
            TypicalChat(prompt, answer, config.block_size, config.eos_token_ids[0]), rng
        )
    else:  # it only meets closed texts with gaps
        assert config.scheme.denoiser
        words = range(len(prompt), len(prompt) + len(answer) - len(config.closing_ids))
        gaps = sorted(rng.sample(words, math.ceil(GAP_SHARE * len(words))))
        passes = [config.scheme.denoiser.pass_over(with_masks(prompt + answer, gaps), gaps, Sampling())]
    return passes if outputs else [replace(pass_, outputs=()) for pass_ in passes]
