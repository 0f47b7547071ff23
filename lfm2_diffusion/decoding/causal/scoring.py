"""How a causal model scores answers: each is a branch that sees only the prompt, so they share a pass."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

from lfm2_diffusion.backends.passes import Pass
from lfm2_diffusion.decoding.branches import MAX_BRANCH_ROWS, Branches
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.decoder import Passes, sampled
from lfm2_diffusion.decoding.params import DecodeParams
from lfm2_diffusion.decoding.prefill import Prefill
from lfm2_diffusion.decoding.ranking import Ids, Probe, Row, Scorer, listing, row_of


class Continuation(NamedTuple):
    ids: Ids
    outputs: int  # so many of its last rows. One more than its ids takes in the stem's last row.


def side_by_side(
    stem: Pass, continuations: Sequence[Continuation], room: int, side_rows: int
) -> tuple[Branches, list[list[int]]]:
    """The stem with as many of them as fit in `room` places behind it, and the outputs of each of those.

    The first is the trunk, which the KV cache keeps. The others, `side_rows` in all, share its start and skip the rest.
    """
    wants_stem = any(outputs > len(ids) for ids, outputs in continuations)
    branches, found = Branches(stem if wants_stem else replace(stem, outputs=())), list[list[int]]()
    trunk = continuations[0].ids
    for ids, outputs in continuations:
        pairs = zip(trunk if found else (), ids[: max(len(ids) - outputs, 0)], strict=False)
        own = ids[(shared := len([*takewhile(lambda pair: pair[0] == pair[1], pairs)])) :]
        if found and branches.stop + len(own) > stem.stop + min(room, len(trunk) + side_rows):
            break
        rows = branches.fork(stem.stop + shared).add(own, range(max(len(own) - outputs, 0), len(own)))
        found.append([0] * (outputs > len(ids)) + [*rows])
    return branches, found


class CausalScorer(Scorer):
    rows_a_round = 1 << 16  # a token is one row, so pruning saves less than another pass costs

    def __init__(self, params: DecodeParams) -> None:
        self._params, self._prefill = params, Prefill(Canvas(params))

    def rows(self, probes: Sequence[Probe]) -> Passes[list[list[Row]]]:
        asked = [Continuation((*probe.lead, *probe.ids), len(probe.wanted)) for probe in probes]
        sharing, found = defaultdict[Continuation, list[Probe]](list), dict[Continuation, list[Row]]()
        for continuation, probe in zip(asked, probes, strict=True):
            sharing[continuation].append(probe)
        room = min(self._params.positions - len(self._params.prompt.ids), MAX_BRANCH_ROWS)
        while waiting := [*sharing][len(found) :]:
            stem = yield from self._prefill.lead_up_to(0)
            branches, outputs = side_by_side(stem, waiting, room, room)
            wanted, written = defaultdict[int, set[int]](set), dict[int, Ids]()
            for continuation, own in zip(waiting, outputs, strict=False):
                for probe in sharing[continuation]:
                    for output, depth, ids in zip(own, probe.depths, probe.wanted, strict=True):
                        wanted[output].update(ids)
                        written[output] = (*probe.lead, *probe.ids[:depth])
            every, penalties = range(max(wanted) + 1), self._params.sampling.penalties
            sampling = listing([wanted[at] or {0} for at in every], [written.get(at, ()) for at in every], penalties)
            rows = [*map(row_of, (yield from sampled(branches.pass_(sampling))))]
            found |= {one: [rows[output] for output in own] for one, own in zip(waiting, outputs, strict=False)}
        return [found[continuation] for continuation in asked]
