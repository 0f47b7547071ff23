"""A decoder is a generator: it yields a pass and is sent its result. So it holds no backend, KV cache or clock."""

from collections.abc import Generator
from typing import TypeAlias, TypeVar

from lfm2_diffusion.backends.passes import Logits, Pass, Result, SampledToken

T = TypeVar("T")

Passes: TypeAlias = Generator[Pass, Result, T]
# It changes the canvas until no mask is left. It need not look for the answer's end: it is then closed.
Decoder: TypeAlias = Passes[None]


def sampled(pass_: Pass) -> Passes[list[SampledToken]]:
    result = yield pass_
    assert isinstance(result, list)
    return result


def logits_of(pass_: Pass) -> Passes[Logits]:
    """For a pass without sampling."""
    result = yield pass_
    assert not isinstance(result, list)
    return result
