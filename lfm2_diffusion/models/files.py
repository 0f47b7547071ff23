"""A checkpoint's files. Each way for them to be wrong becomes one sentence."""

import json
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError, safe_open

from lfm2_diffusion.errors import LoadError
from lfm2_diffusion.models.safetensors_map import map_arrays

if TYPE_CHECKING:
    from torch import Tensor

Config = TypeVar("Config", bound=BaseModel)
FLOAT_TYPES = ("F32", "BF16", "F16")
DERIVED = "rotary_emb.inv_freq"  # older files store it, but `transformers` too takes it from the config


class _ShardIndex(BaseModel):
    weight_map: dict[str, str]


def read_config(path: Path, schema: type[Config]) -> Config:
    try:
        return schema.model_validate(json.loads(path.read_bytes()))
    except OSError as error:
        raise LoadError(f"The model's {path.name} cannot be read ({error.strerror}): fetch that file again.") from error
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"])) or "its top level"
        raise LoadError(
            f"The model's {path.name} is not one that we can run ({where}: {problem['msg']}): choose another model."
        ) from error
    except ValueError as error:
        raise LoadError(f"The model's {path.name} is cut short or is not JSON: fetch that file again.") from error


def weight_files(folder: Path) -> list[str]:
    """The names of those that a model needs, whether or not they are there."""
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists() or not index.exists():
        return [single.name]
    return sorted({Path(shard).name for shard in read_config(index, _ShardIndex).weight_map.values()})


class TensorFiles:
    """The tensors of one or more safetensors files."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths = paths
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._path_of: dict[str, Path] = {}
        self._mapped = cache(map_arrays)
        for path in paths:
            if not path.is_file():
                raise LoadError(f"The model has no {path.name}: fetch that file, as other formats are not read.")
            try:
                self._list(path)
            except (SafetensorError, OSError) as error:
                raise LoadError(
                    f"{path.name} is cut short, damaged or only a Git LFS pointer: delete it and fetch it again."
                ) from error

    @classmethod
    def in_folder(cls, folder: Path) -> "TensorFiles":
        return cls([folder / name for name in weight_files(folder)])

    def _list(self, path: Path) -> None:
        with safe_open(path, "np") as file:
            for name in file.offset_keys():
                if name.endswith(DERIVED):
                    continue
                stored = file.get_slice(name)
                if stored.get_dtype() not in FLOAT_TYPES:
                    raise LoadError(f"{name} is stored as {stored.get_dtype()}: use the model's unquantised weights.")
                self.shapes[name], self._path_of[name] = tuple(stored.get_shape()), path

    def expect(self, shapes: Mapping[str, tuple[int, ...]], mend: str) -> None:
        for name, shape in shapes.items():
            if name not in self.shapes:
                raise LoadError(f"The tensor {name} is missing: {mend}.")
            if self.shapes[name] != shape:
                raise LoadError(f"The tensor {name} is {list(self.shapes[name])}, not {list(shape)}: {mend}.")
        if extra := sorted(self.shapes.keys() - shapes.keys()):
            raise LoadError(f"The tensor {extra[0]} has no place in the network: {mend}.")

    def tensor(self, name: str) -> "Tensor":
        """Each tensor gets a mapping of its own, so its pages leave memory when it is dropped."""
        with safe_open(self._path_of[name], "pt") as file:
            tensor: Tensor = file.get_tensor(name)
            return tensor

    def array(self, name: str) -> NDArray[Any]:
        return self._mapped(self._path_of[name])[0][name]
