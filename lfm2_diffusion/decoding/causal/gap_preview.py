"""Shows a causal model the start of a suffix ahead of the prompt's last lines.

A model that was never taught to fill a middle then knows the names and words that it must lead up to. The prompt's
earlier lines keep their place, so that the prefix cache still has them.
"""

from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from lfm2_diffusion.decoding.gap_edges import Edges
from lfm2_diffusion.decoding.params import DecodeParams

PREVIEW_TOKENS = 96
NEAR_TOKENS = 128  # the prompt's last tokens, which follow the preview
TELLING_BYTES = range(8, 33)  # a shorter line, such as a bracket, may well stand twice


class Preview(NamedTuple):
    place: int  # in the text before the gap
    ids: Sequence[int] = ()
    start: bytes = b""  # of the suffix's first line

    @classmethod
    def of(cls, edges: Edges, params: DecodeParams) -> "Preview":
        """Empty for any other gap, and if the KV cache has no room."""
        gap, before = edges.gap, edges.before
        if not gap.is_middle or params.prompt.bidirectional_spans:
            return cls(len(before))
        suffix = edges.text_of([token for token in gap.after[:PREVIEW_TOKENS] if token is not None])
        ids = edges.spelling(b"\n" + suffix.strip(b"\r\n") + b"\n\n\nx")[:-1]  # as line breaks are spelt before a word
        needed = len(before) + len(ids) + len(edges.taken_back) + len(gap.slots)
        if not suffix.strip() or needed > params.positions:
            return cls(len(before))
        return cls(_place(edges), ids, suffix.strip().splitlines()[0].rstrip()[: TELLING_BYTES[-1]])

    def within(self, before: Sequence[int]) -> list[int]:
        return [*before[: self.place], *self.ids, *before[self.place :]]

    def is_copied_in(self, text: bytes) -> bool:
        """Whether a filling copies the suffix. The preview invites that, and scoring would reward it."""
        return len(self.start) in TELLING_BYTES and self.start in text


def _place(edges: Edges) -> int:
    """Where the preview goes: after a short prompt's start token, or else at the end of a line."""
    before = edges.before
    if len(before) <= NEAR_TOKENS:
        return len(list(takewhile(lambda token: not edges.text_of([token]), before[:-1])))
    near = range(len(before) - NEAR_TOKENS, len(before))
    return next((place for place in near if b"\n" in edges.text_of([before[place]])), near[0])
