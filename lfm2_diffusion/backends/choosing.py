"""From logits to tokens, in torch. The native head does the common cases itself, and is tested against this."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lfm2_diffusion.backends.passes import Choice, Pass, Result, Sampling


def result_of(pass_: Pass, logits: Tensor) -> Result:
    return choose(logits, pass_.sampling) if pass_.sampling else logits


def choose(logits: Tensor, sampling: Sampling) -> list[Choice]:
    """`logits` is [rows, vocabulary]."""
    if not len(logits):
        return []
    watched = torch.tensor(sampling.watched_ids, dtype=torch.long, device=logits.device)
    if sampling.constrained:
        logits = torch.full_like(logits, -torch.inf).index_copy(1, watched, logits[:, watched].clamp(min=-1e30))
    if any(sampling.allowed):
        logits = logits.masked_fill(_ruled_out(sampling.allowed, logits.shape[1]).to(logits.device), -torch.inf)
    logprobs = logits.log_softmax(-1)

    ids = _draw(logits, sampling) if sampling.temperature else logits.argmax(-1)
    if sampling.given_ids:
        given = ids.new_tensor([-1 if token is None else token for token in sampling.given_ids])
        share = (logits.gather(1, given.clamp(min=0)[:, None])[:, 0] - logits.amax(-1)).exp()
        ids = torch.where((given < 0) | (share < sampling.tolerance), ids, given)
    likeliest = logits.topk(min(sampling.alternatives, logits.shape[1])).indices
    columns = torch.cat([ids[:, None], watched.expand(len(logits), -1), likeliest], dim=1)
    rows = zip(columns.tolist(), logprobs.gather(1, columns).tolist(), strict=True)
    return [Choice(row[0], values[0], tuple(zip(row[1:], values[1:], strict=True))) for row, values in rows]


def _ruled_out(allowed: Sequence[bytes | None], vocabulary: int) -> Tensor:
    rows = [np.frombuffer(bits or b"\xff" * vocabulary, np.uint8) for bits in allowed]
    return torch.from_numpy(np.stack([np.unpackbits(row, count=vocabulary, bitorder="little") == 0 for row in rows]))


def _draw(logits: Tensor, sampling: Sampling) -> Tensor:
    """Cuts each row's cumulative distribution, in the order of ids, at its uniform."""
    weights = ((logits - logits.amax(-1, keepdim=True)).double() / sampling.temperature).exp()
    if sampling.top_p < 1:
        falling = weights.sort(descending=True).values
        mass = falling.cumsum(-1)
        last = (mass < sampling.top_p * mass[:, -1:]).sum(-1, keepdim=True)
        weights = weights * (weights >= falling.gather(1, last))
    mass = weights.cumsum(-1)
    return (mass <= mass.new_tensor(sampling.uniforms)[:, None] * mass[:, -1:]).sum(-1)
