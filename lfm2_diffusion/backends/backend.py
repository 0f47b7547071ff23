"""What runs a network, and where it gets its numbers from."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

from numpy.typing import NDArray

from lfm2_diffusion.backends.network import Linear
from lfm2_diffusion.backends.passes import Pass, Result, Traits

if TYPE_CHECKING:
    import torch
    from torch import Tensor


class Weights(Protocol):
    def tensor(self, name: str) -> "Tensor":
        """Mapped from its file, in the file's type."""

    def array(self, name: str) -> NDArray[Any]:
        """Likewise, without torch. bfloat16 comes as uint16."""

    def matrix(self, linear: Linear, dtype: "torch.dtype") -> "Tensor":
        """[outputs, inputs]"""

    def adapts(self, linear: Linear) -> bool: ...

    def low_rank(self, linear: Linear) -> tuple["Tensor", "Tensor"]:
        """Float32 `up` [outputs, rank] and `down` [rank, inputs]: the LoRA adds their product to the matrix."""


class Backend(Protocol):
    """For one thread at a time. A KV cache is whatever `new_cache` returns."""

    kernel: str
    traits: Traits

    def new_cache(self, positions: int) -> Any: ...

    def copy_cache(self, source: Any, target: Any, length: int) -> None:
        """Its first `length` positions."""

    def drop_cache(self, cache: Any) -> None:
        """Lets go of all that the backend keeps for it."""

    def run(self, batch: Sequence[tuple[Any, Pass]]) -> list[Result]:
        """Each pass has a KV cache of its own. Running a pass twice leaves its cache as running it once does."""
