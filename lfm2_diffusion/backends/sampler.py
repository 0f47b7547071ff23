"""From logits to tokens, in torch. The native sampler does the common cases itself, and is tested against this."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lfm2_diffusion.backends.passes import Pass, Result, SampledToken, Sampling
from lfm2_diffusion.backends.penalties import penalized


def result_of(pass_: Pass, logits: Tensor) -> Result:
    return sample_tokens(logits, pass_.sampling) if pass_.sampling else logits


def sample_tokens(logits: Tensor, sampling: Sampling) -> list[SampledToken]:
    """`logits` is [rows, vocab_size]."""
    if not len(logits):
        return []
    if sampling.penalties:
        logits = torch.from_numpy(penalized(logits.cpu().numpy(), sampling.penalties)).to(logits.device)
    if entries := [(row, *entry) for row, bias in enumerate(sampling.biases) for entry in bias]:
        *places, changes = (torch.tensor(column, device=logits.device) for column in zip(*entries, strict=True))
        logits = logits.index_put(tuple(places), changes, accumulate=True)
    listed_ids = torch.tensor(sampling.logprob_token_ids, dtype=torch.long, device=logits.device)
    if sampling.constrained:
        logits = torch.full_like(logits, -torch.inf).index_copy(1, listed_ids, logits[:, listed_ids].clamp(min=-1e30))
    if any(sampling.bitmasks):
        logits = logits.masked_fill(_ruled_out(sampling.bitmasks, logits.shape[1]).to(logits.device), -torch.inf)
    logprobs = logits.log_softmax(-1)

    weights = nucleus_weights(logits, sampling) if sampling.temperature else None
    ids = logits.argmax(-1) if weights is None else _draw(weights, sampling)
    if sampling.draft_ids:
        drafts = _or_chosen(sampling.draft_ids, ids)[:, None]
        stands = (logits.gather(1, drafts) - logits.amax(-1, keepdim=True)).exp() >= sampling.tolerance
        if weights is not None:
            stands &= weights.gather(1, drafts) > 0
        ids = torch.where(stands[:, 0], drafts[:, 0], ids)
    if sampling.scored_ids:
        ids = _or_chosen(sampling.scored_ids, ids)
    likeliest = logits.topk(min(sampling.top_logprobs, logits.shape[1])).indices
    columns = torch.cat([ids[:, None], listed_ids.expand(len(logits), -1), likeliest], dim=1)
    entropies = torch.special.entr(logprobs.exp()).sum(-1).tolist() if sampling.entropy else [None] * len(logits)
    rows = zip(columns.tolist(), logprobs.gather(1, columns).tolist(), entropies, strict=True)
    return [
        SampledToken(row[0], values[0], tuple(zip(row[1:], values[1:], strict=True)), entropy)
        for row, values, entropy in rows
    ]


def _or_chosen(ids: Sequence[int | None], chosen: Tensor) -> Tensor:
    known = chosen.new_tensor([-1 if token is None else token for token in ids])
    return torch.where(known < 0, chosen, known)


def _ruled_out(bitmasks: Sequence[bytes | None], vocab_size: int) -> Tensor:
    rows = [np.frombuffer(bits or b"\xff" * vocab_size, np.uint8) for bits in bitmasks]
    return torch.from_numpy(np.stack([np.unpackbits(row, count=vocab_size, bitorder="little") == 0 for row in rows]))


def nucleus_weights(logits: Tensor, sampling: Sampling) -> Tensor:
    """Tempered, with 1 for the likeliest and 0 for what `top_k`, `min_p` and `top_p` rule out. Ties at an edge stay."""
    weights = ((logits - logits.amax(-1, keepdim=True)).double() / sampling.temperature).exp()
    if 0 < sampling.top_k < logits.shape[1]:
        weights = weights * (weights >= weights.topk(sampling.top_k).values[:, -1:])
    weights = weights * (weights >= sampling.min_p)
    if sampling.top_p < 1:
        falling = weights.sort(descending=True).values
        mass = falling.cumsum(-1)
        last = (mass < sampling.top_p * mass[:, -1:]).sum(-1, keepdim=True)
        weights = weights * (weights >= falling.gather(1, last))
    return weights


def _draw(weights: Tensor, sampling: Sampling) -> Tensor:
    """Cuts each row's cumulative distribution, in the order of ids, at its uniform."""
    mass = weights.cumsum(-1)
    return (mass <= mass.new_tensor(sampling.uniforms)[:, None] * mass[:, -1:]).sum(-1)
