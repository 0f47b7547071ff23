"""One token a pass, from the left."""

from collections.abc import Iterator

from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.models.card import Card
from lfm2_diffusion.models.model import Context


def write(context: Context, card: Card, canvas: Canvas) -> Iterator[None]:
    settled = list(canvas.plan.prompt_ids)
    for slot in range(len(canvas.ids)):
        canvas.block = range(slot, slot + 1)
        (choice,) = yield from context.run_causal(settled, 1, canvas.sampling([slot]))
        canvas.reveal(slot, choice)
        settled.append(choice.id)
        yield
