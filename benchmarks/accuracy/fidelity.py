"""Our int8 and llama.cpp's Q8_0 and Q4_0 against float32, at the same causal positions of the held-out chats."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from benchmarks.peers import llama_cpp
from benchmarks.subject import Subject
from lfm2_diffusion.backends.passes import Pass
from lfm2_diffusion.engine.timing import Figures
from lfm2_diffusion.quantization.comparison import logits_of
from lfm2_diffusion.quantization.float_sweep import float_logits
from lfm2_diffusion.quantization.samples import read_chats, sample

OURS = "Our int8"
LISTED = 100  # a server lists only its likeliest tokens, so the KL takes all the others as one

Listing = tuple[Tensor, Tensor]  # ids and logprobs [positions, LISTED], the likeliest first


def measure(subject: Subject) -> Figures:
    contenders: dict[str, Callable[[Pass], Listing]] = {OURS: partial(_ours, subject)}
    if subject.llama_server:
        contenders |= {one: partial(_peer, subject.llama_cpp(llama_cpp.Setting(one))) for one in llama_cpp.WEIGHTS}
    passes = [sample(subject.checkpoint, chat)[0] for chat in read_chats().held_out[: subject.prompts]]
    reference = torch.cat(float_logits(subject.checkpoint, [[pass_] for pass_ in passes]))
    figures = {}
    for name, listing in contenders.items():
        ids, logprobs = map(torch.cat, zip(*map(listing, passes), strict=True))
        figures[name] = agreement(reference, ids, logprobs)
    return figures


def agreement(reference: Tensor, ids: Tensor, logprobs: Tensor) -> Figures:
    def with_rest(listed: Tensor) -> Tensor:
        shares = listed.double().exp()
        return torch.cat([shares, 1 - shares.sum(1, keepdim=True)], dim=1).clamp(min=1e-7)

    expected, found = with_rest(reference.log_softmax(-1).gather(1, ids)), with_rest(logprobs)
    return {
        "positions": len(ids),
        "same_top_token": float((reference.argmax(-1) == ids[:, 0]).double().mean()),
        "mean_kl": float((expected * (expected / found).log()).sum(-1).mean()),
    }


def _ours(subject: Subject, pass_: Pass) -> Listing:
    backend = subject.engine.backend
    cache = backend.new_cache(len(pass_.ids))
    logprobs, ids = logits_of(backend, cache, pass_).log_softmax(-1).topk(LISTED)
    backend.drop_cache(cache)
    return ids, logprobs


def _peer(url: str, pass_: Pass) -> Listing:
    rows = [llama_cpp.likeliest(url, pass_.ids[: row + 1], LISTED) for row in pass_.outputs]
    return torch.tensor([[*row] for row in rows]), torch.tensor([[*row.values()] for row in rows])


def table(figures: Figures) -> list[list[str]]:
    rows = [["Against float32", "Positions", "Same top token", f"Mean KL, over {LISTED} tokens and the rest"]]
    for name, one in figures.items():
        rows.append([name, f"{one['positions']:,}", f"{one['same_top_token']:.1%}", f"{one['mean_kl']:.4f}"])
    return rows
