"""The scheme in which every position sees every other: block by block, with the whole canvas in view.

Blocks go from the left as in LLaDA (arXiv 2502.09992), on the cache of Fast-dLLM (arXiv 2505.22618).
"""

import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass

from lfm2_diffusion.backends.passes import Pass, SampledToken
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.schemes.masked import Masked
from lfm2_diffusion.decoding.schemes.scheme import Decoder, many_of
from lfm2_diffusion.decoding.unmask import EvenPace, TimedPace, reveal_some
from lfm2_diffusion.models.config import ModelConfig

REACH = 8  # rows that a refresh has before its outputs at least: the last convolutions read them


@dataclass(frozen=True, kw_only=True)
class Bidirectional(Masked):
    lookahead = "canvas"
    approximate_cache = True

    whole_refresh: bool = False  # or else only from the block before
    timed: bool = False  # reveals at Dream's pace

    def denoise(self, config: ModelConfig, canvas: Canvas) -> Decoder:
        """A block's first pass refreshes the cache. The others compute the block alone.

        Elsewhere they read states from before the latest reveals: close, but not exact.
        """
        plan, slots, offset, fresh = canvas.plan, len(canvas.ids), len(canvas.plan.prompt_ids), 0
        blocks = (range(start, min(start + plan.block_size, slots)) for start in range(0, slots, plan.block_size))
        for block in filter(canvas.masked, blocks):
            canvas.block, pace = block, (TimedPace if self.timed else EvenPace)(plan.block_steps)
            # A growing canvas shows the model as many slots as it is used to, and as many again once those are full.
            shown = offset + block.stop + -block.stop % config.max_tokens if plan.grows else None
            for spent in itertools.count():
                live = block if plan.cache == "none" else canvas.up_to_end(block)
                if not (masked := canvas.masked(live)):
                    break
                text = canvas.sequence()[:shown]
                rows = range(offset + live.start, offset + live.stop) if spent else range(fresh, len(text))
                sampling = canvas.sampling(masked, spent)
                guesses = yield self.sight.pass_over(
                    canvas, text, masked, sampling, None if plan.cache == "none" else rows
                )
                reveal_some(canvas, masked, _without_strays(canvas, masked, guesses), pace, config.neighbour_rule)
            fresh = 0 if self.whole_refresh else max(offset + min(block.start, block.stop - REACH), 0)

    def typical_passes(
        self, config: ModelConfig, prompt: list[int], answer: list[int], rng: random.Random
    ) -> list[Pass]:
        """Blocks are settled up to one that is partly masked. Behind it all are masks."""
        start = rng.randrange(0, len(answer), config.block_size)
        stop = start + 2 * config.block_size
        padded = answer + [config.eos_token_ids[0]] * (2 * config.block_size)
        masked = many_of(range(start, stop), rng)
        ids = prompt + [
            config.mask_id if slot in masked or slot >= stop else token for slot, token in enumerate(padded)
        ]
        return [Pass(ids, 0, [len(ids)] * len(ids), [len(prompt) + slot - self.shifted for slot in masked])]


def _without_strays(canvas: Canvas, slots: Sequence[int], guesses: Sequence[SampledToken]) -> list[SampledToken]:
    """Padding with text right behind it gives way to the likeliest word."""
    stopping, ids = canvas.plan.stopping, [*canvas.ids, None]
    for slot, guess in zip(slots, guesses, strict=True):
        ids[slot] = guess.id
    return [
        canvas.not_an_end(guess)
        if guess.id in stopping.padding and ids[slot + 1] not in (None, *stopping.ids)
        else guess
        for slot, guess in zip(slots, guesses, strict=True)
    ]
