"""Diffusion over a causal prefix: a causal pass commits what is settled, then one bidirectional block is denoised."""

import itertools
import math
from collections.abc import Iterator, Sequence

from lfm2_diffusion.backends.passes import Pass, Sampling
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.reveal import reveal_some
from lfm2_diffusion.models.card import Card
from lfm2_diffusion.models.model import Context


def block_pass(card: Card, canvas: Canvas, rows: range, slots: Sequence[int], adapter: bool) -> Pass:
    """A pass in which `rows` of the canvas see each other, with an output for each of `slots`.

    Row -1 is the prompt's last token. A shifted model needs the row before each of `slots`.
    """
    offset = len(canvas.plan.prompt_ids)
    start, stop = offset + rows.start, offset + rows.stop
    outputs = [slot - rows.start - card.shifted for slot in slots]
    return Pass(canvas.sequence()[start:stop], start, [stop] * len(rows), outputs, adapter)


def denoise(context: Context, card: Card, canvas: Canvas) -> Iterator[None]:
    """Each block begins with a settled token, its lead."""
    plan, offset, slots = canvas.plan, len(canvas.plan.prompt_ids), len(canvas.ids)
    fixed = [token is not None for token in plan.canvas] + [True] * len(plan.tail_ids)
    budget = math.ceil(plan.steps * min(plan.block_size, slots) / slots)
    while True:
        first = canvas.first_mask()
        settled = canvas.sequence()[: offset + first]
        # The commit pass chooses the lead for free, but blind to its right. Before fixed text it must not.
        blind = not any(fixed[first : first + plan.block_size + 1])
        lead = first if blind else first - 1
        block = canvas.block = range(first, min(max(lead + plan.block_size, first + 1), slots))
        if blind:
            (choice,) = yield from context.run_causal(settled, 1, canvas.sampling([first]))
            canvas.reveal(first, choice)
        else:
            yield from context.run_causal(settled, 0, Sampling())
        yield

        # The rows run on over fixed text, so that a gap at the block's end sees what it must lead up to.
        beyond = len(list(itertools.takewhile(bool, fixed[block.stop : block.stop + plan.block_size])))
        rows = range(lead, block.stop + beyond)
        for spent in itertools.count():
            end = next((slot for slot in block if canvas.ids[slot] in plan.end_ids), block.stop)
            if not (masked := canvas.masked(range(first, end))):
                break
            pass_ = block_pass(card, canvas, rows, masked, card.adapter_denoises)
            guesses = context.run(pass_, canvas.sampling(masked, spent + 1))
            reveal_some(canvas, masked, guesses, budget - spent, card.neighbour_rule)
            yield
