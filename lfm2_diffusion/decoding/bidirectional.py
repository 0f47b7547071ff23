"""The scheme in which every position sees every other: block by block, with the whole canvas in view.

Blocks go from the left as in LLaDA (arXiv 2502.09992), on the cache of Fast-dLLM (arXiv 2505.22618).
"""

import itertools
import math
import random
from collections.abc import Generator, Sequence
from dataclasses import replace
from functools import partial

from lfm2_diffusion.backends.passes import Choice, Pass, Sampling, Traits
from lfm2_diffusion.decoding import gaps, labels
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.card import Card
from lfm2_diffusion.decoding.read import read
from lfm2_diffusion.decoding.reveal import reveal_some
from lfm2_diffusion.decoding.scheme import Decoder, Scheme, many_of

REACH = 8  # rows that a refresh has before its outputs at least: the last convolutions read them


class Bidirectional(Scheme):
    lookahead = "canvas"
    approximate_cache = True

    def decoder(self, card: Card, canvas: Canvas, traits: Traits) -> Decoder:
        if canvas.plan.read.read_only:
            return read(card, canvas, partial(_pass, canvas, _whole(canvas)))
        if canvas.plan.labels:
            return labels.choose(canvas, partial(_score, canvas), card.end_ids[0])
        if canvas.plan.gaps:
            return gaps.fill(canvas, partial(gaps.by_confidence, canvas), card.end_ids[0])
        return denoise(card, canvas)

    def typical_passes(self, card: Card, prompt: list[int], answer: list[int], rng: random.Random) -> list[Pass]:
        """Blocks are settled up to one that is partly masked. Behind it all are masks."""
        start = rng.randrange(0, len(answer), card.block_size)
        stop = start + 2 * card.block_size
        padded = answer + [card.end_ids[0]] * (2 * card.block_size)
        masked = many_of(range(start, stop), rng)
        ids = prompt + [card.mask_id if slot in masked or slot >= stop else token for slot, token in enumerate(padded)]
        return [Pass(ids, 0, [len(ids)] * len(ids), [len(prompt) + slot for slot in masked])]


def denoise(card: Card, canvas: Canvas) -> Decoder:
    """A block's first pass refreshes the cache, from the block before it on. The others compute the block alone.

    Elsewhere they read states from before the latest reveals: close, but not exact.
    """
    plan, slots = canvas.plan, len(canvas.ids)
    blocks = [range(start, min(start + plan.block_size, slots)) for start in range(0, slots, plan.block_size)]
    # With a step for every slot, a short last block must not take steps from the full ones.
    budget = plan.block_size if plan.steps >= slots else math.ceil(plan.steps / len(blocks))
    stale = whole = _whole(canvas)
    for block in filter(canvas.masked, blocks):
        canvas.block = block
        for spent in itertools.count():
            live = block if plan.cache == "none" else canvas.up_to_end(block)
            if not (masked := canvas.masked(live)):
                break
            rows = whole if plan.cache == "none" else live if spent else stale
            guesses = yield _pass(canvas, rows, masked, canvas.sampling(masked, spent))
            reveal_some(canvas, masked, guesses, budget - spent, card.neighbour_rule)
        stale = range(max(min(block.start, block.stop - REACH), whole.start), whole.stop)


def _score(canvas: Canvas, ids: Sequence[int]) -> Generator[Pass, list[Choice], list[Choice]]:
    """By the chain rule: each of `ids` with those before it shown, and masks from it on."""
    prompt, choices = canvas.plan.prompt_ids, []
    for slot, token in enumerate(ids):
        rows = [*prompt, *ids[:slot], *[canvas.mask_id] * (len(ids) - slot)]
        sampling = replace(canvas.sampling([slot]), given_ids=[token])
        choices += yield Pass(rows, 0, [len(rows)] * len(rows), [len(prompt) + slot], sampling)
    return choices


def _whole(canvas: Canvas) -> range:
    """Rows count from the canvas's first slot."""
    return range(-len(canvas.plan.prompt_ids), len(canvas.ids) + len(canvas.plan.tail_ids))


def _pass(canvas: Canvas, rows: range, slots: Sequence[int], sampling: Sampling) -> Pass:
    sequence, start = canvas.sequence(), len(canvas.plan.prompt_ids) + rows.start
    outputs = [slot - rows.start for slot in slots]
    return Pass(sequence[start : start + len(rows)], start, [len(sequence)] * len(rows), outputs, sampling)
