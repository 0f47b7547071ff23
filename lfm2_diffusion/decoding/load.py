"""What sequences bring to a batch. A decoder that can choose its number of rows goes by that of the others."""

from typing import NamedTuple


class Load(NamedTuple):
    rows: int = 0  # of answers that are being written
    tokens: int = 0  # that those gave in their last passes
    prefill_rows: int = 0

    def plus(self, other: "Load", times: int = 1) -> "Load":
        return Load(*(ours + times * theirs for ours, theirs in zip(self, other, strict=True)))
