"""Diffusion for a model in which every position sees every other: block by block, with the whole canvas in view."""

import itertools
import math
from collections.abc import Iterator

from lfm2_diffusion.backends.passes import Pass
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.reveal import reveal_some
from lfm2_diffusion.models.card import Card
from lfm2_diffusion.models.model import Context


def denoise(context: Context, card: Card, canvas: Canvas) -> Iterator[None]:
    """A block's first pass computes the whole sequence and so refreshes the cache. The others compute the block alone.

    Outside the block they then read states from before its reveals: close, but not exact.
    """
    plan, offset, slots = canvas.plan, len(canvas.plan.prompt_ids), len(canvas.ids)
    blocks = [range(start, min(start + plan.block_size, slots)) for start in range(0, slots, plan.block_size)]
    # With a step for every slot, a short last block must not take steps from the full ones.
    budget = plan.block_size if plan.steps >= slots else math.ceil(plan.steps / len(blocks))
    for block in blocks:
        for spent in itertools.count():
            if not (masked := canvas.masked(block)):
                break
            canvas.block, sequence = block, canvas.sequence()
            refresh = spent == 0 or plan.cache == "none"
            start, stop = (0, len(sequence)) if refresh else (offset + block.start, offset + block.stop)
            outputs = [offset + slot - start for slot in masked]
            pass_ = Pass(sequence[start:stop], start, [len(sequence)] * (stop - start), outputs)
            guesses = context.run(pass_, canvas.sampling(masked, spent))
            reveal_some(canvas, masked, guesses, budget - spent, card.neighbour_rule)
            yield
