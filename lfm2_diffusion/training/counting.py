"""Counts what a model writes after each short context, from its own chats."""

import math

import numpy as np
from numpy.typing import NDArray

from lfm2_diffusion.decoding.causal.speculative.counts import ORDERS, NgramCounts, context_keys
from lfm2_diffusion.training.chats import Chat

TEMPERATURE = 0.7  # each position counts for all its likeliest tokens, by their share at this temperature
LEAST_SHARE = 0.04
MOST_FOLLOWERS = 512
MOST_ENTRIES = 800_000  # beyond so many, the rarest go
UNSUMMED_CHATS = 2000

Entries = tuple[NDArray[np.int64], NDArray[np.int32], NDArray[np.float32]]  # context keys, followers, counts


class Counter:
    def __init__(self, earlier: NgramCounts | None = None) -> None:
        self._parts = [_entries_of(earlier)] if earlier else []

    def add(self, chat: Chat) -> None:
        self._parts.append(_entries(chat))
        if len(self._parts) > UNSUMMED_CHATS:
            self._parts = [_entries_of(self.counts())]

    def counts(self) -> NgramCounts:
        """Needs a chat, or earlier counts."""
        return _summed(*map(np.concatenate, zip(*self._parts, strict=True)))


def _summed(keys: NDArray[np.int64], tokens: NDArray[np.int32], shares: NDArray[np.float32]) -> NgramCounts:
    order = np.lexsort((tokens, keys))
    keys, tokens = keys[order], tokens[order]
    firsts = np.flatnonzero(np.diff(keys, prepend=0) | np.diff(tokens, prepend=-1))
    keys, tokens, counts = keys[firsts], tokens[firsts], np.add.reduceat(shares[order], firsts)

    order = np.lexsort((-counts, keys))
    ranks = np.arange(len(keys)) - keys.searchsorted(keys)
    order = order[ranks < MOST_FOLLOWERS]
    order = order[np.sort(np.argsort(-counts[order], kind="stable")[:MOST_ENTRIES])]
    contexts, starts = np.unique(keys[order], return_index=True)
    return NgramCounts(contexts, np.append(starts, len(order)).astype(np.int32), tokens[order], counts[order])


def _entries_of(counts: NgramCounts) -> Entries:
    return np.repeat(counts.contexts, np.diff(counts.starts)), counts.followers, counts.counts


def _entries(chat: Chat) -> Entries:
    keys, tokens, shares, ids = list[int](), list[int](), list[float](), chat.ids
    for position, likeliest in enumerate(chat.likeliest, len(chat.prompt)):
        contexts = [key for key in context_keys(ids[max(position - ORDERS, 0) : position]) if key]
        weights = [math.exp((logprob - likeliest[0][1]) / TEMPERATURE) for _, logprob in likeliest]
        for (token, _), weight in zip(likeliest, weights, strict=True):
            if (share := weight / sum(weights)) >= LEAST_SHARE:
                keys += contexts
                tokens += [token] * len(contexts)
                shares += [share] * len(contexts)
    return np.array(keys, np.int64), np.array(tokens, np.int32), np.array(shares, np.float32)
