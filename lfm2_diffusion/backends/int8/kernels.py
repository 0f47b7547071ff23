"""Which int8 kernel runs on this machine."""

from collections.abc import Sequence

from lfm2_diffusion.backends.int8.portable import PortableProducts
from lfm2_diffusion.backends.int8.quantize import Int8Weights
from lfm2_diffusion.backends.operations import Backend, Graph, Weights
from lfm2_diffusion.backends.torch_backend import TorchBackend
from lfm2_diffusion.errors import LoadError


def usable_kernels() -> list[str]:
    """The fastest first."""
    try:
        from lfm2_diffusion.backends.int8 import _native
    except ImportError:  # not built: there was no compiler, or the CPU is not x86-64
        return ["torch"]
    return [*(kernel for kernel in ("avx512_vnni", "avx512", "avx2") if kernel in _native.kernels()), "torch"]


def pick_kernel(wanted: str) -> str:
    usable = usable_kernels()
    if wanted != "auto" and wanted not in usable:
        raise LoadError(f"The kernel {wanted} cannot run here: set LFM2_KERNEL to auto or {' or '.join(usable)}.")
    return usable[0] if wanted == "auto" else wanted


def int8_backend(
    graph: Graph, weights: Weights, banned_ids: Sequence[int], quantized: Int8Weights, kernel: str, threads: int
) -> Backend:
    if kernel == "torch":
        return TorchBackend(graph, weights, banned_ids, PortableProducts(graph, quantized))
    from lfm2_diffusion.backends.int8.native_backend import NativeBackend

    return NativeBackend(graph, weights, banned_ids, quantized, kernel, threads)
