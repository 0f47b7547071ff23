"""How likely given answers are under a causal model. They share a pass, each as a branch that sees only the prompt."""

from collections.abc import Sequence
from dataclasses import replace

from lfm2_diffusion.backends.passes import Pass, SampledToken
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.decoder import Passes, sampled
from lfm2_diffusion.decoding.prefill import PREFILL_CHUNK, Prefill

MAX_BRANCH_ROWS = PREFILL_CHUNK  # of one pass, unless an answer has more: it cannot be cut, so the others wait for it


def score_branches(
    canvas: Canvas, answers: Sequence[Sequence[int]], leads: Sequence[Sequence[int]]
) -> Passes[list[list[SampledToken]]]:
    """As many at a time as the KV cache has room for."""
    prefill, scored = Prefill(canvas), list[list[SampledToken]]()
    room = min(canvas.params.positions - canvas.offset, MAX_BRANCH_ROWS)
    groups: list[list[tuple[Sequence[int], Sequence[int]]]] = []
    left = 0
    for lead, ids in zip(leads, answers, strict=True):
        if (rows := len(lead) + len(ids) - 1) > left or not groups:
            groups.append([])
            left = room
        groups[-1].append((lead, ids))
        left -= rows
    for group in groups:
        scored += yield from _score_group(canvas, (yield from prefill.lead_up_to(0)), group)
    return scored


def _score_group(
    canvas: Canvas, stem: Pass, group: Sequence[tuple[Sequence[int], Sequence[int]]]
) -> Passes[list[list[SampledToken]]]:
    """The stem's one output is about the first token of every answer without a lead, so it lists those."""
    rows, kv_skip = list(stem.ids), [(0, 0)] * len(stem.ids)
    outputs, wanted, before = list(stem.outputs), list[int | None]([None]), list[Sequence[int]]([()])
    for lead, ids in group:
        text = [*lead, *ids]
        for slot in range(max(len(lead), 1), len(text)):
            outputs.append(len(rows) + slot - 1)
            wanted.append(text[slot])
            before.append(text[:slot])
        kv_skip += [(stem.stop, stem.start + len(rows))] * (len(text) - 1)
        rows += text[:-1]
    named = canvas.params.sampling.logprob_token_ids
    firsts = sorted({ids[0] for lead, ids in group if not lead}.difference(named))
    sampling = replace(
        canvas.sampling([0] * len(outputs), drafted=before),
        scored_ids=wanted,
        logprob_token_ids=(*named, *firsts),
        constrained=False,
    )
    kv_end = [*stem.kv_end, *range(stem.stop + 1, stem.start + len(rows) + 1)]
    pass_ = Pass(rows, stem.start, kv_end, outputs, sampling, kv_skip=kv_skip, prefix_rows=len(stem.ids))
    root, *others = yield from sampled(pass_)

    def sample_of(token: int, logprob: float, row: SampledToken) -> SampledToken:
        return SampledToken(
            token, logprob, row.alternatives[: len(named)] + row.alternatives[len(named) + len(firsts) :]
        )

    at_root, later = dict(root.alternatives), (sample_of(row.id, row.logprob, row) for row in others)
    return [
        [next(later) if lead or slot else sample_of(token, at_root[token], root) for slot, token in enumerate(ids)]
        for lead, ids in group
    ]
