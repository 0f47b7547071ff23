"""From a model's name to its files, and from its config to the code that reads them."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from lfm2_diffusion.errors import LoadError
from lfm2_diffusion.models import gemma, hub, lfm2, llama
from lfm2_diffusion.models.blueprint import Blueprint, LibraryBlueprint
from lfm2_diffusion.models.checkpoint import read_config

DEFAULT, FALLBACK = "lfm2", "smol"

Reader = Callable[[Path, str], Blueprint | LibraryBlueprint]


@dataclass(frozen=True)
class Preset:
    repo: str
    revision: str | None = None
    name: str | None = None  # as the server reports it; the repository's by default
    reader: Reader | None = None  # by default the config decides


PRESETS = {
    "lfm2": Preset("LiquidAI/LFM2.5-Encoder-350M-Diffusion"),
    "smol": Preset(
        "HuggingFaceTB/SmolLM2-360M-Instruct",
        "a10cc1512eabd3dde888204e902eca88bddb4951",
        "SmolLM2-360M-Instruct+diffusion-adapter",
        llama.read_smol,
    ),
}


class _Kind(BaseModel):
    model_type: str
    architectures: list[str] | None = None


def open_model(
    model: str, downloading: Callable[[float], None], refusal: str | None = None
) -> Blueprint | LibraryBlueprint:
    """`model` is a preset, a folder or a Hub id. With a `refusal`, that is the error for a `LibraryBlueprint`."""
    preset = next((preset for key, preset in PRESETS.items() if model.lower() in (key, preset.repo.lower())), None)
    path = Path(model).expanduser()
    if model not in PRESETS and path.exists():
        folder = path if path.is_dir() else path.parent
        return _reader(folder, refusal)(folder, folder.resolve().name)
    if model.startswith(("/", ".", "~")):
        raise LoadError(f"The model folder {path.name!r} does not exist: check the path in LFM2_MODEL or --model.")

    preset = preset or Preset(model.removeprefix("https://huggingface.co/").rstrip("/"))
    fetched = hub.cached(preset.repo, preset.revision)
    if fetched is None:
        downloading(0.0)
        if preset.reader is None:  # a foreign model is refused before its weights are fetched
            _reader(hub.download(preset.repo, preset.revision, hub.CONFIG, lambda _: None), refusal)
        fetched = hub.download(preset.repo, preset.revision, hub.ALL_FILES, downloading)
    return (preset.reader or _reader(fetched, refusal))(fetched, preset.name or preset.repo)


def _reader(folder: Path, refusal: str | None) -> Reader:
    kind = read_config(folder / "config.json", _Kind)
    if kind.model_type == "nemotron_labs_diffusion":
        return llama.read_nemotron
    if kind.model_type == "diffusion_gemma":
        if refusal:
            raise LoadError(refusal)
        gemma.require_library()
        return gemma.read
    if kind.model_type != "lfm2":
        raise LoadError(
            f"A model of type {kind.model_type!r} is no diffusion model that we run: choose one from docs/models.md."
        )
    # The causal LFM2 has the same type and the same tensors.
    if not any("Bidirectional" in name or "MaskedLM" in name for name in kind.architectures or ()):
        raise LoadError(f"This LFM2 is a causal model, which cannot denoise: use {PRESETS[DEFAULT].repo}.")
    return lfm2.read
