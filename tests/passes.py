"""Shorthand for running passes on a backend."""

from dataclasses import replace

import torch

from lfm2_diffusion.backends.int8.kernels import int8_backend
from lfm2_diffusion.backends.passes import Pass
from lfm2_diffusion.backends.torch_backend import TorchBackend


def float_backend(checkpoint):
    return TorchBackend(checkpoint.network, checkpoint.weights, ())


def quantized_backend(checkpoint, weights, kernel, threads=2):
    return int8_backend(checkpoint.network, checkpoint.weights, (), weights, kernel, threads)


def some_ids(count, seed=0, below=600):
    return torch.randint(20, below, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def causal(ids, start=0):
    return Pass(ids, start, range(start + 1, start + len(ids) + 1), range(len(ids)), prefix_rows=len(ids))


def both_ways(ids, start=0, adapter=False):
    return Pass(ids, start, [start + len(ids)] * len(ids), range(len(ids)), use_lora=[adapter] * len(ids))


def logits_of(backend, cache, pass_):
    [logits] = backend.run([(cache, replace(pass_, sampling=None))])
    return torch.as_tensor(logits)


def run(backend, *passes):
    """The logits of all the passes, on one cache."""
    cache = backend.new_cache(max(max(pass_.kv_end) for pass_ in passes))
    return torch.cat([logits_of(backend, cache, pass_) for pass_ in passes])


def relative_error(found, expected):
    """Of the worst row."""
    return float(((found - expected).norm(dim=1) / expected.norm(dim=1)).max())
