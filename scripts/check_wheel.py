"""Fails unless the installed package has a kernel for this CPU. It needs none of the package's dependencies."""

import sys
from importlib import import_module
from importlib.metadata import distribution

if __name__ == "__main__":
    sys.path.insert(0, str(distribution("lfm2-diffusion").locate_file("lfm2_diffusion/backends/int8")))
    print(kernels := import_module("_native").kernels())
    sys.exit(not kernels)
