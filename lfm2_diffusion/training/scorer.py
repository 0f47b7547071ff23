"""Fits the network that gives each draft its probability of acceptance, on chats that the counts have not seen."""

import math
import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from lfm2_diffusion.backends.backend import Backend
from lfm2_diffusion.backends.passes import Pass, SampledToken, Sampling
from lfm2_diffusion.decoding.branches import Branches
from lfm2_diffusion.decoding.causal.speculative.masks import LISTED, MaskProposer
from lfm2_diffusion.decoding.causal.speculative.ngram import NgramProposer
from lfm2_diffusion.decoding.causal.speculative.rescoring import (
    SLOT_FEATURES,
    TOKEN_FEATURES,
    Evidence,
    FeatureReader,
    Features,
    Scorer,
)
from lfm2_diffusion.decoding.denoiser import Denoiser
from lfm2_diffusion.decoding.params import SamplingParams
from lfm2_diffusion.training.chats import Chat

GUESSES = (1, 2, 2, 3, 3, 4)  # of a branch, about as often as a tree has them
SLOTS, SLOTS_A_PASS = 80, 20  # of a chat
HIDDEN, BATCH, RATE, WEIGHT_DECAY = 32, 192, 2e-2, 0.02
STEPS, EPOCHS = 1500, 20  # at most

Guesses = list[Sequence[SampledToken]]  # by slot, those of the masks behind the row that settles it


class Example(NamedTuple):
    features: Features
    written: int


def guess(backend: Backend, drafter: Denoiser, chat: Chat, rng: random.Random) -> Guesses:
    """The branches stand behind the whole chat in its KV cache, and each skips what follows its slot."""
    ids, found = chat.ids[: len(chat.prompt) + SLOTS], Guesses()
    cache = backend.new_cache(len(ids) + SLOTS_A_PASS * len(drafter.branch(max(GUESSES))))
    backend.run([(cache, Pass(ids, 0, range(1, len(ids) + 1), ()))])
    for first in range(len(chat.prompt), len(ids), SLOTS_A_PASS):
        branches = Branches(Pass((), len(ids), (), ()))
        sizes = {position: rng.choice(GUESSES) for position in range(first, min(first + SLOTS_A_PASS, len(ids)))}
        for position, size in sizes.items():
            masks = drafter.branch(size)
            branches.fork(position).add(masks, range(len(masks) - size, len(masks)), both_ways=True, use_lora=True)
        [samples] = backend.run([(cache, branches.pass_(Sampling(top_logprobs=LISTED)))])
        assert isinstance(samples, list)
        found += [[samples.pop(0) for _ in range(size)] for size in sizes.values()]
    backend.drop_cache(cache)
    return found


def examples(evidence: Evidence, sampling: SamplingParams, chat: Chat, guesses: Guesses) -> Iterator[Example]:
    """Along the written text, as a draft matters only if those before it are right. Also without masks."""
    masks = MaskProposer(sampling)
    reader = FeatureReader(evidence, masks, NgramProposer(chat.prompt, ()), chat.prompt)
    for slot, (token, guessed) in enumerate(zip(chat.answer, guesses, strict=False)):
        reader.append(token)
        sample = SampledToken(token, 0.0, tuple(chat.likeliest[slot]))
        for given in (guessed, ()):
            masks.take(slot, sample, given)
            ahead = chat.answer[slot + 1 :][: len(given) + 1]
            yield from (Example(reader.features(ahead[:depth]), written) for depth, written in enumerate(ahead))


def fit(shown: Sequence[Example]) -> Scorer:
    width = max(len(one.features.candidates) for one in shown)
    padded = np.zeros((len(shown), width, TOKEN_FEATURES), np.float32)
    for rows, one in zip(padded, shown, strict=True):
        rows[: len(one.features.candidates)] = one.features.of_tokens
    of_tokens, of_slot = torch.as_tensor(padded), torch.as_tensor(np.stack([one.features.of_slot for one in shown]))
    is_padding = torch.arange(width) >= torch.tensor([[len(one.features.candidates)] for one in shown])
    # The column after the candidates' stands for none of them.
    targets = torch.tensor([ids.index(written) if written in ids else width for (ids, *_), written in shown])

    rng = torch.Generator().manual_seed(0)
    shapes = (TOKEN_FEATURES, HIDDEN), (SLOT_FEATURES, HIDDEN), (HIDDEN,)
    weights = [(0.3 * torch.randn(shape, generator=rng)).requires_grad_() for shape in shapes]
    token_weights, slot_weights, output_weights = weights
    optimizer = torch.optim.AdamW(weights, weight_decay=WEIGHT_DECAY)
    steps = min(STEPS, math.ceil(EPOCHS * len(shown) / BATCH))
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = RATE * (1 - step / steps)
        batch = torch.randint(len(shown), (BATCH,), generator=rng)
        hidden = of_tokens[batch] @ token_weights + (of_slot[batch] @ slot_weights)[:, None]
        logits = (hidden.relu() @ output_weights).masked_fill(is_padding[batch], -torch.inf)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(torch.nn.functional.pad(logits, (0, 1)), targets[batch]).backward()
        optimizer.step()
    return Scorer(*(one.detach().numpy() for one in weights))
