"""Which int8 kernel runs on this machine."""

from collections.abc import Sequence

from lfm2_diffusion.backends.backend import Backend, Weights
from lfm2_diffusion.backends.int8.layout import Int8Weights
from lfm2_diffusion.backends.network import Network
from lfm2_diffusion.errors import LoadError


def usable_kernels() -> list[str]:
    """The fastest first."""
    try:
        from lfm2_diffusion.backends.int8 import _native
    except ImportError:  # not built: there was no compiler, or the CPU is neither x86-64 nor Arm
        return ["torch"]
    return [*_native.kernels(), "torch"]


def pick_kernel(wanted: str) -> str:
    usable = usable_kernels()
    if wanted != "auto" and wanted not in usable:
        raise LoadError(f"The kernel {wanted} cannot run here: set LFM2_KERNEL to auto or {' or '.join(usable)}.")
    return usable[0] if wanted == "auto" else wanted


def int8_backend(
    network: Network,
    weights: Weights,
    suppress_tokens: Sequence[int],
    quantized: Int8Weights,
    kernel: str,
    threads: int,
) -> Backend:
    if kernel == "torch":
        from lfm2_diffusion.backends.int8.portable import PortableProduct
        from lfm2_diffusion.backends.torch_backend import TorchBackend

        return TorchBackend(network, weights, suppress_tokens, PortableProduct(network, quantized))
    from lfm2_diffusion.backends.int8.native_backend import NativeBackend

    return NativeBackend(network, weights, suppress_tokens, quantized, kernel, threads)
