"""The least time that a pass can take on this machine: its bare dot products, or one read of its weights."""

import ctypes
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np

from lfm2_diffusion.backends.network import Attention, Linear, Network, ShortConv
from lfm2_diffusion.backends.passes import Pass


class Arithmetic:
    """Counts the multiply-adds that a pass needs, as operations over a number of rows."""

    def __init__(self, network: Network, pass_: Pass) -> None:
        self.int8 = self.int16 = 0
        self._pass = pass_
        network.forward(self, len(pass_.ids))

    def norm_linear(self, x: int, linear: Linear) -> int:
        self.int8 += x * linear.inputs * linear.outputs
        return x

    norm_glu = lm_head = norm_linear

    def add_linear(self, residual: int, x: int, linear: Linear) -> int:
        return self.norm_linear(x, linear)

    def attention(self, qkv: int, attention: Attention) -> int:
        self.int16 += 2 * sum(self._pass.kv_end) * attention.heads * attention.head_dim
        return qkv

    def short_conv(self, bcx: int, conv: ShortConv) -> int:
        return bcx

    def narrow(self, residual: int, x: int, margin: int) -> tuple[int, int]:
        near = {row + offset for row in self._pass.outputs for offset in range(-margin, margin + 1)}
        rows = len(near.intersection(range(len(self._pass.ids))))
        return rows, rows


class Floor:
    """The loops of floor.cpp, in the instructions of one kernel."""

    def __init__(self, network: Network, kernel: str, threads: int) -> None:
        self._loop, self._threads = getattr(_library(), kernel), threads
        self._loop.restype = ctypes.c_int64
        self._pool = ThreadPoolExecutor(threads)
        self.weight_bytes = sum(linear.inputs * linear.outputs for linear in network.linears)
        self._shares = np.ones((threads, self.weight_bytes // threads), np.uint8)  # numpy asks for huge pages

    def multiply(self, products: int) -> int:
        """Returns how many products were made."""
        return sum(self._pool.map(self._loop, [ctypes.c_int64(products // self._threads)] * self._threads))

    def read(self) -> int:
        """Returns how many cache lines were read."""
        addresses = [ctypes.c_void_p(share.ctypes.data) for share in self._shares]
        sizes = [ctypes.c_size_t(share.size) for share in self._shares]
        return sum(self._pool.map(_library().read_lines, addresses, sizes))


@cache
def _library() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder) / "floor.so"
        source = Path(__file__).with_suffix(".cpp")
        subprocess.run(["c++", "-std=c++17", "-O2", "-shared", "-fPIC", source, "-o", built], check=True)
        return ctypes.CDLL(str(built))
