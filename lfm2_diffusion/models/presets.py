"""From a model's name to its files, and from its config to the code that reads them."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from lfm2_diffusion.errors import LoadError
from lfm2_diffusion.models import gemma, hub, lfm2, llama
from lfm2_diffusion.models.checkpoint import read_config
from lfm2_diffusion.models.model import Family, Model, Use

DEFAULT, FALLBACK = "lfm2", "smol"

# By the config's `model_type`.
FAMILIES = {
    "lfm2": lfm2.FAMILY,
    "nemotron_labs_diffusion": llama.NEMOTRON,
    "diffusion_gemma": gemma.FAMILY,
}


@dataclass(frozen=True)
class Preset:
    repo: str
    revision: str | None = None
    name: str | None = None  # as the server reports it; the repository's by default
    family: Family | None = None  # by default the config decides


PRESETS = {
    "lfm2": Preset(lfm2.REPO),
    "smol": Preset(
        "HuggingFaceTB/SmolLM2-360M-Instruct",
        "a10cc1512eabd3dde888204e902eca88bddb4951",
        "SmolLM2-360M-Instruct+diffusion-adapter",
        llama.SMOL,
    ),
}


class _Kind(BaseModel):
    model_type: str


def open_model(model: str, downloading: Callable[[float], None], use: Use = "answers") -> Model:
    """`model` is a preset, a folder or a Hub id."""
    preset = next((preset for key, preset in PRESETS.items() if model.lower() in (key, preset.repo.lower())), None)
    path = Path(model).expanduser()
    if model not in PRESETS and path.exists():
        folder = path if path.is_dir() else path.parent
        return _family(folder, use).read(folder, folder.resolve().name)
    if model.startswith(("/", ".", "~")):
        raise LoadError(f"The model folder {path.name!r} does not exist: check the path in LFM2_MODEL or --model.")

    preset = preset or Preset(model.removeprefix("https://huggingface.co/").rstrip("/"))
    fetched = hub.cached(preset.repo, preset.revision)
    if fetched is None:
        downloading(0.0)
        if preset.family is None:  # a foreign model is refused before its weights are fetched
            _family(hub.download(preset.repo, preset.revision, hub.CONFIG, lambda _: None), use)
        fetched = hub.download(preset.repo, preset.revision, hub.ALL_FILES, downloading)
    return (preset.family or _family(fetched, use)).read(fetched, preset.name or preset.repo)


def _family(folder: Path, use: Use) -> Family:
    kind = read_config(folder / "config.json", _Kind).model_type
    if kind not in FAMILIES:
        raise LoadError(f"A model of type {kind!r} is no diffusion model that we run: choose one from docs/models.md.")
    FAMILIES[kind].vet(folder, use)
    return FAMILIES[kind]
