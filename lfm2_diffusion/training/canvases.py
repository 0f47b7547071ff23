"""The noise for an encoder, which sees its whole canvas: texts that are masked as its decoders will show them."""

import math
import random
from dataclasses import dataclass

from lfm2_diffusion.models.config import ModelConfig
from lfm2_diffusion.training.chats import Chat
from lfm2_diffusion.training.noise import Block, Target

TOKENS_A_CANVAS = 64  # an answer gives one more canvas for every so many of its tokens
CLOZE_SHARE, PLAIN_SHARE = 0.16, 0.3  # of the canvases; of those, the ones without their chat
SERVED_SHARE = 0.4  # of the others, those as long as `grow` makes them. Shorter ones are quicker to learn from.
DECAY, LEAST_WEIGHT = 0.75, 0.03  # a guess counts less with each mask before it
PADDING_WEIGHT, PADDING_SLOTS = 0.3, 6  # of the padding, only the first slots count
SPANS = (1, 1, 1, 2, 2, 3, 4, 6)  # the lengths of a cloze's gaps


def padding_id(config: ModelConfig) -> int:
    """The token that ended every text in pre-training: an encoder has never had to predict its padding token."""
    return (config.padding_ids or config.eos_token_ids)[-1]


@dataclass(frozen=True)
class Canvases:
    config: ModelConfig  # as it will be served

    def __call__(self, chat: Chat, rng: random.Random) -> list[Block]:
        kinds = (rng.random() < CLOZE_SHARE for _ in range(1 + len(chat.answer) // TOKENS_A_CANVAS))
        return [self._cloze(chat, rng) if is_cloze else self._written(chat, rng) for is_cloze in kinds]

    def _written(self, chat: Chat, rng: random.Random) -> Block:
        """Text up to a slot, then some tokens among masks to the end of its block, then masks."""
        config, length = self.config, len(chat.answer)
        first = 0 if rng.random() < 1 / config.block_size else rng.randrange(length)
        block_end = (first // config.block_size + 1) * config.block_size
        size = block_end + rng.randrange(config.block_size)
        if rng.random() < SERVED_SHARE:
            size = math.ceil(block_end / config.max_tokens) * config.max_tokens
        text = (chat.answer + chat.answer[-1:] * size * chat.has_ended)[:size]
        shown = rng.random() ** 2
        is_masked = [
            slot >= first and (slot == first or slot >= block_end or rng.random() > shown) for slot in range(size)
        ]
        return self._block(chat.prompt, text, is_masked, length)

    def _cloze(self, chat: Chat, rng: random.Random) -> Block:
        """A closed text with gaps, as filling and labelling show it."""
        prompt, text = chat.prompt, chat.answer
        words = len(text) - (len(self.config.closing_ids) + 1) * chat.has_ended
        if rng.random() < PLAIN_SHARE:
            prompt, text = prompt[:1], [*text[:words], padding_id(self.config)]
        elif chat.has_ended:
            text = text[:-1]
        is_masked = [False] * len(text)
        for _ in range(rng.randint(1, 1 + words // 10)):
            start = rng.randrange(words)
            stop = min(start + rng.choice(SPANS), words)
            is_masked[start:stop] = [True] * (stop - start)
        return self._block(prompt, text, is_masked, len(text))._replace(is_branch=False)

    def _block(self, prompt: list[int], text: list[int], is_masked: list[bool], length: int) -> Block:
        """`text` is padding from `length` on, and is shorter than the canvas if the answer was cut."""
        targets, masks_before = [], 0
        for slot, masked in enumerate(is_masked[: min(len(text), length + PADDING_SLOTS)]):
            if masked:
                weight = (DECAY**masks_before + LEAST_WEIGHT) * (1 if slot < length else PADDING_WEIGHT)
                targets.append(Target(len(prompt) + slot, slot, weight))
            masks_before = masks_before + 1 if masked else 0
        canvas = [self.config.blank_id if masked else text[slot] for slot, masked in enumerate(is_masked[: len(text)])]
        canvas += [self.config.blank_id] * (len(is_masked) - len(text))
        return Block(0, prompt + canvas, targets, is_branch=True)
