"""A diffusion read: the model's distribution at every slot of a given canvas, fixed slots included."""

from collections.abc import Iterator
from dataclasses import replace

from lfm2_diffusion.backends.passes import Choice, Pass, Sampling
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.causal_prefix import block_pass
from lfm2_diffusion.decoding.reveal import reveal_some
from lfm2_diffusion.models.card import Card
from lfm2_diffusion.models.model import Context


def read(context: Context, card: Card, canvas: Canvas) -> Iterator[None]:
    """With several steps, the surest masks are revealed first and keep the distribution that they had then."""
    plan, offset = canvas.plan, len(canvas.plan.prompt_ids)
    every = canvas.block = range(len(canvas.ids))

    def look(slots: list[int], draw: int) -> list[Choice]:
        if card.scheme == "causal_prefix":
            pass_ = block_pass(card, canvas, range(-card.shifted, len(every)), slots, card.adapter_denoises)
        else:
            sequence = canvas.sequence()
            pass_ = Pass(sequence, 0, [len(sequence)] * len(sequence), [offset + slot for slot in slots])
        sampling = replace(canvas.sampling(slots, draw), given_ids=[canvas.ids[slot] for slot in slots])
        return context.run(pass_, sampling)

    if card.scheme == "causal_prefix":
        yield from context.run_causal(plan.prompt_ids, 0, Sampling())
        yield

    pinned = set(plan.read.pinned)
    for budget in range(plan.steps, 1, -1):
        free = [slot for slot in canvas.masked(every) if slot not in pinned]
        if not free or len(canvas.masked(every)) == 1:
            break
        reveal_some(canvas, free, look(free, budget), budget, card.neighbour_rule)
        yield

    unread = [slot for slot in every if canvas.ids[slot] is None or canvas.choices[slot] is None]
    for slot, choice in zip(unread, look(unread, 1), strict=True):
        if canvas.ids[slot] is None:
            canvas.reveal(slot, choice)
        else:
            canvas.choices[slot] = choice
    yield
