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
    """Collects, for each output position: whether the top tokens agree, the KL, and whether float32 is sure."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._causal: list[Tensor] = []
        self._denoising: list[Tensor] = []

    def add(self, samples: Sequence[Sample], float_logits: Iterable[Tensor]) -> None:
        references = iter(float_logits)
        for sample in samples:
            cache = self._backend.new_cache(max(max(pass_.sees) for pass_ in sample))
            for pass_ in sample:
                expected = next(references).log_softmax(-1)
                found = self._logits(cache, pass_).log_softmax(-1)
                kl = torch.where(expected.isneginf(), 0, expected.exp() * (expected - found)).sum(-1)
                same, sure = expected.argmax(-1) == found.argmax(-1), expected.amax(-1).exp() >= SURE
                (self._causal if pass_.prefix_rows else self._denoising).append(torch.stack([same, kl, sure], dim=1))
            self._backend.drop_cache(cache)

    def _logits(self, cache: object, pass_: Pass) -> Tensor:
        [logits] = self._backend.run([(cache, replace(pass_, sampling=None))])
        return torch.as_tensor(logits).cpu()

    def result(self) -> Fidelity:
        return Fidelity(causal=_sum_up(self._causal) if self._causal else None, denoising=_sum_up(self._denoising))


def _sum_up(parts: list[Tensor]) -> Agreement:
    same, kl, sure = torch.cat(parts).double().T
    return Agreement(
        positions=len(same),
        same_top_token=round(float(same.mean()), 4),
        mean_kl=round(float(kl.mean()), 5),
        sure_positions=int(sure.sum()),
        same_when_sure=round(float(same[sure > 0].mean()), 4) if sure.any() else None,
    )
