"""What the masked schemes share: reading, scoring and filling gaps need only their denoiser."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from lfm2_diffusion.backends.passes import Logits, Traits
from lfm2_diffusion.decoding import reading
from lfm2_diffusion.decoding.branches import MAX_BRANCH_ROWS
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.decoder import Decoder, Passes
from lfm2_diffusion.decoding.denoiser import Denoiser
from lfm2_diffusion.decoding.gap_edges import PlannedGap
from lfm2_diffusion.decoding.masked.gaps import GapFilling
from lfm2_diffusion.decoding.masked.scoring import MaskedScorer
from lfm2_diffusion.decoding.params import DecodeParams
from lfm2_diffusion.decoding.ranking import Scorer
from lfm2_diffusion.decoding.scheme import Scheme

NEED_A_CAUSAL_MODE = dict.fromkeys(("tolerance", "echo"), "This model has no causal mode")


@dataclass(frozen=True)
class Masked(Scheme):
    refuses: ClassVar[Mapping[str, str]] = NEED_A_CAUSAL_MODE
    positions_for_gaps = MAX_BRANCH_ROWS

    denoiser: Denoiser = field()

    def read(self, canvas: Canvas, traits: Traits, pinned: Collection[int]) -> Decoder:
        return reading.read(canvas, self.denoiser, pinned)

    def logits(self, canvas: Canvas) -> Passes[Logits]:
        return reading.logits(canvas, self.denoiser)

    def fill(self, canvas: Canvas, gaps: Sequence[PlannedGap]) -> Passes[bool]:
        return GapFilling(canvas, self.denoiser, gaps).run()

    def scorer(self, params: DecodeParams) -> Scorer:
        return MaskedScorer(self.denoiser, params)

    def positions_for_scoring(self, tokens: int) -> int:
        return MAX_BRANCH_ROWS
