"""The models that have a short name, and the families by their config's `model_type`."""

from dataclasses import dataclass
from pathlib import Path

from lfm2_diffusion.models import causal, lfm2, modernbert, nemotron, open_diffusion
from lfm2_diffusion.models.model import Architecture

DEFAULT, FALLBACK = "lfm2", "smol"

FAMILIES = {
    "lfm2": lfm2.FAMILY,
    "modernbert": modernbert.FAMILY,
    "nemotron_labs_diffusion": nemotron.FAMILY,
    **causal.FAMILIES,
    **open_diffusion.FAMILIES,
}
GEMMA = "diffusion_gemma"
MODEL_TYPES = (*FAMILIES, GEMMA)


def family_of(model_type: str) -> Architecture | None:
    if model_type == GEMMA:
        from lfm2_diffusion.models import gemma  # its decoder needs torch

        return gemma.FAMILY
    return FAMILIES.get(model_type)


@dataclass(frozen=True)
class Preset:
    repo: str
    size: str = ""  # in parameters
    licence: str = "Apache-2.0"
    modes: tuple[str, ...] = ("diffusion",)
    has_run: bool = False  # with its real weights, in our hands
    revision: str | None = None
    name: str | None = None  # as the server reports it; the repository's by default
    conversion: Path | None = None  # a denoiser that comes with this package

    @property
    def alias(self) -> str | None:
        """Its repository's id means it too, unless our adapter changes that model."""
        return None if self.conversion and "ar" not in self.modes else self.repo.lower()


PRESETS = {
    "lfm2": Preset(lfm2.REPO, "0.35B", "LFM Open License v1.0"),
    "smol": Preset(
        "HuggingFaceTB/SmolLM2-360M-Instruct",
        "0.36B",
        modes=("diffusion", "ar", "speculative"),
        has_run=True,
        revision="a10cc1512eabd3dde888204e902eca88bddb4951",
        name="SmolLM2-360M-Instruct+diffusion-adapter",
        conversion=Path(__file__).with_name("smol_adapter"),
    ),
    "smol-1.7b": Preset(
        "HuggingFaceTB/SmolLM2-1.7B-Instruct",
        "1.7B",
        modes=("ar", "speculative"),
        has_run=True,
        revision="31b70e2e869a7173562077fd711b654946d38674",
    ),
    "bert": Preset(
        "answerdotai/ModernBERT-large",
        "0.40B",
        has_run=True,
        revision="45bb4654a4d5aaff24dd11d4781fa46d39bf8c13",
        name="ModernBERT-large+diffusion-adapter",
        conversion=Path(__file__).with_name("bert_adapter"),
    ),
    "mdlm": Preset("dllm-hub/Qwen3-0.6B-diffusion-mdlm-v0.1", "0.6B"),
    "bd3lm": Preset("dllm-hub/Qwen3-0.6B-diffusion-bd3lm-v0.1", "0.6B"),
    "coder": Preset("dllm-hub/Qwen2.5-Coder-0.5B-Instruct-diffusion-mdlm-v0.1", "0.5B"),
    "fast-dllm": Preset("Efficient-Large-Model/Fast_dLLM_v2_1.5B", "1.5B"),
    "sdar": Preset("JetLM/SDAR-1.7B-Chat", "2.0B"),
    "dream": Preset("Dream-org/Dream-v0-Instruct-7B", "7.6B"),
    "llada": Preset("GSAI-ML/LLaDA-8B-Instruct", "8.0B", "MIT"),
}
