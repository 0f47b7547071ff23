"""How large a step and a round of training are, and whether they fit in memory."""

from dataclasses import dataclass

import torch

from lfm2_diffusion.backends.budget import memory_budget
from lfm2_diffusion.backends.network import Network
from lfm2_diffusion.errors import LoadError
from lfm2_diffusion.training.operations import matrix_type

FLOAT_BYTES = 4
ENGINE_WEIGHT_BYTES = {"int8": 1, "float": 4, "cuda": 2}
OTHER_BYTES = 1 << 30  # torch, the adapter, the optimiser and the loss
AMPLE_GPU_BYTES = 32 << 30  # with less free, the batch shrinks in proportion


@dataclass(frozen=True)
class Resources:
    backend: str
    device: torch.device
    step_rows: int
    max_answers: int  # that the engine writes at once
    kv_bytes: int  # for those, and as much again for the chats of a round

    @classmethod
    def of(cls, backend: str) -> "Resources":
        if backend == "cuda":
            share = min(torch.cuda.mem_get_info()[0] / AMPLE_GPU_BYTES, 1)
            return cls(
                backend,
                torch.device("cuda"),
                max(int(1024 * share), 160),
                max(int(128 * share), 8),
                int((4 << 30) * share),
            )
        return cls(backend, torch.device("cpu"), step_rows=160, max_answers=32, kv_bytes=400 << 20)

    def round_tokens(self, network: Network) -> int:
        return self.kv_bytes // (network.cached_per_position * FLOAT_BYTES)

    def check(self, name: str, parameters: float, activations_per_row: int = 0) -> None:
        """Raises `LoadError`. The engine and the trainer each hold the weights."""
        weight_bytes = ENGINE_WEIGHT_BYTES[self.backend] + matrix_type(self.device).itemsize
        needed = parameters * weight_bytes + activations_per_row * self.step_rows + 2 * self.kv_bytes + OTHER_BYTES
        memory = torch.cuda.mem_get_info()[1] if self.backend == "cuda" else memory_budget()
        if needed > memory:
            raise LoadError(
                f"Converting {name} needs about {needed / 1e9:.1f} GB of memory, and there are {memory / 1e9:.1f} GB: "
                "choose a smaller model, or a larger machine."
            )

    def check_network(self, name: str, network: Network) -> None:
        parameters = sum(linear.inputs * linear.outputs for linear in network.linears)
        kept = sum(2 * (linear.inputs + linear.outputs) for linear in network.linears if linear is not network.lm_head)
        self.check(name, parameters, kept * FLOAT_BYTES)
