"""A safetensors file's tensors as arrays, mapped and not read. The library does that only for torch."""

import json
import mmap
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

TYPES = {
    "F32": np.float32,
    "F16": np.float16,
    "BF16": np.uint16,
    "U8": np.uint8,
    "I32": np.int32,
}  # numpy has no bfloat16


def map_arrays(path: Path) -> tuple[dict[str, NDArray[Any]], dict[str, str]]:
    """In the file's order, with its metadata. Raises `OSError`, `SafetensorError`, and `KeyError` for another type."""
    with safe_open(path, "np") as checked, path.open("rb") as file:
        start = 8 + int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(start - 8))
        data = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), np.uint8)[start:]
        entries = ((name, header[name]) for name in checked.offset_keys())
        arrays = {
            name: data[slice(*entry["data_offsets"])].view(TYPES[entry["dtype"]]).reshape(entry["shape"])
            for name, entry in entries
        }
        return arrays, checked.metadata() or {}
