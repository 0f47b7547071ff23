"""Drafts that see the token before them: a small fitted network weighs the masks, the counts and the lookup.

A mask guesses before the token to its left is known. The counts and the lookup know that token and little else.
Stored weights are fitted to the features below, so a change to those needs a new format of the drafts file.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lfm2_diffusion.decoding.causal.speculative.counts import ORDERS, Context, NgramCounts
from lfm2_diffusion.decoding.causal.speculative.masks import MaskProposer
from lfm2_diffusion.decoding.causal.speculative.ngram import NgramProposer
from lfm2_diffusion.decoding.causal.speculative.proposer import Proposal

Floats = NDArray[np.float32]

TOKEN_FEATURES, SLOT_FEATURES = 9 + ORDERS, 9 + ORDERS
COUNTED_CANDIDATES = 4  # of each order's followers
NEIGHBOUR_CANDIDATES = 2  # of the masks beside the slot, as a guess is often one slot off
LEAST_LOGPROB = -9.0  # counts as much as a token that is not listed
HIT_MEMORY = 0.85


class Scorer(NamedTuple):
    """One hidden layer gives each candidate a logit. That none of them comes has the logit 0."""

    token_weights: Floats  # [TOKEN_FEATURES, hidden]
    slot_weights: Floats  # [SLOT_FEATURES, hidden]
    output_weights: Floats  # [hidden]

    def accept_probs(self, of_tokens: Floats, of_slot: Floats) -> Floats:
        hidden = of_tokens @ self.token_weights
        hidden += of_slot @ self.slot_weights
        odds: Floats = np.exp(np.minimum(np.maximum(hidden, 0, out=hidden) @ self.output_weights, 30))
        odds /= odds.sum() + 1
        return odds


@dataclass(frozen=True, eq=False)
class Evidence:
    """The counts, as features."""

    counts: NgramCounts
    vocab_size: int

    @cached_property
    def shares(self) -> Floats:
        """By follower. A context that was seldom seen may well have others."""
        totals = np.repeat(self.counts.totals, np.diff(self.counts.starts))
        return np.asarray(np.maximum(1 - np.log(self.counts.counts / (totals + 1)) / LEAST_LOGPROB, 0), np.float32)

    @cached_property
    def frequencies(self) -> Floats:
        """By token."""
        counts = np.bincount(self.counts.followers, self.counts.counts, self.vocab_size)
        return np.asarray(np.log1p(counts) / np.log1p(counts.max()), np.float32)


class DraftStatistics(NamedTuple):
    """What `convert` has learnt of a model's drafts."""

    evidence: Evidence
    scorer: Scorer


class Features(NamedTuple):
    candidates: list[int]
    of_tokens: Floats  # [candidates, TOKEN_FEATURES]
    of_slot: Floats


class FeatureReader:
    """For one answer, whose tokens it passes on to the two proposers that it reads."""

    def __init__(self, evidence: Evidence, masks: MaskProposer, ngram: NgramProposer, prompt: Sequence[int]) -> None:
        self._evidence, self._masks, self._ngram = evidence, masks, ngram
        self._last, self._length = list(prompt[-ORDERS:]), 0  # of the answer
        self._in_prompt, self._in_answer = set(prompt), dict[int, int]()
        self._hits = 0.0  # how often the lookup has lately been right
        self._by_token = np.zeros(evidence.vocab_size, np.float32)  # all zeros between uses

    def append(self, token: int) -> None:
        self._hits += (1 - HIT_MEMORY) * ((token in self._ngram.propose(())) - self._hits)
        self._last, self._length = [*self._last, token][-ORDERS:], self._length + 1
        self._in_answer[token] = self._in_answer.get(token, 0) + 1
        self._masks.append(token)
        self._ngram.append(token)

    def surest(self, path: Sequence[int]) -> float:
        """The highest probability that any one source gives to a token. It takes a tenth of the time of `features`."""
        counts = self._evidence.counts
        shares = [counts.counts.item(span.start) / (total + 1) for span, total in self._contexts(path) if total]
        logprob = next(iter(self._masks.logprobs(self._length + len(path)).values()), -math.inf)
        return max(math.exp(logprob), *shares, *self._ngram.propose(path).values(), 0.0)

    def features(self, path: Sequence[int]) -> Features:
        slot, last, evidence = self._length + len(path), (path or self._last)[-1], self._evidence
        before, here, after = (self._masks.logprobs(slot + offset) for offset in (-1, 0, 1))
        matches, contexts = self._ngram.followers(path), self._contexts(path)
        followers = [evidence.counts.followers[context.span].astype(np.intp) for context in contexts]

        listed = [*here, *islice(before, NEIGHBOUR_CANDIDATES), *islice(after, NEIGHBOUR_CANDIDATES)]
        listed += islice(matches, COUNTED_CANDIDATES)
        for ids in followers:
            listed += ids[:COUNTED_CANDIDATES].tolist()
        columns = {token: column for column, token in enumerate(dict.fromkeys(listed))}

        # Most are 0, so each source writes only those of its own tokens.
        of_tokens, wanted = np.zeros((TOKEN_FEATURES, len(columns)), np.float32), np.fromiter(columns, np.intp)
        cells: Any = of_tokens.data  # quicker than numpy item by item
        for row, logprobs in enumerate((before, here, after)):
            for token in logprobs.keys() & columns.keys():
                cells[row, columns[token]] = _scaled(logprobs[token])
        for token in matches.keys() & columns.keys():
            cells[3, columns[token]], cells[4, columns[token]] = (math.log1p(number) / 2 for number in matches[token])
        for token in columns.keys() & self._in_answer.keys():
            cells[5, columns[token]] = math.log1p(self._in_answer[token]) / 2
        for token in self._in_prompt.intersection(columns):
            cells[6, columns[token]] = 1
        if last in columns:
            cells[7, columns[last]] = 1
        of_tokens[8] = evidence.frequencies[wanted]
        for row, (ids, context) in enumerate(zip(followers, contexts, strict=True), 9):
            if context.total:
                self._by_token[ids] = evidence.shares[context.span]
                of_tokens[row] = self._by_token[wanted]
                self._by_token[ids] = 0

        ahead = slot - self._masks.slot if before else 0
        of_slot = [
            1,
            bool(here),
            bool(before),
            math.exp(next(iter(here.values()), -math.inf)),
            _scaled(before.get(last, LEAST_LOGPROB)),
            ahead == 1,
            min(ahead, 5) / 5,
            math.log1p(next(iter(matches.values()), (0, 0))[0]) / 2,
            self._hits,
            *(math.log1p(context.total) / 6 for context in contexts),
        ]
        return Features([*columns], of_tokens.T, np.array(of_slot, np.float32))

    def _contexts(self, path: Sequence[int]) -> list[Context]:
        return self._evidence.counts.find([*self._last, *path[-ORDERS:]])


def _scaled(logprob: float) -> float:
    return 1 - logprob / LEAST_LOGPROB if logprob > LEAST_LOGPROB else 0


class RescoringProposer:
    def __init__(self, reader: FeatureReader, scorer: Scorer) -> None:
        self._reader, self._scorer = reader, scorer

    def append(self, token: int) -> None:
        self._reader.append(token)

    def propose(self, path: Sequence[int], least: float = 0.0) -> Proposal:
        if self._reader.surest(path) < least:  # sources that agree may just reach it, for a gain of next to nothing
            return {}
        candidates, of_tokens, of_slot = self._reader.features(path)
        scored = zip(candidates, self._scorer.accept_probs(of_tokens, of_slot).tolist(), strict=True)
        return {token: accept_prob for token, accept_prob in scored if accept_prob >= least}
