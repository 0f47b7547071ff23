"""The scheme in which every position sees every other: block by block, with the whole canvas in view.

Blocks go from the left as in LLaDA (arXiv 2502.09992), on the cache of Fast-dLLM (arXiv 2505.22618).
"""

import itertools
import math
import random
from collections.abc import Sequence
from functools import partial

from lfm2_diffusion.backends.passes import Pass, Sampling, Traits
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.card import Card
from lfm2_diffusion.decoding.read import read
from lfm2_diffusion.decoding.reveal import reveal_some
from lfm2_diffusion.decoding.scheme import Decoder, Scheme, many_of


class Bidirectional(Scheme):
    lookahead = "canvas"
    approximate_cache = True

    def decoder(self, card: Card, canvas: Canvas, traits: Traits) -> Decoder:
        return read(card, canvas, partial(_whole_pass, canvas)) if canvas.plan.read.read_only else denoise(card, canvas)

    def typical_passes(self, card: Card, prompt: list[int], answer: list[int], rng: random.Random) -> list[Pass]:
        """Blocks are settled up to one that is partly masked. Behind it all are masks."""
        start = rng.randrange(0, len(answer), card.block_size)
        stop = start + 2 * card.block_size
        padded = answer + [card.end_ids[0]] * (2 * card.block_size)
        masked = many_of(range(start, stop), rng)
        ids = prompt + [card.mask_id if slot in masked or slot >= stop else token for slot, token in enumerate(padded)]
        return [Pass(ids, 0, [len(ids)] * len(ids), [len(prompt) + slot for slot in masked])]


def denoise(card: Card, canvas: Canvas) -> Decoder:
    """A block's first pass computes the whole sequence and so refreshes the cache. The others compute the block alone.

    Outside the block they then read states from before its reveals: close, but not exact.
    """
    plan, slots = canvas.plan, len(canvas.ids)
    blocks = [range(start, min(start + plan.block_size, slots)) for start in range(0, slots, plan.block_size)]
    # With a step for every slot, a short last block must not take steps from the full ones.
    budget = plan.block_size if plan.steps >= slots else math.ceil(plan.steps / len(blocks))
    for block in blocks:
        for spent in itertools.count():
            if not (masked := canvas.masked(block)):
                break
            canvas.block, sampling = block, canvas.sampling(masked, spent)
            refresh = spent == 0 or plan.cache == "none"
            guesses = yield _whole_pass(canvas, masked, sampling) if refresh else _block_pass(canvas, masked, sampling)
            reveal_some(canvas, masked, guesses, budget - spent, card.neighbour_rule)


def _whole_pass(canvas: Canvas, slots: Sequence[int], sampling: Sampling) -> Pass:
    sequence, offset = canvas.sequence(), len(canvas.plan.prompt_ids)
    return Pass(sequence, 0, [len(sequence)] * len(sequence), [offset + slot for slot in slots], sampling)


def _block_pass(canvas: Canvas, slots: Sequence[int], sampling: Sampling) -> Pass:
    sequence, block = canvas.sequence(), canvas.block
    start = len(canvas.plan.prompt_ids) + block.start
    outputs = [slot - block.start for slot in slots]
    return Pass(sequence[start : start + len(block)], start, [len(sequence)] * len(block), outputs, sampling)
