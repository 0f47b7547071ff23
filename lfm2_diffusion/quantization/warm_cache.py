"""Calibrated int8 weights and fidelity figures on disk, so that a second start only maps and reads them.

The layout suits every kernel and CPU.
"""

import hashlib
import json
import logging
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray
from pydantic import BaseModel
from safetensors import SafetensorError

from lfm2_diffusion.backends.int8.layout import GROUP, PANEL, Int8Adapter, Int8Matrix, Int8Weights
from lfm2_diffusion.models.model import Model
from lfm2_diffusion.models.safetensors_map import TYPES, map_arrays
from lfm2_diffusion.quantization.fidelity import Agreement, Fidelity

FORMAT = 9  # raise it with any change to the quantisation, to what is measured or to these files' contents
ALIGNMENT = 64
HASHED_BYTES = 32 << 20  # a larger file is known by its hash on the Hub, or else by its size and time
LOCK = ".lock"

_TYPE_NAMES = {np.dtype(kind): name for name, kind in TYPES.items()}

logger = logging.getLogger(__name__)


class _Label(BaseModel):
    key: str
    chats: int
    checksum: int
    fidelity: Fidelity


class Figure(BaseModel):
    """What a first start has measured."""

    key: str = ""
    agreement: Agreement | None = None  # of the approximate cache with exact passes
    ridge_rows: float = 0.0


@dataclass(frozen=True)
class Stored:
    weights: Int8Weights
    fidelity: Fidelity


def default_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "lfm2-diffusion"  # noqa: PTH111


class WarmCache:
    """The files for a model in one place. When the model changes there, they are replaced."""

    def __init__(self, folder: Path, model: Model, base: Int8Weights | None = None) -> None:
        """With the weights of a `base`, it keeps only the adapters that were rounded for those."""
        _sweep(folder.expanduser())
        smoothing = base and _checksum({name: one.multipliers for name, one in sorted(base.matrices.items())})
        self._key = _digest([f"{FORMAT} {PANEL} {GROUP} {smoothing}", *map(_identity, model.files)])
        name = re.sub(r"[^\w.+-]+", "--", model.config.name, flags=re.ASCII)[-100:]
        places = sorted({str(path.parent.resolve()) for path in model.files})  # the base's, and its adapters'
        self.path = folder.expanduser() / f"{name}-{_digest(places)[:8]}.safetensors"

    def load(self, chats: int) -> Stored | None:
        """None unless the file is whole, is this model's, and was calibrated on at least `chats` chats."""
        try:
            tensors, metadata = map_arrays(self.path)
            label = _Label.model_validate_json(metadata["label"])
        except (OSError, SafetensorError, KeyError, ValueError):
            return None
        if label.key != self._key or label.chats < chats:
            return None
        if _checksum(tensors) != label.checksum:
            logger.warning("The stored int8 weights are damaged, and will be made again.")
            return None
        weights = Int8Weights({}, {})
        for prefix in dict.fromkeys(name.rpartition("/")[0] for name in tensors):
            kind, _, linear = prefix.partition("/")
            if kind == "matrices":
                weights.matrices[linear] = Int8Matrix(*(tensors[f"{prefix}/{field}"] for field in Int8Matrix._fields))
            else:
                weights.adapters[linear] = Int8Adapter(*(tensors[f"{prefix}/{field}"] for field in Int8Adapter._fields))
        return Stored(weights, label.fidelity)

    def save(self, stored: Stored, chats: int) -> None:
        """Raises `OSError`."""
        tensors = {
            f"{kind}/{linear}/{field}": tensor
            for kind, parts in stored.weights._asdict().items()
            for linear, part in parts.items()
            for field, tensor in part._asdict().items()
        }
        label = _Label(key=self._key, chats=chats, checksum=_checksum(tensors), fidelity=stored.fidelity)
        with _replacing(self.path) as path:
            _write_aligned(path, tensors, {"label": label.model_dump_json()})

    def load_figure(self, name: str, conditions: str) -> Figure | None:
        """None unless it was measured on this model, and under these conditions."""
        try:
            figure = Figure.model_validate_json(self.path.with_suffix(f".{name}.json").read_bytes())
        except (OSError, ValueError):
            return None
        return figure if figure.key == _digest([self._key, conditions]) else None

    def save_figure(self, name: str, conditions: str, figure: Figure) -> None:
        """Raises `OSError`."""
        with _replacing(self.path.with_suffix(f".{name}.json")) as path:
            path.write_text(figure.model_copy(update={"key": _digest([self._key, conditions])}).model_dump_json())


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """Gives a place to write to. The file appears whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.parent / LOCK), tempfile.TemporaryDirectory(suffix=".partial", dir=path.parent) as scratch:
        yield Path(scratch, path.name)
        Path(scratch, path.name).replace(path)


def _sweep(folder: Path) -> None:
    """What a killed start has left. One that is still writing holds the lock."""
    with suppress(OSError):
        if left := [*folder.glob("*.partial")]:
            with FileLock(folder / LOCK, timeout=0):
                for scratch in left:
                    shutil.rmtree(scratch)


def _write_aligned(path: Path, tensors: dict[str, NDArray[Any]], metadata: dict[str, str]) -> None:
    """A safetensors file whose tensors begin on cache lines. The library aligns to 8 bytes, which splits every load."""
    header: dict[str, object] = {"__metadata__": metadata}
    offset = 0
    for name, tensor in tensors.items():  # each is a whole number of cache lines
        span = [offset, offset := offset + tensor.nbytes]
        header[name] = {"dtype": _TYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-(8 + len(text)) % ALIGNMENT)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.writelines(tensor.data for tensor in tensors.values())


def _checksum(tensors: dict[str, NDArray[Any]]) -> int:
    checksum = 0
    for name, tensor in tensors.items():
        checksum = zlib.crc32(tensor.data, zlib.crc32(f"{name} {tensor.dtype} {[*tensor.shape]}".encode(), checksum))
    return checksum


def _identity(path: Path) -> str:
    real, status = path.resolve(), path.stat()
    if status.st_size <= HASHED_BYTES:
        return hashlib.sha256(real.read_bytes()).hexdigest()
    return f"{status.st_size} {real.name if re.fullmatch('[0-9a-f]{64}', real.name) else status.st_mtime_ns}"


def _digest(parts: Iterable[str]) -> str:
    return hashlib.sha256(os.fsencode("\n".join(parts))).hexdigest()
