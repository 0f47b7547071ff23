"""Block diffusion (arXiv 2503.09573): a causal pass commits what is settled, then one block is denoised after it."""

import itertools

from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.causal.verified import VerifiedDenoising
from lfm2_diffusion.decoding.decoder import Decoder, sampled
from lfm2_diffusion.decoding.denoiser import Denoiser
from lfm2_diffusion.decoding.prefill import Prefill
from lfm2_diffusion.decoding.unmask import EvenPace, reveal_some


def denoise(canvas: Canvas, denoiser: Denoiser) -> Decoder:
    """Each block begins with a settled token, its lead. With a tolerance, verified denoising writes where it can."""
    params, block_size, slots = canvas.params, canvas.params.denoising.block_size, len(canvas.ids)
    prefill, verified = Prefill(canvas), VerifiedDenoising(canvas, denoiser) if params.denoising.tolerance else None
    fixed = [token is not None for token in params.canvas] + [True] * len(params.prompt.tail_ids)
    while (first := canvas.first_mask()) is not None:
        # The causal model is blind to its right. So within a block of fixed text it neither leads nor corrects.
        horizon = fixed.index(True, first) - block_size if True in fixed[first:] else slots
        if (blind := first < horizon) and verified:
            yield from verified.write(prefill, horizon)
            continue
        blind &= not callable(params.denoising.order)  # which then decides on the first mask too
        lead = first if blind else first - 1
        stop = min(max(lead + block_size, first + 1), slots)
        if verified and not params.prompt.tail_ids:  # what follows the last fixed slot is left to it
            stop = min(stop, canvas.last_fixed + 1)
        canvas.block = range(first, stop)
        if blind:
            canvas.reveal(first, (yield from prefill.sample(first)))
        else:
            yield from prefill.extend(first)
        # The rows run on over fixed text, so that a gap at the block's end sees what it must lead up to.
        beyond = len(list(itertools.takewhile(bool, fixed[stop : stop + block_size])))
        yield from _denoise_block(canvas, denoiser, prefill, range(*canvas.positions([lead, stop + beyond])))


def _denoise_block(canvas: Canvas, denoiser: Denoiser, prefill: Prefill, rows: range) -> Decoder:
    pace = EvenPace(canvas.params.denoising.block_steps)
    for draw in itertools.count(1):
        if not (masked := canvas.masked(canvas.up_to_end(canvas.block))):
            return
        prefill.cut(rows.start)
        text, sampling = canvas.sequence()[: rows.stop], canvas.sampling(masked, draw)
        guesses = yield from sampled(denoiser.pass_over(text, canvas.positions(masked), sampling, rows))
        reveal_some(canvas, masked, guesses, pace)
