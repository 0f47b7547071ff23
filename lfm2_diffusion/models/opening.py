"""From a model's name to its files, and from its config to the family that reads them."""

import fnmatch
import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import AliasChoices, BaseModel, Field

from lfm2_diffusion.errors import LoadError
from lfm2_diffusion.models import hub, lora, qwen_tokenizer
from lfm2_diffusion.models.files import read_config, weight_files
from lfm2_diffusion.models.model import Architecture, Model, Use
from lfm2_diffusion.models.presets import DEFAULT, FALLBACK, PRESETS, Preset, family_of
from lfm2_diffusion.models.source import Source

# Given a model's name and about how many parameters it has, raises `LoadError` if it is not worth fetching.
Weigh = Callable[[str, float], None]
WEIGHTS = "model*.safetensors"

logger = logging.getLogger(__name__)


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
        if family is None or found.merged_lora:
            raise LoadError(f"The adapter's base, {base}, has an adapter too: {lora.MEND}.")
        source = replace(source, folder=found.folder)
    return family.read(source)


@dataclass(frozen=True)
class _Finder:
    downloading: Callable[[float], None]
    use: Use
    weigh: Weigh

    def find(self, model: str, revision: str | None = None) -> tuple[Source, Architecture | None]:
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

        merged_lora = folder if (folder / lora.CONFIG).exists() else None
        is_alone = merged_lora and not any(folder.glob(WEIGHTS))
        return Source(folder, name, merged_lora), None if is_alone else family or self._family(folder)

    def _fetch(self, preset: Preset) -> Path:
        """A foreign model, or one that is too large, is refused before its weights are fetched.

        Only the repository's listing tells whether a cached model is whole. One that could run stays at its commit.
        """
        repo = preset.repo
        folder = hub.cached(repo, preset.revision)
        if not (folder and _could_run(folder)):
            self.downloading(0.0)
            folder = hub.download(repo, preset.revision, hub.CONFIGS, lambda _: None)
        try:
            sizes = hub.listing(repo, folder.name)
        except hub.Unavailable as error:
            if not _could_run(folder):
                raise
            logger.warning("%s, so its cached files are used, though they may not be all of it.", error.cause)
            return folder

        if _missing(folder, sizes, hub.CONFIGS):
            hub.download(repo, folder.name, hub.CONFIGS, lambda _: None)
        files = self._files(preset, folder)
        if not (missing := _missing(folder, sizes, files)):
            return folder
        self.downloading(0.0)
        if fnmatch.filter(missing, WEIGHTS) and (folder / "config.json").exists():
            width = 4 if read_config(folder / "config.json", _Kind).dtype == "float32" else 2
            self.weigh(repo, sum(sizes[name] for name in fnmatch.filter(sizes, WEIGHTS)) / width)
        try:
            return hub.download(repo, folder.name, [*files, *hub.LICENCES], self.downloading)
        except hub.Unavailable as error:
            lacking = next(iter(_missing(folder, sizes, files)), "licence")
            raise hub.Unavailable(f"{error.cause}, and the cache lacks its {lacking}", error.mend) from error

    def _files(self, preset: Preset, folder: Path) -> list[str]:
        is_adapter = (folder / lora.CONFIG).exists() and not (folder / "config.json").exists()
        return [*hub.USUAL_FILES, *(() if is_adapter else (preset.family or self._family(folder)).more_files)]

    def _family(self, folder: Path) -> Architecture:
        kind = read_config(folder / "config.json", _Kind).model_type
        if not (family := family_of(kind)):
            raise LoadError(
                f"A model of type {kind!r} is no diffusion model that we run: choose one from docs/models.md."
            )
        family.vet(folder, self.use)
        return family


def _missing(folder: Path, listed: Collection[str], patterns: list[str]) -> list[str]:
    return [name for pattern in patterns for name in fnmatch.filter(listed, pattern) if not (folder / name).exists()]


def _could_run(folder: Path) -> bool:
    """By its own evidence, which says nothing of files that a model may do without, such as a chat template."""

    def has(*names: str) -> bool:
        return all((folder / name).exists() for name in names)

    if not has("config.json"):
        return has(lora.CONFIG, lora.WEIGHTS)
    return has(*weight_files(folder)) and (has("tokenizer.json") or has(*qwen_tokenizer.FILES))
