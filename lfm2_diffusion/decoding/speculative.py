"""Self-speculation: a bidirectional pass drafts several tokens, and a causal pass keeps those that it agrees with.

Every token kept is the causal pass's own choice, made with the random number that `ar` uses for that slot. So drafts
change how soon the text comes, never what it is.
"""

import math

from lfm2_diffusion.backends.passes import Sampling
from lfm2_diffusion.decoding.blocks import Denoiser
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.prefix import Prefix
from lfm2_diffusion.decoding.scheme import Decoder


class DraftSizer:
    """Sizes drafts by what has been accepted. It counts in one-row passes and reads no clock, so runs repeat."""

    ALLOWANCE = 0.05  # what drafting may lose, per token written
    MAX_CREDIT = 4.0  # a good stretch does not pay for a long bad one
    MEMORY = 0.85  # the weight that earlier rounds keep

    def __init__(self, free_rows: float, largest: int) -> None:
        self._free_rows = free_rows
        self._largest = largest
        self._credit = 1.0
        self._accepted, self._tried = 3.0, 4.0

    def size(self, room: int) -> int:
        """The draft that promises most tokens for its cost, or none while drafts have lost more than is allowed."""
        if self._credit < 0 or min(room, self._largest) < 2:
            return 0
        rate = self._accepted / self._tried

        def promise(size: int) -> float:
            return sum(rate**kept for kept in range(size + 1)) / self.cost(size)

        return max(range(2, min(room, self._largest) + 1), key=promise)

    def cost(self, size: int) -> float:
        return 2 * math.hypot(self._free_rows, size + 1) / math.hypot(self._free_rows, 1) if size else 1.0

    def record(self, size: int, kept: int) -> None:
        self._credit = min(self._credit + (kept + 1) * (1 + self.ALLOWANCE) - self.cost(size), self.MAX_CREDIT)
        if size:
            self._accepted = self._accepted * self.MEMORY + kept
            self._tried = self._tried * self.MEMORY + min(kept + 1, size)


def write(canvas: Canvas, drafter: Denoiser, free_rows: float) -> Decoder:
    plan, prefix = canvas.plan, Prefix(canvas)
    sizer = DraftSizer(free_rows, plan.block_size - 1)
    while (first := canvas.first_mask()) is not None:
        # The check writes one token past the draft, and the first pass reads the prompt.
        size = sizer.size(len(canvas.ids) - first - 1) if first else 0
        block = canvas.block = range(first, first + size + 1)
        drafts = []
        if size:
            sampling = Sampling(alternatives=plan.alternatives)
            guesses = yield drafter.pass_over(canvas, range(first - 1, first + size), block[:-1], sampling)
            for slot, guess in zip(block, guesses, strict=False):
                canvas.guess(slot, guess)
                drafts.append(guess.id)

        choices = yield from prefix.check(first, drafts)
        canvas.choices[block.start : block.stop] = [None] * len(block)
        for slot, choice, draft in zip(block, choices, [*drafts, None], strict=True):
            canvas.reveal(slot, choice)
            if choice.id != draft or choice.id in plan.ending.ids:
                sizer.record(size, slot - first)
                prefix.cut(len(plan.prompt_ids) + slot)
                break
