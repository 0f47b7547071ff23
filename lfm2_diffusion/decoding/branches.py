"""Several continuations of one text in one causal pass."""

from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from lfm2_diffusion.backends.passes import Pass


class Branch(NamedTuple):
    ids: Sequence[int]
    outputs: int  # so many of its last rows; for no ids, the stem's last


def branching(stem: Pass, branches: Sequence[Branch], room: int, side_rows: int) -> tuple[Pass, int]:
    """The stem with as many of the branches as fit in `room` places behind it, and their number. It asks for logits.

    The first is the trunk, which the KV cache keeps. The others, `side_rows` in all, share its start and skip the rest.
    """
    trunk = branches[0]
    ids = [*stem.ids, *trunk.ids]
    outputs, kv_skip, trunk_rows = [*range(len(ids) - trunk.outputs, len(ids))], [(0, 0)] * len(ids), len(ids)
    most, count = min(len(stem.ids) + room, trunk_rows + side_rows), 1
    for branch in branches[1:]:
        pairs = zip(trunk.ids, branch.ids[: len(branch.ids) - branch.outputs], strict=False)
        shared = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
        if len(ids) + len(own := branch.ids[shared:]) > most:
            break
        kv_skip += [(stem.stop + shared, stem.start + len(ids))] * len(own)
        ids += own
        outputs += range(len(ids) - branch.outputs, len(ids))
        count += 1
    kv_end = [*stem.kv_end, *range(stem.stop + 1, stem.start + len(ids) + 1)]
    return Pass(ids, stem.start, kv_end, outputs, None, kv_skip=kv_skip, prefix_rows=trunk_rows), count
