"""What the schemes without a causal mode share: reading and scoring need only their denoiser."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from lfm2_diffusion.backends.passes import SampledToken, Traits
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.decoder import Decoder, Passes, sampled
from lfm2_diffusion.decoding.denoiser import Denoiser
from lfm2_diffusion.decoding.schemes import reading
from lfm2_diffusion.decoding.schemes.scheme import Scheme


@dataclass(frozen=True)
class Masked(Scheme):
    denoiser: Denoiser = field()

    def read(self, canvas: Canvas, traits: Traits, pinned: Collection[int]) -> Decoder:
        return reading.read(canvas, self.denoiser, pinned)

    def score(self, canvas: Canvas, answers: Sequence[Sequence[int]]) -> Passes[list[list[SampledToken]]]:
        """By the chain rule: each token with those before it shown, and masks from it on."""
        scored: list[list[SampledToken]] = [[] for _ in answers]
        for ids, samples in zip(answers, scored, strict=True):
            for slot, token in enumerate(ids):
                text = [*canvas.params.prompt.ids, *ids[:slot], *[None] * (len(ids) - slot)]
                sampling = replace(canvas.sampling([slot]), scored_ids=[token], penalties=canvas.penalties(ids[:slot]))
                samples += yield from sampled(
                    self.denoiser.pass_over(text, canvas.positions([slot]), sampling, capacity=canvas.params.positions)
                )
        return scored
