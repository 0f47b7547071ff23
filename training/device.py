"""Where the scripts compute, and the two speed-ups that only a GPU gets."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

P = ParamSpec("P")
T = TypeVar("T")

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
DTYPE = torch.bfloat16 if GPU else torch.float32


def compiled(function: Callable[P, T]) -> Callable[P, T]:
    return torch.compile(function, dynamic=False) if GPU else function


def graphed(function: Callable[[], T]) -> Callable[[], T]:
    """Record `function` as one CUDA graph, which runs it a few times.

    It must read its inputs from tensors that stay in place. Every call overwrites the previous call's result.
    """
    if not GPU:
        return function
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        function()
        function()
        torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()

    def replay() -> T:
        graph.replay()
        return result

    return replay
