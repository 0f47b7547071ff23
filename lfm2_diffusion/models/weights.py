"""A network's weights, read from the checkpoint when asked for. Only what gives tensors needs torch."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from lfm2_diffusion.backends.network import Linear
from lfm2_diffusion.models.files import TensorFiles
from lfm2_diffusion.models.lora import Lora

if TYPE_CHECKING:
    import torch
    from torch import Tensor


@dataclass(frozen=True)
class CheckpointWeights:
    files: TensorFiles
    lora: Lora | None = None  # unmerged, so that each row takes it or leaves it
    merged_lora: Lora | None = None  # part of the model, so it is merged in
    merges_lora: bool = False  # every row takes `lora`, so that is merged in too

    def tensor(self, name: str) -> "Tensor":
        return self.files.tensor(name)

    def array(self, name: str) -> NDArray[Any]:
        return self.files.array(name)

    def matrix(self, linear: Linear, dtype: "torch.dtype") -> "Tensor":
        import torch

        stacked = torch.empty(linear.outputs, linear.inputs, dtype=dtype)
        for part, rows in zip(linear.parts, stacked.split(list(linear.parts.values())), strict=True):
            stored = self.tensor(part)
            for lora in (self.merged_lora, self.merges_lora and self.lora):
                if lora and part in lora.scales:
                    stored = stored.float().addmm(*lora.factors(part))
            rows.copy_(stored[: len(rows)])
        return stacked

    def adapts(self, linear: Linear) -> bool:
        return bool(self.lora and not self.merges_lora and self.lora.scales.keys() & linear.parts)

    def low_rank(self, linear: Linear) -> tuple["Tensor", "Tensor"]:
        import torch

        assert self.lora is not None
        ups, downs = [], []
        for part, outputs in linear.parts.items():
            none = torch.zeros(outputs, 0), torch.zeros(0, linear.inputs)
            up, down = self.lora.factors(part) if part in self.lora.scales else none
            ups.append(up[:outputs])
            downs.append(down)
        return torch.block_diag(*ups), torch.cat(downs)
