"""The scheme in which a bidirectional block follows causal text. Such a model can also write from the left."""

import random
from dataclasses import dataclass
from functools import partial

from lfm2_diffusion.backends.passes import Pass, Traits
from lfm2_diffusion.decoding import autoregressive, blocks
from lfm2_diffusion.decoding.blocks import Denoiser
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.prefill import PREFILL_CHUNK, Prefill
from lfm2_diffusion.decoding.schemes.reading import read
from lfm2_diffusion.decoding.schemes.scheme import Decoder, Scheme, many_of
from lfm2_diffusion.decoding.speculative.verify import SpeculativeDecoder
from lfm2_diffusion.decoding.verified import VerifiedDenoising
from lfm2_diffusion.models.config import ModelConfig
from lfm2_diffusion.tasks import infill as gaps
from lfm2_diffusion.tasks import choice as labels

TYPICAL_BLOCKS = 3  # in a chat


@dataclass(frozen=True, kw_only=True)
class CausalPrefix(Scheme):
    modes = ("diffusion", "ar", "speculative")
    spare_positions = 32

    shifted: bool = False  # row i of a denoise pass is about position i + 1
    adapter_denoises: bool = False  # otherwise an adapter only drafts

    def decoder(self, config: ModelConfig, canvas: Canvas, traits: Traits) -> Decoder:
        plan, denoiser = canvas.plan, Denoiser(self.shifted, self.adapter_denoises)
        if plan.prompt_logprobs:
            yield from Prefill(canvas).score_prompt()
        if plan.read.read_only:
            every = canvas.block = range(len(canvas.ids))
            yield from Prefill(canvas).extend(0)
            yield from read(config, canvas, partial(denoiser.pass_over, canvas, range(-self.shifted, len(every))))
        elif plan.labels:
            yield from labels.choose(canvas, Prefill(canvas).score, config.eos_token_ids[0])
        elif plan.gaps:
            yield from gaps.fill(
                canvas, partial(gaps.by_likelihood, canvas, Prefill(canvas), denoiser), config.eos_token_ids[0]
            )
        elif plan.mode == "ar":
            yield from autoregressive.write(canvas)
        elif plan.mode == "speculative":
            yield from SpeculativeDecoder(canvas, self.shifted, traits.ridge_rows).write(Prefill(canvas))
        else:
            verified = VerifiedDenoising(canvas, denoiser, config.neighbour_rule).write if plan.tolerance else None
            yield from blocks.denoise(config, canvas, denoiser, verified)

    def widest_read(self, config: ModelConfig) -> int:
        """Its pass cannot be cut, and the others wait for it."""
        return min(config.max_canvas, PREFILL_CHUNK)

    def typical_passes(
        self, config: ModelConfig, prompt: list[int], answer: list[int], rng: random.Random
    ) -> list[Pass]:
        ids = prompt + answer
        leads = range(len(prompt) - 1, len(ids) - 1)
        passes = [Pass(ids, 0, range(1, len(ids) + 1), leads, prefix_rows=len(ids))]
        # From the right: a denoise pass overwrites the cache from its start on.
        for turn, start in enumerate(sorted(rng.sample(leads, min(TYPICAL_BLOCKS, len(leads))), reverse=True)):
            block = ids[start : start + max(config.block_size, 16)]
            masked = many_of(range(1, len(block)), rng)
            rows = [config.mask_id if row in masked else token for row, token in enumerate(block)]
            outputs, use_lora = [row - self.shifted for row in masked], self.adapter_denoises or turn == 0
            passes.append(Pass(rows, start, [start + len(rows)] * len(rows), outputs, use_lora=[use_lora] * len(rows)))
        return passes
