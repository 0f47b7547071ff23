"""The scheme in which a bidirectional block follows causal text. Such a model can also write from the left."""

import random
from dataclasses import dataclass
from functools import partial

from lfm2_diffusion.backends.passes import Pass, Traits
from lfm2_diffusion.decoding import autoregressive, blocks
from lfm2_diffusion.decoding.blocks import Denoiser
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.prefill import PREFIX_ROWS, Prefix
from lfm2_diffusion.decoding.schemes.reading import read
from lfm2_diffusion.decoding.schemes.scheme import Decoder, Scheme, many_of
from lfm2_diffusion.decoding.speculative.verify import Speculation
from lfm2_diffusion.decoding.verified import VerifiedDenoising
from lfm2_diffusion.models.config import Card
from lfm2_diffusion.tasks import choice as labels
from lfm2_diffusion.tasks import infill as gaps

TYPICAL_BLOCKS = 3  # in a chat


@dataclass(frozen=True, kw_only=True)
class CausalPrefix(Scheme):
    modes = ("diffusion", "ar", "speculative")
    spare_positions = 32

    shifted: bool = False  # row i of a denoise pass is about position i + 1
    adapter_denoises: bool = False  # otherwise an adapter only drafts

    def decoder(self, card: Card, canvas: Canvas, traits: Traits) -> Decoder:
        plan, denoiser = canvas.plan, Denoiser(self.shifted, self.adapter_denoises)
        if plan.scores_prompt:
            yield from Prefix(canvas).score_prompt()
        if plan.read.read_only:
            every = canvas.block = range(len(canvas.ids))
            yield from Prefix(canvas).extend(0)
            yield from read(card, canvas, partial(denoiser.pass_over, canvas, range(-self.shifted, len(every))))
        elif plan.labels:
            yield from labels.choose(canvas, Prefix(canvas).score, card.end_ids[0])
        elif plan.gaps:
            yield from gaps.fill(canvas, partial(gaps.by_likelihood, canvas, Prefix(canvas), denoiser), card.end_ids[0])
        elif plan.mode == "ar":
            yield from autoregressive.write(canvas)
        elif plan.mode == "speculative":
            yield from Speculation(canvas, self.shifted, traits.free_rows).write(Prefix(canvas))
        else:
            verified = VerifiedDenoising(canvas, denoiser, card.neighbour_rule).write if plan.tolerance else None
            yield from blocks.denoise(card, canvas, denoiser, verified)

    def widest_read(self, card: Card) -> int:
        """Its pass cannot be cut, and the others wait for it."""
        return min(card.max_canvas, PREFIX_ROWS)

    def typical_passes(self, card: Card, prompt: list[int], answer: list[int], rng: random.Random) -> list[Pass]:
        ids = prompt + answer
        leads = range(len(prompt) - 1, len(ids) - 1)
        passes = [Pass(ids, 0, range(1, len(ids) + 1), leads, prefix_rows=len(ids))]
        # From the right: a denoise pass overwrites the cache from its start on.
        for turn, start in enumerate(sorted(rng.sample(leads, min(TYPICAL_BLOCKS, len(leads))), reverse=True)):
            block = ids[start : start + max(card.block_size, 16)]
            masked = many_of(range(1, len(block)), rng)
            rows = [card.mask_id if row in masked else token for row, token in enumerate(block)]
            outputs, adapted = [row - self.shifted for row in masked], self.adapter_denoises or turn == 0
            passes.append(Pass(rows, start, [start + len(rows)] * len(rows), outputs, adapted=[adapted] * len(rows)))
        return passes
