"""From a model's name to its files, and from its config to the family that reads them."""

import fnmatch
import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import AliasChoices, BaseModel, Field

from lfm2_diffusion.errors import LoadError
from lfm2_diffusion.models import conversion, hub, lora, qwen_tokenizer
from lfm2_diffusion.models.files import read_config, weight_files
from lfm2_diffusion.models.model import Architecture, Model, Use
from lfm2_diffusion.models.presets import DEFAULT, FALLBACK, MODEL_TYPES, PRESETS, Preset, family_of
from lfm2_diffusion.models.source import Source

# Given a model's name and about how many parameters it has, raises `LoadError` if it is not worth fetching.
Weigh = Callable[[str, float], None]
WEIGHTS = "model*.safetensors"
PATH_STARTS = ("/", ".", "~")  # no Hub id begins so
BASE_KEY = "base_model_name_or_path"
NO_GGUF = "GGUF files are not read: name the model that this one was made from, which has safetensors."

logger = logging.getLogger(__name__)


class _Kind(BaseModel):
    model_type: str
    dtype: str | None = Field(default=None, validation_alias=AliasChoices("dtype", "torch_dtype"))
    quantization_config: dict[str, object] | None = None


def open_model(
    model: str, downloading: Callable[[float], None], use: Use = "answers", weigh: Weigh = lambda *_: None
) -> Model:
    """`model` is a preset, a folder or a Hub id."""
    source, family = _Finder(downloading, use, weigh).resolve(model)
    return family.read(source)


@dataclass(frozen=True)
class _Finder:
    downloading: Callable[[float], None]
    use: Use
    weigh: Weigh

    def resolve(
        self, model: str, revision: str | None = None, above: tuple[Path, ...] = ()
    ) -> tuple[Source, Architecture]:
        """An adapter is put on its base. `above` has the adapters that have led here."""
        source = self._find(model, revision)
        folder = source.folder
        if any(folder.glob(WEIGHTS)) or not (source.merged_lora or source.conversion == folder):
            return source, (self._for_denoiser if source.conversion else self)._family(folder)
        base, revision = _base_of(source)
        if folder.resolve() in above:
            raise LoadError(f"It leads back to {source.name}: name a model that has weights.")
        if (beside := folder.absolute().parent / base).is_dir():
            place = str(beside)
        elif (place := base).startswith(PATH_STARTS) and not Path(base).expanduser().exists():
            key = f'"base" in its {conversion.FILE}' if source.conversion else f"{BASE_KEY} in its {lora.CONFIG}"
            raise LoadError(f"The adapter's base, {base}, cannot be used. It has moved or is gone: correct {key}.")
        try:
            finder = self._for_denoiser if source.conversion else self
            found, family = finder.resolve(place, revision, (*above, folder.resolve()))
        except LoadError as error:
            raise LoadError(f"The adapter's base, {base}, cannot be used. {error}") from error
        if source.conversion:
            return replace(found, name=source.name, conversion=source.conversion), family
        if found.merged_lora:
            raise LoadError(f"The adapter's base, {base}, has an adapter too: {lora.MEND}.")
        return replace(source, folder=found.folder, conversion=found.conversion), family

    @property
    def _for_denoiser(self) -> "_Finder":
        """It finds only models that take one."""
        return replace(self, use="convert")

    def _find(self, model: str, revision: str | None) -> Source:
        path = Path(model).expanduser()
        has_config = any((path / name).exists() for name in hub.CONFIGS)
        if (has_config and model not in (DEFAULT, FALLBACK)) or (model not in PRESETS and path.exists()):
            folder = path if path.is_dir() else path.parent
            source = Source(folder, folder.resolve().name, origin=str(folder.resolve()))
        elif model.startswith(PATH_STARTS):
            raise LoadError(f"The model folder {path.name!r} does not exist: check the path in LFM2_MODEL or --model.")
        else:
            repo = model.removeprefix("https://huggingface.co/").rstrip("/")
            presets = (preset for key, preset in PRESETS.items() if repo.lower() in (key, preset.alias))
            preset = next(presets, Preset(repo))
            folder = self._fetch(replace(preset, revision=revision or preset.revision))
            if self.use == "convert" and repo.lower() not in PRESETS:  # its repository, without our denoiser
                preset = Preset(preset.repo)
            name = preset.name or preset.repo
            source = Source(folder, name, conversion=preset.conversion, origin=preset.repo, revision=folder.name)
        if (folder / conversion.FILE).exists():
            return replace(source, conversion=folder)
        return replace(source, merged_lora=folder if (folder / lora.CONFIG).exists() else None)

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

        if fnmatch.filter(sizes, "*.gguf") and not fnmatch.filter(sizes, "*.safetensors"):
            raise LoadError(NO_GGUF)
        if _missing(folder, sizes, hub.CONFIGS):
            hub.download(repo, folder.name, hub.CONFIGS, lambda _: None)
        files = self._files(folder)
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

    def _files(self, folder: Path) -> list[str]:
        is_adapter = (folder / lora.CONFIG).exists() and not (folder / "config.json").exists()
        return [*hub.USUAL_FILES, *(() if is_adapter else self._family(folder).more_files)]

    def _family(self, folder: Path) -> Architecture:
        if not (folder / "config.json").exists() and any(folder.glob("*.gguf")):
            raise LoadError(NO_GGUF)
        stated = read_config(folder / "config.json", _Kind)
        if method := (stated.quantization_config or {}).get("quant_method"):
            raise LoadError(
                f"Its weights are quantised with {method} (quantization_config), and only float ones are read: "
                f"name the unquantised model, which for an adapter is {BASE_KEY} in its {lora.CONFIG}."
            )
        if not (family := family_of(kind := stated.model_type)):
            raise LoadError(f"A model of type {kind!r} is none that we run: choose one of {', '.join(MODEL_TYPES)}.")
        if self.use == "convert" and not family.converts:
            raise LoadError(
                f"A model of type {kind!r} cannot be converted: choose a llama, qwen2, qwen3 or modernbert."
            )
        family.vet(folder, self.use)
        return family


def _base_of(adapter: Source) -> tuple[str, str | None]:
    """Its name and revision."""
    if adapter.conversion:
        converted = conversion.Conversion.of(adapter.conversion)
        return converted.base, converted.revision
    config = lora.LoraConfig.of(adapter.folder)
    if not config.base_model_name_or_path:
        raise LoadError(f"The adapter names no base: put {BASE_KEY} in its {lora.CONFIG}.")
    return config.base_model_name_or_path, config.revision


def _missing(folder: Path, listed: Collection[str], patterns: list[str]) -> list[str]:
    return [name for pattern in patterns for name in fnmatch.filter(listed, pattern) if not (folder / name).exists()]


def _could_run(folder: Path) -> bool:
    """By its own evidence, which says nothing of files that a model may do without, such as a chat template."""

    def has(*names: str) -> bool:
        return all((folder / name).exists() for name in names)

    if not has("config.json"):
        return has(lora.CONFIG, lora.WEIGHTS)
    return has(*weight_files(folder)) and (has("tokenizer.json") or has(*qwen_tokenizer.FILES))
