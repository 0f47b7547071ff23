"""One token a pass, from the left."""

from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.prefill import Prefill
from lfm2_diffusion.decoding.schemes.scheme import Decoder


def write(canvas: Canvas) -> Decoder:
    prefill = Prefill(canvas)
    while (slot := canvas.first_mask()) is not None:
        canvas.block = range(slot, slot + 1)
        canvas.reveal(slot, (yield from prefill.choose(slot)))
