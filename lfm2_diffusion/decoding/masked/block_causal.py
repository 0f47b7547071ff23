"""The scheme in which a position sees its own block and those before it, the prompt's too (arXiv 2503.09573).

Blocks lie on the denoiser's grid, so the KV cache is exact, and serves any text that begins with the same blocks.
"""

import itertools
import random
from dataclasses import dataclass

from lfm2_diffusion.backends.passes import Pass, SampledToken, Sampling, Traits
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.decoder import Decoder, Passes, sampled
from lfm2_diffusion.decoding.masked.scheme import Masked
from lfm2_diffusion.decoding.prefill import PREFILL_CHUNK
from lfm2_diffusion.decoding.scheme import TypicalChat, many_of, with_masks
from lfm2_diffusion.decoding.unmask import EvenPace, reveal_some

TYPICAL_SLOTS = 48  # in a chat


@dataclass(frozen=True)
class BlockCausal(Masked):
    spare_positions = 64  # masks complete the last block
    longest_span = 0

    def generate(self, canvas: Canvas, traits: Traits) -> Decoder:
        """A pass runs a whole block of the grid, and reveals in `block_size` of it. It also caches what has settled."""
        params, grid, cached = canvas.params.denoising, self.denoiser.grid, 0
        chunk = PREFILL_CHUNK + -PREFILL_CHUNK % grid

        def run_up_to(stop: int, slots: list[int], sampling: Sampling) -> Passes[list[SampledToken]]:
            nonlocal cached
            rows, capacity = range(cached, stop), canvas.params.positions
            pass_ = self.denoiser.pass_over(canvas.sequence(), canvas.positions(slots), sampling, rows, capacity)
            cached = pass_.start + pass_.prefix_rows
            return sampled(pass_)

        while (first := canvas.first_mask()) is not None:
            into = (canvas.offset + first) % grid
            start = canvas.offset + first - into
            while start - cached > chunk:
                yield from run_up_to(cached + chunk, [], Sampling())
            if self.denoiser.row_of(start + into) < start:  # the block before says what leads this one
                canvas.block = range(first, first + 1)
                canvas.reveal(first, *(yield from run_up_to(start, [first], canvas.sampling([first]))))
                continue
            stop = start + min(into - into % params.block_size + params.block_size, grid) - canvas.offset
            canvas.block, pace = range(first, min(stop, len(canvas.ids))), EvenPace(params.block_steps)
            for draw in itertools.count(1):
                if not (masked := canvas.masked(canvas.block)):
                    break
                guesses = yield from run_up_to(start + grid, masked, canvas.sampling(masked, draw))
                reveal_some(canvas, masked, guesses, pace)

    def typical_passes(self, chat: TypicalChat, rng: random.Random) -> list[Pass]:
        """The settled text, and then some of its blocks with masks: from the right, as each overwrites the KV cache."""
        denoiser, grid, prompt = self.denoiser, self.denoiser.grid, len(chat.prompt)
        ids = chat.prompt + chat.answer
        ids += [chat.eos_token_id] * (-len(ids) % grid)
        passes = [Pass(ids, 0, denoiser.kv_end(range(len(ids)), len(ids)), [len(ids) - 1])]
        starts = range(prompt - prompt % grid, len(ids), grid)
        for start in sorted(rng.sample(starts, min(max(TYPICAL_SLOTS // grid, 2), len(starts))), reverse=True):
            rows = range(start, start + grid)
            first = next(position for position in rows if position >= prompt and denoiser.row_of(position) in rows)
            masked = many_of(range(first, rows.stop), rng)
            passes.append(denoiser.pass_over(with_masks(ids, masked), masked, Sampling(), rows))
        return passes
