"""The scheme in which every position sees every other: block by block, with the whole canvas in view.

Blocks go from the left as in LLaDA (arXiv 2502.09992), on the approximate KV cache of Fast-dLLM (arXiv 2505.22618).
"""

import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass

from lfm2_diffusion.backends.passes import Pass, SampledToken, Sampling, Traits
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.decoder import Decoder, sampled
from lfm2_diffusion.decoding.masked.scheme import Masked
from lfm2_diffusion.decoding.scheme import TypicalChat, many_of, with_masks
from lfm2_diffusion.decoding.unmask import EvenPace, TimedPace, reveal_some

REFRESH_AHEAD = 8  # rows behind a block that are refreshed while it fills: those further on barely change


@dataclass(frozen=True, kw_only=True)
class Bidirectional(Masked):
    lookahead = "canvas"
    approximate_cache = grows = True
    needs_form = False
    longest_span = None

    refresh_passes: int = 0  # one pass in so many refreshes the KV cache; with 0, only a block's first
    refresh_reach: int | None = None  # rows before the block that a refresh computes; with None, all
    late_ids: frozenset[int] = frozenset()  # a marker's pieces: revealed early, they force a length or break apart
    timed: bool = False  # reveals at Dream's pace

    def generate(self, canvas: Canvas, traits: Traits) -> Decoder:
        slots, size, fresh = len(canvas.ids), canvas.params.denoising.block_size, 0
        for block in filter(canvas.masked, (range(at, min(at + size, slots)) for at in range(0, slots, size))):
            canvas.block = block
            yield from self._denoise_block(canvas, fresh)
            fresh = canvas.offset + block.start

    def _denoise_block(self, canvas: Canvas, fresh: int) -> Decoder:
        """The KV cache has the tokens before the position `fresh`. A pass refreshes it, or computes the block alone.

        Such a pass reads the other states as they were before the latest reveals: close, but not exact.
        """
        params, block = canvas.params.denoising, canvas.block
        pace, is_exact = (TimedPace if self.timed else EvenPace)(params.block_steps), params.cache == "none"
        needed = max(block.stop, canvas.last_fixed + 1)
        shown = canvas.offset + needed + -needed % params.growth if params.growth else None
        stale = 0 if self.refresh_reach is None else max(canvas.offset + block.start - self.refresh_reach, 0)
        for spent in itertools.count():
            live = block if is_exact else canvas.up_to_end(block)
            if not (masked := canvas.masked(live)):
                return
            text, sampling = canvas.sequence()[:shown], canvas.sampling(masked, spent)
            if spent % self.refresh_passes if self.refresh_passes else spent:
                rows = range(*canvas.positions([live.start, live.stop]))
            elif spent:
                rows = range(stale, canvas.offset + block.stop + REFRESH_AHEAD)
            else:
                rows = range(min(stale, fresh), len(text))
            pass_ = self.denoiser.pass_over(text, canvas.positions(masked), sampling, None if is_exact else rows)
            guesses, early = (yield from sampled(pass_)), set[int]()
            if not params.plain:
                guesses = _without_strays(canvas, masked, guesses)
                early = {slot for slot, one in zip(masked[1:], guesses[1:], strict=True) if one.id in self.late_ids}
            reveal_some(canvas, masked, guesses, pace, doubtful=early)

    def typical_passes(self, chat: TypicalChat, rng: random.Random) -> list[Pass]:
        """Blocks are settled up to one that is partly masked. Behind it all are masks."""
        ids = chat.prompt + chat.answer + [chat.eos_token_id] * (2 * chat.block_size)
        start = len(chat.prompt) + rng.randrange(0, len(chat.answer), chat.block_size)
        stop = start + 2 * chat.block_size
        masked = many_of(range(start, stop), rng)
        return [self.denoiser.pass_over(with_masks(ids, {*masked, *range(stop, len(ids))}), masked, Sampling())]


def _without_strays(canvas: Canvas, slots: Sequence[int], guesses: Sequence[SampledToken]) -> list[SampledToken]:
    """Padding with text right behind it gives way to the likeliest word."""
    stopping, ids = canvas.params.stopping, [*canvas.ids, None]
    for slot, guess in zip(slots, guesses, strict=True):
        ids[slot] = guess.id

    def is_stray(slot: int) -> bool:
        return ids[slot] in stopping.padding and ids[slot + 1] not in (None, *stopping.ids)

    return [canvas.not_an_end(guess) if is_stray(slot) else guess for slot, guess in zip(slots, guesses, strict=True)]
