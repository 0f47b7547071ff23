"""What the answers depend on beside their rows. Each line of the output records it, so that no file mixes two sets."""

import hashlib
import json
from pathlib import Path
from typing import Any

from lfm2_diffusion.cli import REQUEST_OPTIONS
from lfm2_diffusion.cli.batch.defaults import Defaults
from lfm2_diffusion.cli.batch.output import checksum
from lfm2_diffusion.cli.options import SHAPE_FLAGS
from lfm2_diffusion.engine.engine import Engine
from lfm2_diffusion.errors import RequestError
from lfm2_diffusion.settings import Settings, flag_name

MODEL_FLAGS = {"model", "backend"}


def answering_flags(settings: Settings, defaults: Defaults) -> dict[str, Any]:
    """Those that were given. Text that may be long is recorded by its checksum."""
    options = defaults.options.model_dump(mode="json", exclude_unset=True)
    spec = options.get("structured_outputs", {})
    given = {"mode": settings.mode} | {name: options.get(name) for name in REQUEST_OPTIONS}
    texts = {"system": defaults.system} | {flag: spec.get(name) for name, flag in SHAPE_FLAGS.items()}
    asked = defaults.extraction.model_dump(mode="json") if defaults.extraction else {}
    labels, labelled = defaults.guide or ((), ())
    examples = asked.get("examples", []) + [example.model_dump() for example in labelled]
    texts |= {"fields": asked.get("fields"), "examples": examples or None}
    texts["labels"] = {label.name: label.description for label in labels if label.description} or None
    given["locale"] = asked.get("locale")
    given |= {name: checksum(text) for name, text in texts.items() if text is not None}
    return {name: value for name, value in given.items() if value is not None}


def model_flags(settings: Settings, engine: Engine) -> dict[str, Any]:
    """Of the model that loaded, which may be a fallback. Folders can share a name, so their weights count too."""
    name, path = engine.config.name, Path(settings.model or "").expanduser()
    folder = path.parent if path.is_file() else path
    if settings.model and (weights := sorted(folder.glob("*.safetensors"))):
        name += f"@{checksum([_digest(file) for file in weights])}"
    return {"model": name, "backend": engine.backend_name}


def refuse_other_flags(target: Path, recorded: dict[str, Any], flags: dict[str, Any]) -> None:
    """The model's flags are compared only if `flags` has them, as it does once the model has loaded."""
    names = sorted(recorded.keys() - MODEL_FLAGS | flags.keys()) if recorded else []
    if changes := [
        f"{flag_name(name)} was {_shown(recorded.get(name))} and is now {_shown(flags.get(name))}"
        for name in names
        if recorded.get(name) != flags.get(name)
    ]:
        mend = "give the same flags, or name another file"
        raise RequestError("", f"{target.name} was begun with other flags ({'; '.join(changes)}): {mend}.")


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _shown(value: object) -> str:
    return "not given" if value is None else json.dumps(value)
