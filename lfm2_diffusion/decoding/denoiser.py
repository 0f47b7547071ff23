"""How a model guesses masked tokens. Only this knows the mask's id, and which row is about which position."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from lfm2_diffusion.backends.passes import Pass, Sampling


@dataclass(frozen=True)
class Denoiser:
    """In the texts that it takes, None is a mask."""

    mask_id: int
    logit_shift: int = 0  # with 1, row i is about position i + 1
    use_lora: bool = False
    grid: int = 0  # a position sees to the end of its block of so many, counted from 0; with 0, it sees the whole text

    def row_of(self, position: int) -> int:
        return position - self.logit_shift

    def ids_of(self, text: Iterable[int | None]) -> list[int]:
        return [self.mask_id if token is None else token for token in text]

    def kv_end(self, rows: range, length: int) -> list[int]:
        return [min(row - row % self.grid + self.grid, length) if self.grid else length for row in rows]

    def pass_over(
        self,
        text: Sequence[int | None],
        guessed: Iterable[int],
        sampling: Sampling,
        rows: range | None = None,
        capacity: int = 0,
    ) -> Pass:
        """With an output for each of the `guessed` positions. The KV cache has all that comes before `rows`.

        On a grid, masks complete the last block, as far as the KV cache's `capacity` goes.
        """
        settled = 0
        if self.grid:
            text = [*text, *[None] * min(-len(text) % self.grid, capacity - len(text))]
            first_mask = [*text, None].index(None)
            settled = first_mask - first_mask % self.grid
        outputs = [self.row_of(position) for position in guessed]
        start, stop = (0, len(text)) if rows is None else (min([rows.start, *outputs]), min(rows.stop, len(text)))
        return Pass(
            self.ids_of(text[start:stop]),
            start,
            self.kv_end(range(start, stop), len(text)),
            [row - start for row in outputs],
            sampling,
            use_lora=[True] * (stop - start) if self.use_lora else (),
            prefix_rows=max(min(settled, stop) - start, 0),
        )

    def window(self, lead: int, slots: Sequence[int | None]) -> tuple[list[int], list[int]]:
        """The rows of some slots after the token that leads them, and which of those rows guess the masks."""
        outputs = [self.row_of(place) for place, token in enumerate(slots, 1) if token is None]
        is_last_needed = slots[-1] is not None or outputs[-1] == len(slots)
        return self.ids_of([lead, *(slots if is_last_needed else slots[:-1])]), outputs

    def branch(self, guesses: int) -> list[int]:
        """Masks behind a causal row, of which the last guess so many slots after the one that the causal row fills."""
        return [self.mask_id] * (guesses and self.row_of(guesses + 1))
