"""The scheme of a model that writes from the left. With a denoiser, a bidirectional block may follow its text."""

import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from lfm2_diffusion.backends.passes import Logits, Pass, Sampling, Traits
from lfm2_diffusion.decoding import reading
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.causal import autoregressive, blocks
from lfm2_diffusion.decoding.causal.gap_beams import SPARE_POSITIONS, GapSearch
from lfm2_diffusion.decoding.causal.scoring import CausalScorer
from lfm2_diffusion.decoding.causal.speculative.rescoring import DraftStatistics
from lfm2_diffusion.decoding.causal.speculative.verify import SpeculativeDecoder
from lfm2_diffusion.decoding.decoder import Decoder, Passes
from lfm2_diffusion.decoding.denoiser import Denoiser
from lfm2_diffusion.decoding.gap_edges import PlannedGap
from lfm2_diffusion.decoding.params import DecodeParams
from lfm2_diffusion.decoding.prefill import PREFILL_CHUNK, Prefill
from lfm2_diffusion.decoding.ranking import Scorer
from lfm2_diffusion.decoding.scheme import Scheme, TypicalChat, many_of, with_masks
from lfm2_diffusion.settings import Mode

TYPICAL_BLOCKS, TYPICAL_BLOCK_SIZE = 3, 16  # in a chat; at least


@dataclass(frozen=True)
class Causal(Scheme):
    spare_positions = 32
    positions_for_gaps = SPARE_POSITIONS

    denoiser: Denoiser | None = None
    draft_statistics: DraftStatistics | None = None

    @property
    def modes(self) -> tuple[Mode, ...]:
        return ("diffusion", "ar", "speculative") if self.denoiser else ("ar", "speculative")

    @property
    def drafter(self) -> Denoiser | None:
        """A LoRA always drafts, though the model may denoise without it."""
        return self.denoiser and replace(self.denoiser, use_lora=True)

    def generate(self, canvas: Canvas, traits: Traits) -> Decoder:
        match canvas.params.denoising.mode:
            case "ar":
                return autoregressive.write(canvas)
            case "speculative":
                return SpeculativeDecoder(canvas, self.drafter, self.draft_statistics, traits).write()
        assert self.denoiser
        return blocks.denoise(canvas, self.denoiser)

    def read(self, canvas: Canvas, traits: Traits, pinned: Collection[int]) -> Decoder:
        denoiser, rows = yield from self._behind_the_prompt(canvas)
        yield from reading.read(canvas, denoiser, pinned, rows)

    def logits(self, canvas: Canvas) -> Passes[Logits]:
        return (yield from reading.logits(canvas, *(yield from self._behind_the_prompt(canvas))))

    def _behind_the_prompt(self, canvas: Canvas) -> Passes[tuple[Denoiser, range]]:
        """Runs the prompt, and gives the rows of the canvas as one block."""
        assert self.denoiser
        canvas.block = range(len(canvas.ids))
        yield from Prefill(canvas).extend(0)
        return self.denoiser, range(self.denoiser.row_of(canvas.offset), canvas.offset + len(canvas.ids))

    def fill(self, canvas: Canvas, gaps: Sequence[PlannedGap]) -> Passes[bool]:
        """One after another, from the left."""
        prefill, whole = Prefill(canvas), True
        for gap in gaps:
            canvas.block = gap.slots
            whole &= yield from GapSearch(canvas, prefill, self.denoiser, gap).fill()
        return whole

    def scorer(self, params: DecodeParams) -> Scorer:
        return CausalScorer(params)

    def widest_read(self, block_size: int, max_canvas: int) -> int:
        """Its pass cannot be cut, and other sequences wait for it."""
        return min(max_canvas, PREFILL_CHUNK)

    def typical_passes(self, chat: TypicalChat, rng: random.Random) -> list[Pass]:
        ids = chat.prompt + chat.answer
        leads = range(len(chat.prompt) - 1, len(ids) - 1)
        passes = [Pass(ids, 0, range(1, len(ids) + 1), leads, prefix_rows=len(ids))]
        # From the right: a denoise pass overwrites the KV cache from its start on.
        for turn, start in enumerate(sorted(rng.sample(leads, min(TYPICAL_BLOCKS, len(leads))), reverse=True)):
            if denoiser := self.denoiser if turn else self.drafter:
                rows = range(start, min(start + max(chat.block_size, TYPICAL_BLOCK_SIZE), len(ids)))
                masked = many_of(rows[1:], rng)
                passes.append(denoiser.pass_over(with_masks(ids[: rows.stop], masked), masked, Sampling(), rows))
        return passes
