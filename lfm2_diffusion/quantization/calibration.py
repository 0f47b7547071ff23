"""Calibrates and quantises a model in one float32 sweep, and gives the float32 logits to check the result against."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lfm2_diffusion.backends.backend import Backend
from lfm2_diffusion.backends.int8.layout import Int8Weights
from lfm2_diffusion.backends.network import Linear
from lfm2_diffusion.errors import LoadError
from lfm2_diffusion.models.model import Checkpoint
from lfm2_diffusion.quantization.comparison import Comparison
from lfm2_diffusion.quantization.fidelity import Fidelity
from lfm2_diffusion.quantization.float_sweep import float_logits
from lfm2_diffusion.quantization.quantize import quantize, quantize_adapter
from lfm2_diffusion.quantization.samples import Sample, read_chats, sample

CHATS_PER_SWEEP = 8  # in a full check; bounds the logits held


@dataclass(frozen=True)
class Calibration:
    weights: Int8Weights
    held_out: list[Sample]
    held_out_logits: list[Tensor]

    def check(self, backend: Backend) -> Fidelity:
        comparison = Comparison(backend)
        comparison.add(self.held_out, self.held_out_logits)
        return comparison.result()


def calibrate(
    checkpoint: Checkpoint, chat_count: int, report: Callable[[float], None], base: Int8Weights | None = None
) -> Calibration:
    """With the weights of a `base`, only the adapters are left to round."""
    chats = read_chats()
    held_out = [sample(checkpoint, chat) for chat in chats.held_out[: max(chat_count // 3, 1)]]
    if base:
        adapters = {
            linear.name: quantize_adapter(*checkpoint.weights.low_rank(linear), base.matrices[linear.name], linear)
            for linear in filter(checkpoint.weights.adapts, checkpoint.network.linears)
        }
        return Calibration(Int8Weights(base.matrices, adapters), held_out, float_logits(checkpoint, held_out))
    seen = [sample(checkpoint, chat, outputs=False) for chat in chats.calibration[:chat_count]]
    positions = torch.tensor([pass_.start + row for one in seen for pass_ in one for row in range(len(pass_.ids))])
    # A sequence's first token has huge activations of its own kind, which would spoil the scales for all others.
    usual, first = positions.nonzero()[:, 0], (positions == 0).nonzero()[:, 0]

    quantized = Int8Weights({}, {})
    work = {linear: linear.inputs * linear.outputs for linear in checkpoint.network.linears}
    total = sum(work.values())

    def observe(linear: Linear, matrix: Tensor, x: Tensor) -> None:
        rounded = quantized.matrices[linear.name] = quantize(matrix, x[usual], x[first], linear)
        if not np.isfinite(rounded.scales).all():
            raise LoadError(f"The weights up to {linear.name} give numbers that are not finite: fetch them again.")
        if checkpoint.weights.adapts(linear):
            quantized.adapters[linear.name] = quantize_adapter(*checkpoint.weights.low_rank(linear), rounded, linear)
        del work[linear]
        report(1 - sum(work.values()) / total)

    logits = float_logits(checkpoint, seen + held_out, observe)
    return Calibration(quantized, held_out, logits[sum(map(len, seen)) :])


def full_check(checkpoint: Checkpoint, backend: Backend, report: Callable[[float], None]) -> Fidelity:
    """On every held-out chat."""
    chats = read_chats().held_out
    comparison = Comparison(backend)
    for start in range(0, len(chats), CHATS_PER_SWEEP):
        report(start / len(chats))
        samples = [sample(checkpoint, chat) for chat in chats[start : start + CHATS_PER_SWEEP]]
        comparison.add(samples, float_logits(checkpoint, samples))
    return comparison.result()
