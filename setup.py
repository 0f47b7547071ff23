"""Builds the int8 kernels. Without GCC or clang, on x86-64 or 64-bit Arm, the package installs without them."""

import os
import platform
from pathlib import Path

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup

SOURCE = Path("lfm2_diffusion/backends/int8/native")
FOLDER = {"x86_64": "x86", "aarch64": "arm", "arm64": "arm"}.get(platform.machine())
# python.org's macOS build would compile for two architectures, and the files of each fail on the other.
os.environ.setdefault("ARCHFLAGS", f"-arch {platform.machine()}")

kernels = Pybind11Extension(
    "lfm2_diffusion.backends.int8._native",
    sources=sorted(map(str, [*SOURCE.glob("*.cpp"), *SOURCE.glob(f"{FOLDER}/*.cpp")])),
    depends=sorted(map(str, SOURCE.rglob("*.h"))),
    cxx_std=17,
    # A compiler that fuses multiplies and adds as it likes could round one row differently in two tile sizes.
    # GCC 12 warns of uninitialised values inside its own AVX-512 header.
    extra_compile_args=["-O3", "-ffp-contract=off", "-pthread", "-Wno-uninitialized"],
    extra_link_args=["-pthread"],
    optional=True,
)
ParallelCompile().install()
setup(ext_modules=[kernels] if FOLDER else [])
