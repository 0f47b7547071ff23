"""How a model without a causal mode sees a text, and the passes that follow from that alone."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace

from lfm2_diffusion.backends.passes import Pass, SampledToken, Sampling
from lfm2_diffusion.decoding.canvas import Canvas


@dataclass(frozen=True)
class Sight:
    shifted: bool = False  # row i is about position i + 1
    grid: int = 0  # a position sees to the end of its block of so many, counted from 0; with 0, it sees everything

    def kv_end(self, rows: range, length: int) -> list[int]:
        return [min(row - row % self.grid + self.grid, length) if self.grid else length for row in rows]

    def pass_over(
        self, canvas: Canvas, text: Sequence[int], slots: Sequence[int], sampling: Sampling, rows: range | None = None
    ) -> Pass:
        """With an output for each of `slots`. `text` begins with the prompt; the cache has all but `rows`."""
        offset, settled = len(canvas.plan.prompt_ids), 0
        if self.grid:
            text = [*text, *[canvas.mask_id] * min(-len(text) % self.grid, canvas.plan.positions - len(text))]
            first_mask = [*text, canvas.mask_id].index(canvas.mask_id, offset)
            settled = first_mask - first_mask % self.grid
        outputs = [offset + slot - self.shifted for slot in slots]
        start, stop = (0, len(text)) if rows is None else (min([rows.start, *outputs]), min(rows.stop, len(text)))
        kv_end, prefix_rows = self.kv_end(range(start, stop), len(text)), max(min(settled, stop) - start, 0)
        return Pass(
            text[start:stop], start, kv_end, [row - start for row in outputs], sampling, prefix_rows=prefix_rows
        )

    def read(self, canvas: Canvas, slots: Sequence[int], sampling: Sampling) -> Pass:
        return self.pass_over(canvas, canvas.sequence(), slots, sampling)

    def score(self, canvas: Canvas, ids: Sequence[int]) -> Generator[Pass, list[SampledToken], list[SampledToken]]:
        """By the chain rule: each of `ids` with those before it shown, and masks from it on."""
        samples = []
        for slot, token in enumerate(ids):
            text = [*canvas.plan.prompt_ids, *ids[:slot], *[canvas.mask_id] * (len(ids) - slot)]
            sampling = replace(canvas.sampling([slot]), scored_ids=[token], penalties=canvas.penalties(ids[:slot]))
            samples += yield self.pass_over(canvas, text, [slot], sampling)
        return samples
