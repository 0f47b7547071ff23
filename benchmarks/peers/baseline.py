"""The baseline: the eager model with smoothed `quantize_dynamic` linears, as a backend under our own decoder."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.ao import quantization

from benchmarks.peers.eager import BlockCache, Eager, embed
from lfm2_diffusion.backends import sampler
from lfm2_diffusion.backends.passes import Pass, Result, Traits
from lfm2_diffusion.engine.timing import random_pass
from lfm2_diffusion.models.model import Checkpoint

CALIBRATION_ROWS = 48


class Smoothed(nn.Module):
    def __init__(self, linear: nn.Linear, input_peaks: Tensor) -> None:
        super().__init__()
        self.multipliers = (linear.weight.abs().amax(0) / input_peaks).sqrt()
        linear.weight = nn.Parameter(linear.weight / self.multipliers)
        with warnings.catch_warnings(action="ignore"):  # it is deprecated
            per_channel = {nn.Linear: quantization.per_channel_dynamic_qconfig}
            [self.linear] = quantization.quantize_dynamic(nn.Sequential(linear), per_channel, inplace=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear(x * self.multipliers)


class Baseline:
    kernel = "quantize_dynamic"
    traits = Traits(ridge_rows=1.0, bytes_per_position=0)  # it is timed on one answer at a time

    def __init__(self, checkpoint: Checkpoint, quantized: bool = True) -> None:
        self._model = Eager(checkpoint)
        self._table = checkpoint.weights.tensor(checkpoint.network.embedding)
        self._banned = torch.tensor(checkpoint.config.suppress_tokens)
        if quantized:
            _quantize(self._model, embed(checkpoint, random_pass(CALIBRATION_ROWS, checkpoint.config.vocab_size).ids))

    def new_cache(self, positions: int) -> BlockCache:
        return BlockCache()

    @torch.inference_mode()
    def logits(self, cache: BlockCache, pass_: Pass) -> Tensor:
        cache.start = pass_.start
        logits = self._model(self._table[list(pass_.ids)].float(), torch.tensor(pass_.outputs), cache)
        return logits.index_fill_(1, self._banned, -torch.inf)

    def drop_cache(self, cache: BlockCache) -> None:
        pass

    def run(self, batch: Sequence[tuple[BlockCache, Pass]]) -> list[Result]:
        return [sampler.result_of(pass_, self.logits(cache, pass_)) for cache, pass_ in batch]


@torch.no_grad()
def _quantize(model: Eager, x: Tensor) -> None:
    linears = {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    peaks: dict[nn.Module, Tensor] = {}
    hooks = [
        linear.register_forward_pre_hook(lambda module, inputs: peaks.update({module: inputs[0].abs().amax(0)}))
        for linear in linears.values()
    ]
    model(x, torch.arange(len(x)))
    for hook in hooks:
        hook.remove()
    for name in list(linears):
        linear = linears.pop(name)
        model.set_submodule(name, Smoothed(linear, peaks.pop(linear)))
