"""Block diffusion (arXiv 2503.09573): a causal pass commits what is settled, then one block is denoised after it."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lfm2_diffusion.backends.passes import Pass, Sampling
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.prefill import Prefill
from lfm2_diffusion.decoding.schemes.scheme import Decoder
from lfm2_diffusion.decoding.unmask import EvenPace, reveal_some
from lfm2_diffusion.models.config import ModelConfig


@dataclass(frozen=True)
class Denoiser:
    """How a model runs a block."""

    shifted: bool  # row i is about position i + 1
    use_lora: bool

    def pass_over(self, canvas: Canvas, rows: range, slots: Sequence[int], sampling: Sampling) -> Pass:
        """A pass in which `rows` of the canvas see each other, with an output for each of `slots`.

        Row -1 is the prompt's last token. A shifted model needs the row before each of `slots`.
        """
        offset = len(canvas.plan.prompt_ids)
        start, stop = offset + rows.start, offset + rows.stop
        outputs = [slot - rows.start - self.shifted for slot in slots]
        ids = canvas.sequence()[start:stop]
        return Pass(ids, start, [stop] * len(rows), outputs, sampling, [self.use_lora] * len(rows))


def denoise(
    config: ModelConfig, canvas: Canvas, denoiser: Denoiser, verified: Callable[[Prefill, int], Decoder] | None
) -> Decoder:
    """Each block begins with a settled token, its lead. `verified` writes instead, up to a slot, where it can."""
    plan, slots, prefill = canvas.plan, len(canvas.ids), Prefill(canvas)
    fixed = [token is not None for token in plan.canvas] + [True] * len(plan.tail_ids)
    while (first := canvas.first_mask()) is not None:
        # The causal model is blind to its right. So within a block of fixed text it neither leads nor corrects.
        horizon = fixed.index(True, first) - plan.block_size if True in fixed[first:] else slots
        if (blind := first < horizon) and verified:
            yield from verified(prefill, horizon)
            continue
        lead = first if blind else first - 1
        stop = min(max(lead + plan.block_size, first + 1), slots)
        if verified and not plan.tail_ids:  # what follows the last fixed slot is left to it
            stop = min(stop, canvas.last_fixed + 1)
        block = canvas.block = range(first, stop)
        if blind:
            canvas.reveal(first, (yield from prefill.choose(first)))
        else:
            yield from prefill.extend(first)

        # The rows run on over fixed text, so that a gap at the block's end sees what it must lead up to.
        beyond = len(list(itertools.takewhile(bool, fixed[block.stop : block.stop + plan.block_size])))
        rows, pace = range(lead, block.stop + beyond), EvenPace(plan.block_steps)
        for spent in itertools.count():
            if not (masked := canvas.masked(canvas.up_to_end(block))):
                break
            pass_ = denoiser.pass_over(canvas, rows, masked, canvas.sampling(masked, spent + 1))
            prefill.cut(pass_.start)
            reveal_some(canvas, masked, (yield pass_), pace, config.neighbour_rule)
