"""One token a pass, from the left."""

from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.decoder import Decoder
from lfm2_diffusion.decoding.prefill import Prefill


def write(canvas: Canvas) -> Decoder:
    prefill = Prefill(canvas)
    while (slot := canvas.first_mask()) is not None:
        canvas.block = range(slot, slot + 1)
        canvas.reveal(slot, (yield from prefill.sample(slot)))
