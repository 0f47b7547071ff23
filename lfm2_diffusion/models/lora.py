"""A LoRA in PEFT's format. Its tensors say what it adapts, however the config chose them."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ConfigDict

from lfm2_diffusion.backends.network import Network
from lfm2_diffusion.errors import LoadError
from lfm2_diffusion.fields import NullIsDefault
from lfm2_diffusion.models.files import TensorFiles, read_config

if TYPE_CHECKING:
    from torch import Tensor

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
FACTOR = re.compile(r"base_model\.model\.(.+)\.lora_A\.weight")
MEND = "merge it with peft's merge_and_unload, and name the merged model"
# By field, the values with which an adapter is a plain sum on the base as it is. Null and empty ones always are.
PLAIN: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
    **dict.fromkeys(["lora_bias", "fan_in_fan_out", "modules_to_save", "layer_replication"], ()),
    **dict.fromkeys(["trainable_token_indices", "alora_invocation_tokens", "arrow_config", "kasa_config"], ()),
}
VARIANT = "use_"  # how PEFT names the switch of a variant. Of those, we apply only rsLoRA.


class LoraConfig(NullIsDefault):
    model_config = ConfigDict(extra="allow")

    base_model_name_or_path: str = ""
    revision: str | None = None
    lora_alpha: float = 8
    alpha_pattern: dict[re.Pattern[str], float] = {}  # noqa: RUF012
    use_rslora: bool = False

    @classmethod
    def of(cls, folder: Path) -> "LoraConfig":
        config = read_config(folder / CONFIG, cls)
        others: dict[str, Any] = config.model_extra or {}
        for name, value in others.items():
            if value and (name in PLAIN or name.startswith(VARIANT)) and value not in PLAIN.get(name, ()):
                raise LoadError(f"The adapter's {name} is {value!r}, which we cannot apply: {MEND}.")
        return config

    def scale(self, module: str, rank: int) -> float:
        alphas = (
            alpha for key, alpha in self.alpha_pattern.items() if re.fullmatch(rf"(.*\.)?({key.pattern})", module)
        )
        return next(alphas, self.lora_alpha) / float(rank**0.5 if self.use_rslora else rank)


class Lora:
    def __init__(self, folder: Path, network: Network) -> None:
        config = LoraConfig.of(folder)
        self.paths = (folder / CONFIG, folder / WEIGHTS)
        self._files = TensorFiles([folder / WEIGHTS])
        self._stems: dict[str, str] = {}
        self.scales: dict[str, float] = {}  # by the matrix that it adapts
        matrices = {_within(part): part for linear in network.linears for part in linear.parts}
        shapes: dict[str, tuple[int, ...]] = {}
        adaptable = network.shapes
        for name, (rank, *_) in self._files.shapes.items():
            if (match := FACTOR.fullmatch(name)) and (part := matrices.get(_within(f"{match[1]}.weight"))):
                outputs, inputs = adaptable[part]
                stem = self._stems[part] = name.removesuffix("A.weight")
                self.scales[part] = config.scale(match[1], rank)
                shapes |= {name: (rank, inputs), f"{stem}B.weight": (outputs, rank)}
        if foreign := sorted(self._files.shapes.keys() - shapes.keys()):
            raise LoadError(f"The adapter has {foreign[0]}, which we cannot apply: {MEND}.")
        self._files.expect(shapes, "the adapter is not for this base, so check its base_model_name_or_path")

    def factors(self, part: str) -> tuple["Tensor", "Tensor"]:
        """In float32: `up` with its scale, and `down`."""
        up, down = (self._files.tensor(f"{self._stems[part]}{letter}.weight").float() for letter in "BA")
        if not (up.isfinite().all() and down.isfinite().all()):
            raise LoadError(f"The adapter has numbers that are not finite, for {part}: fetch or train it again.")
        return up * self.scales[part], down


def _within(name: str) -> str:
    """From the layer on: the classes of one network differ in what comes before."""
    return re.sub(r"^.*?\b(?=(layers|blocks)\.\d)", "", name)
