"""A diffusion read with masks: the model's distribution at every slot of a given canvas, fixed slots included."""

from collections.abc import Collection
from dataclasses import replace

from lfm2_diffusion.backends.passes import Logits, SampledToken, Sampling
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.decoder import Decoder, Passes, logits_of, sampled
from lfm2_diffusion.decoding.denoiser import Denoiser
from lfm2_diffusion.decoding.unmask import EvenPace, reveal_some


def logits(canvas: Canvas, denoiser: Denoiser, rows: range | None = None) -> Passes[Logits]:
    text, slots = canvas.sequence()[: rows.stop if rows else None], canvas.positions(range(len(canvas.ids)))
    return logits_of(replace(denoiser.pass_over(text, slots, Sampling(), rows, canvas.params.positions), sampling=None))


def read(canvas: Canvas, denoiser: Denoiser, pinned: Collection[int], rows: range | None = None) -> Decoder:
    """With several steps, the surest masks are revealed first and keep the distribution that they had then.

    `rows` are those that each pass runs, and all that they see past the KV cache.
    """
    every = canvas.block = range(len(canvas.ids))

    def look(slots: list[int], draw: int) -> Passes[list[SampledToken]]:
        text = canvas.sequence()[: rows.stop if rows else None]
        sampling = replace(canvas.sampling(slots, draw), scored_ids=[canvas.ids[slot] for slot in slots])
        return sampled(denoiser.pass_over(text, canvas.positions(slots), sampling, rows, canvas.params.positions))

    for budget in range(canvas.params.denoising.steps, 1, -1):
        free = [slot for slot in canvas.masked(every) if slot not in pinned]
        if not free or len(canvas.masked(every)) == 1:
            break
        reveal_some(canvas, free, (yield from look(free, budget)), EvenPace(budget))

    unread = [slot for slot in every if canvas.ids[slot] is None or canvas.samples[slot] is None]
    for slot, sample in zip(unread, (yield from look(unread, 1)), strict=True):
        if canvas.ids[slot] is None:
            canvas.reveal(slot, sample)
        else:
            canvas.samples[slot] = sample
