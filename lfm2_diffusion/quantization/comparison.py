"""Measures how closely a backend follows float32, pass by pass on the same inputs."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from lfm2_diffusion.backends.backend import Backend
from lfm2_diffusion.backends.passes import Pass
from lfm2_diffusion.quantization.fidelity import Agreement, Fidelity
from lfm2_diffusion.quantization.samples import Sample

SURE = 0.5


class Comparison:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._causal: list[Tensor] = []
        self._denoising: list[Tensor] = []

    def add(self, samples: Sequence[Sample], float_logits: Iterable[Tensor]) -> None:
        references = iter(float_logits)
        for sample in samples:
            cache = self._backend.new_cache(max(max(pass_.kv_end) for pass_ in sample))
            for pass_ in sample:
                found = logits_of(self._backend, cache, pass_)
                (self._causal if pass_.prefix_rows else self._denoising).append(compare(next(references), found))
            self._backend.drop_cache(cache)

    def result(self) -> Fidelity:
        return Fidelity(causal=sum_up(self._causal), denoising=sum_up(self._denoising))


def logits_of(backend: Backend, cache: object, pass_: Pass) -> Tensor:
    [logits] = backend.run([(cache, replace(pass_, sampling=None))])
    return torch.as_tensor(logits).cpu()


def compare(reference: Tensor, logits: Tensor) -> Tensor:
    """For each row: whether the top tokens agree, the KL, and whether the reference is sure."""
    expected, found = reference.log_softmax(-1), logits.log_softmax(-1)
    kl = torch.where(expected.isneginf(), 0, expected.exp() * (expected - found)).sum(-1)
    return torch.stack([expected.argmax(-1) == found.argmax(-1), kl, expected.amax(-1).exp() >= SURE], dim=1)


def sum_up(parts: list[Tensor]) -> Agreement | None:
    if not parts:
        return None
    same, kl, sure = torch.cat(parts).double().T
    return Agreement(
        positions=len(same),
        same_top_token=round(float(same.mean()), 4),
        mean_kl=round(float(kl.mean()), 5),
        sure_positions=int(sure.sum()),
        same_when_sure=round(float(same[sure > 0].mean()), 4) if sure.any() else None,
    )
