"""Many passes in float32 with one matrix in memory at a time: all their rows go through each operation together."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lfm2_diffusion.backends.network import Linear
from lfm2_diffusion.backends.torch_operations import Rows, TorchCache, TorchOperations
from lfm2_diffusion.models.model import Checkpoint
from lfm2_diffusion.quantization.samples import Sample

# Shown each linear once: its float32 matrix, and its input [rows of all passes, inputs].
Observer = Callable[[Linear, Tensor, Tensor], None]


def float_logits(checkpoint: Checkpoint, samples: Sequence[Sample], observe: Observer | None = None) -> list[Tensor]:
    """The logits of each pass of each sample, in order."""
    network, weights = checkpoint.network, checkpoint.weights
    cpu, batch = torch.device("cpu"), []
    for sample in samples:
        cache = TorchCache(network, max(max(pass_.kv_end) for pass_ in sample), torch.float32, cpu)
        batch += [(cache, Rows.of(pass_, cpu)) for pass_ in sample]
    use_lora = torch.cat([rows.table[1] for _, rows in batch]).bool()

    def product(x: Tensor, linear: Linear) -> Tensor:
        matrix = weights.matrix(linear, torch.float32)
        if observe:
            observe(linear, matrix, x)
        y = (x[operations.outputs] if linear is network.lm_head else x) @ matrix.T
        if weights.adapts(linear):
            up, down = weights.low_rank(linear)
            y[use_lora] += x[use_lora] @ down.T @ up.T
        return y

    vectors = {name: weights.tensor(name).to(torch.float32, copy=True) for name in network.vectors}
    operations = _EveryRow(vectors, product, {}, batch)
    with torch.no_grad():
        logits = network.forward(operations, weights.tensor(network.embedding)[operations.ids].float())
    logits[:, list(checkpoint.config.suppress_tokens)] = -torch.inf
    return list(logits.split([len(rows.outputs) for _, rows in batch]))


class _EveryRow(TorchOperations):
    def narrow(self, residual: Tensor, x: Tensor, margin: int) -> tuple[Tensor, Tensor]:
        return residual, x  # the observer is shown every row
