"""A diffusion read: the model's distribution at every slot of a given canvas, fixed slots included."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from lfm2_diffusion.backends.passes import Pass, Sampling
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.schemes.scheme import Decoder
from lfm2_diffusion.decoding.unmask import EvenPace, reveal_some
from lfm2_diffusion.models.config import ModelConfig


def read(config: ModelConfig, canvas: Canvas, pass_for: Callable[[Sequence[int], Sampling], Pass]) -> Decoder:
    """`pass_for` runs the whole canvas, with an output for each of some slots.

    With several steps, the surest masks are revealed first and keep the distribution that they had then.
    """
    plan = canvas.plan
    every = canvas.block = range(len(canvas.ids))

    def look(slots: list[int], draw: int) -> Pass:
        return pass_for(slots, replace(canvas.sampling(slots, draw), scored_ids=[canvas.ids[slot] for slot in slots]))

    pinned = set(plan.read.pinned)
    for budget in range(plan.steps, 1, -1):
        free = [slot for slot in canvas.masked(every) if slot not in pinned]
        if not free or len(canvas.masked(every)) == 1:
            break
        reveal_some(canvas, free, (yield look(free, budget)), EvenPace(budget), config.neighbour_rule)

    unread = [slot for slot in every if canvas.ids[slot] is None or canvas.samples[slot] is None]
    for slot, sample in zip(unread, (yield look(unread, 1)), strict=True):
        if canvas.ids[slot] is None:
            canvas.reveal(slot, sample)
        else:
            canvas.samples[slot] = sample
