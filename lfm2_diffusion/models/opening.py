"""From a model's name to its files, and from its config to the family that reads them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import AliasChoices, BaseModel, Field

from lfm2_diffusion.errors import LoadError
from lfm2_diffusion.models import hub, lora
from lfm2_diffusion.models.checkpoint import read_config
from lfm2_diffusion.models.model import Family, Model, Use
from lfm2_diffusion.models.presets import DEFAULT, FALLBACK, PRESETS, Preset, family_of
from lfm2_diffusion.models.source import Source

# Given a model's name and about how many parameters it has, raises `LoadError` if it is not worth fetching.
Weigh = Callable[[str, float], None]


class _Kind(BaseModel):
    model_type: str
    dtype: str | None = Field(default=None, validation_alias=AliasChoices("dtype", "torch_dtype"))


def open_model(
    model: str, downloading: Callable[[float], None], use: Use = "answers", weigh: Weigh = lambda *_: None
) -> Model:
    """`model` is a preset, a folder or a Hub id."""
    finder = _Finder(downloading, use, weigh)
    source, family = finder.find(model)
    if family is None:
        config = lora.LoraConfig.of(source.folder)
        if not (base := config.base_model_name_or_path):
            raise LoadError(f"The adapter names no base: put base_model_name_or_path in its {lora.CONFIG}.")
        beside = source.folder.parent / base
        try:
            found, family = finder.find(str(beside.absolute()) if beside.is_dir() else base, config.revision)
        except LoadError as error:
            raise LoadError(f"The adapter's base, {base}, cannot be used. {error}") from error
        if family is None or found.tuning:
            raise LoadError(f"The adapter's base, {base}, has an adapter too: {lora.MEND}.")
        source = replace(source, folder=found.folder)
    return family.read(source)


@dataclass(frozen=True)
class _Finder:
    downloading: Callable[[float], None]
    use: Use
    weigh: Weigh

    def find(self, model: str, revision: str | None = None) -> tuple[Source, Family | None]:
        """No family for an adapter alone."""
        path = Path(model).expanduser()
        has_config = any((path / name).exists() for name in hub.CONFIGS)
        if (has_config and model not in (DEFAULT, FALLBACK)) or (model not in PRESETS and path.exists()):
            folder = path if path.is_dir() else path.parent
            name, family = folder.resolve().name, None
        elif model.startswith(("/", ".", "~")):
            raise LoadError(f"The model folder {path.name!r} does not exist: check the path in LFM2_MODEL or --model.")
        else:
            repo = model.removeprefix("https://huggingface.co/").rstrip("/")
            presets = (preset for key, preset in PRESETS.items() if repo.lower() in (key, preset.repo.lower()))
            preset = next(presets, Preset(repo))
            preset = replace(preset, revision=revision or preset.revision)
            folder, name, family = self._fetch(preset), preset.name or preset.repo, preset.family

        tuning = folder if (folder / lora.CONFIG).exists() else None
        is_alone = tuning and not any(folder.glob("model*.safetensors"))
        return Source(folder, name, tuning), None if is_alone else family or self._family(folder)

    def _fetch(self, preset: Preset) -> Path:
        """A foreign model, or one that is too large, is refused before its weights are fetched."""
        repo, revision = preset.repo, preset.revision
        if folder := hub.cached(repo, revision, hub.USUAL_FILES):
            files = self._files(preset, folder)
            if files == hub.USUAL_FILES or hub.cached(repo, revision, files):
                return folder
        self.downloading(0.0)
        folder = hub.download(repo, revision, hub.CONFIGS, lambda _: None)
        files = self._files(preset, folder)
        if (folder / "config.json").exists():
            width = 4 if read_config(folder / "config.json", _Kind).dtype == "float32" else 2
            self.weigh(repo, hub.weight_bytes(repo, revision) / width)
        return hub.download(repo, revision, files, self.downloading)

    def _files(self, preset: Preset, folder: Path) -> list[str]:
        is_adapter = (folder / lora.CONFIG).exists() and not (folder / "config.json").exists()
        return [*hub.USUAL_FILES, *(() if is_adapter else (preset.family or self._family(folder)).more_files)]

    def _family(self, folder: Path) -> Family:
        kind = read_config(folder / "config.json", _Kind).model_type
        if not (family := family_of(kind)):
            raise LoadError(
                f"A model of type {kind!r} is no diffusion model that we run: choose one from docs/models.md."
            )
        family.vet(folder, self.use)
        return family
