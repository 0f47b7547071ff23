"""The scheme in which a position sees its own block and those before it, the prompt's too (arXiv 2503.09573).

Blocks lie on a grid from position 0, so the cache is exact, and serves any text that begins with the same blocks.
"""

import itertools
import random
from dataclasses import dataclass

from lfm2_diffusion.backends.passes import Pass, Sampling
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.denoiser import Sight
from lfm2_diffusion.decoding.prefill import PREFILL_CHUNK
from lfm2_diffusion.decoding.schemes.masked import Masked
from lfm2_diffusion.decoding.schemes.scheme import Decoder, many_of
from lfm2_diffusion.decoding.unmask import EvenPace, reveal_some
from lfm2_diffusion.errors import RequestError
from lfm2_diffusion.models.config import ModelConfig
from lfm2_diffusion.tasks.request import Read, Request

TYPICAL_SLOTS = 48  # in a chat


@dataclass(frozen=True, kw_only=True)
class BlockCausal(Masked):
    spare_positions = 64  # masks complete the last block

    grid: int

    @property
    def sight(self) -> Sight:
        return Sight(self.shifted, self.grid)

    def adjust(self, config: ModelConfig, request: Request, read: Read, slots: int) -> Request:
        if read.bidirectional_spans:
            raise RequestError("read", "This model reads its prompt in fixed blocks, so it cannot honour djev_bidir.")
        return super().adjust(config, request, read, slots)

    def denoise(self, config: ModelConfig, canvas: Canvas) -> Decoder:
        """A pass runs a whole block of the grid, and reveals in `block_size` of it. It also caches what has settled."""
        plan, grid, offset, cached = canvas.plan, self.grid, len(canvas.plan.prompt_ids), 0
        piece = PREFILL_CHUNK + -PREFILL_CHUNK % grid

        def pass_up_to(stop: int, slots: list[int], sampling: Sampling) -> Pass:
            nonlocal cached
            pass_ = self.sight.pass_over(canvas, canvas.sequence(), slots, sampling, range(cached, stop))
            cached = pass_.start + pass_.prefix_rows
            return pass_

        while (first := canvas.first_mask()) is not None:
            into = (offset + first) % grid
            start = offset + first - into
            while start - cached > piece:
                yield pass_up_to(cached + piece, [], Sampling())
            if self.shifted and not into:  # the block before says what leads this one
                canvas.block = range(first, first + 1)
                canvas.reveal(first, *(yield pass_up_to(start, [first], canvas.sampling([first]))))
                continue
            stop = start + min(into - into % plan.block_size + plan.block_size, grid) - offset
            canvas.block, pace = range(first, min(stop, len(canvas.ids))), EvenPace(plan.block_steps)
            for spent in itertools.count(1):
                if not (masked := canvas.masked(canvas.block)):
                    break
                guesses = yield pass_up_to(start + grid, masked, canvas.sampling(masked, spent))
                reveal_some(canvas, masked, guesses, pace, config.neighbour_rule)

    def typical_passes(
        self, config: ModelConfig, prompt: list[int], answer: list[int], rng: random.Random
    ) -> list[Pass]:
        """The settled text, and then some of its blocks with masks: from the right, as each overwrites the cache."""
        ids = prompt + answer
        ids += [config.eos_token_ids[0]] * (-len(ids) % self.grid)
        passes = [Pass(ids, 0, self.sight.kv_end(range(len(ids)), len(ids)), [len(ids) - 1])]
        starts = range(len(prompt) - len(prompt) % self.grid, len(ids), self.grid)
        for start in sorted(rng.sample(starts, min(max(TYPICAL_SLOTS // self.grid, 2), len(starts))), reverse=True):
            masked = many_of(range(max(len(prompt) - start, int(self.shifted)), self.grid), rng)
            rows = [config.mask_id if row in masked else ids[start + row] for row in range(self.grid)]
            passes.append(Pass(rows, start, [start + self.grid] * self.grid, [row - self.shifted for row in masked]))
        return passes
