"""The one search among possible answers: labels, the spans of a text and tools' names all go through `rank`.

It goes best first through a trie of token ids, by the chain rule. A scheme's `Scorer` supplies the probabilities.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile
from types import MappingProxyType
from typing import NamedTuple

from lfm2_diffusion.backends.passes import Penalties, SampledToken, Sampling
from lfm2_diffusion.decoding.decoder import Passes
from lfm2_diffusion.decoding.distributions import log_sum

IMPOSSIBLE = -1e4  # in place of minus infinity, so that differences stay numbers
OPTIMISM = 0.25  # the share of its unscored tokens' prior cost that an answer is trusted to win back

Ids = tuple[int, ...]
Row = Mapping[int, float]  # by id, its log-probability as the next token


class Probe(NamedTuple):
    """Asks for a row after each of the longest starts of `ids`. The last row follows all of them."""

    lead: Ids
    ids: Ids
    wanted: Sequence[Collection[int]]  # by row, the ids that it must have
    ending: tuple[int | None, ...] | None = None  # masks for the answer's rest, and its closing; None if that is open

    @property
    def depths(self) -> range:
        return range(len(self.ids) + 1 - len(self.wanted), len(self.ids) + 1)


class Scorer(ABC):
    """Scores after one prompt, which stays in the KV cache from call to call."""

    rows_a_round: int  # so many are better asked for on trust than in a later pass

    @abstractmethod
    def rows(self, probes: Sequence[Probe]) -> Passes[list[list[Row]]]: ...


def listing(wanted: Sequence[Collection[int]], written: Sequence[Ids], penalties: Penalties | None) -> Sampling:
    """For a scorer's pass. By output, it takes the ids that are wanted and the answer's tokens before it."""
    listed = sorted({token for ids in wanted if len(ids) > 1 for token in ids})
    penalties = penalties and penalties._replace(drafted=written)
    return Sampling(scored_ids=[*map(min, wanted)], logprob_token_ids=listed, penalties=penalties)


def row_of(sample: SampledToken) -> Row:
    return dict((*sample.alternatives, sample[:2]))


class Trie(ABC):
    """Possible answers, as numbered paths of token ids."""

    end_ids: Ids = ()  # one of them follows an answer, and counts in its score. Without any, a path is one answer.
    beam: int | None = None  # nodes that a round expands at most, after the roots
    most_rounds: float = math.inf

    @abstractmethod
    def roots(self) -> Iterable[Sequence[int]]:
        """Groups of paths. Those of a group are probed together until they part."""

    @abstractmethod
    def token(self, path: int, depth: int) -> int | None:
        """None past the path's end."""

    def children(self, paths: Sequence[int], depth: int) -> dict[int, list[int]]:
        """The paths by their next token."""
        children: dict[int, list[int]] = {}
        for path in paths:
            if (token := self.token(path, depth)) is not None:
                children.setdefault(token, []).append(path)
        return children

    def ending_at(self, paths: Sequence[int], depth: int) -> Sequence[int]:
        """Those of the paths whose first so many tokens are an answer, if an end id follows."""
        return ()

    def trusted(self, depth: int) -> float:
        """How many more of a path's tokens are worth probing before their probabilities are known."""
        return math.inf

    def length(self, path: int) -> int | None:
        """In tokens, if the path is one answer."""
        return None


@dataclass(frozen=True)
class Listed(Trie):
    answers: tuple[Ids, ...]

    def roots(self) -> Iterable[Sequence[int]]:
        return ([path] for path in range(len(self.answers)))

    def token(self, path: int, depth: int) -> int | None:
        return self.answers[path][depth] if depth < self.length(path) else None

    def length(self, path: int) -> int:
        return len(self.answers[path])


class Question(NamedTuple):
    answers: Trie
    lead: Ids = ()  # between the prompt and the answer
    closing: Ids | None = None  # follows an answer. With it, a masked model is shown each answer's length.
    margin: float = math.inf  # nats: an answer that is so far behind the best needs no exact score
    prior: Sequence[Sequence[float]] = ()  # by path and token, a log-probability to take off


class Node(NamedTuple):
    """An answer, or the start of some."""

    paths: Sequence[int]
    ids: Ids = ()
    logprobs: tuple[float, ...] = ()  # by token
    score: float = 0.0  # their sum and the end's, less the prior
    ends: Row = MappingProxyType({})  # the row behind a whole answer, where there are end ids


class Ranking:
    """The search for one question's answers, and what it has found."""

    def __init__(self, question: Question, floor: Callable[[], float] = lambda: -math.inf) -> None:
        """An answer below the `floor` is of no use. Other searches may raise that from round to round."""
        self.whole: list[Node] = []
        self.question, self._trie, self._floor = question, question.answers, floor
        self._open = [Node(paths) for paths in self._trie.roots()]
        self._rounds = 0

    def by_path(self) -> list[Node]:
        """Of listed answers. One that fell behind has the score of its first tokens."""
        return sorted(self.whole + self._open)

    def best_open(self) -> list[Node]:
        """Takes out the nodes for the next round. Less a prior, a score may rise, so open nodes set the bar too."""
        self._rounds += 1
        if self._rounds > self._trie.most_rounds:
            return []
        rivals = self.whole + self._open if self.question.prior else self.whole
        bar = max([self._floor(), *(node.score - self.question.margin for node in rivals)])
        beam = self._trie.beam if self._rounds > 1 else None
        self._open.sort(key=self._promise, reverse=True)
        best = [*islice(takewhile(lambda node: self._promise(node) > bar, self._open), beam)]
        del self._open[: len(best)]
        return best

    def probe(self, node: Node, most_rows: int) -> Probe:
        """Follows the node's first path."""
        trie, path, ids, paths = self._trie, node.paths[0], node.ids, node.paths
        wanted, most = list[set[int]](), min(most_rows, 1 + trie.trusted(len(ids)))
        while True:
            children = trie.children(paths, len(ids))
            wanted.append({*trie.end_ids, *children})
            token = trie.token(path, len(ids))
            if token is None or len(wanted) >= most or self._is_whole(path, len(ids) + 1):
                break
            ids, paths = (*ids, token), children[token]
        closing, length = self.question.closing, trie.length(path)
        ending = None if closing is None or length is None else (*[None] * (length - len(ids)), *closing)
        return Probe(self.question.lead, ids, wanted, ending)

    def record(self, node: Node, rows: Iterable[Row]) -> None:
        for row in rows:
            if ended := self._trie.ending_at(node.paths, len(node.ids)):
                end = max(log_sum(row[token] for token in self._trie.end_ids), IMPOSSIBLE)
                self.whole.append(node._replace(paths=ended, score=node.score + end, ends=row))
            if not (children := self._trie.children(node.paths, len(node.ids))):
                return
            node, *others = [self._longer(node, token, paths, row) for token, paths in children.items()]
            self._keep(others)
        self._keep([node])

    def _keep(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            (self.whole if self._is_whole(node.paths[0], len(node.ids)) else self._open).append(node)

    def _longer(self, node: Node, token: int, paths: Sequence[int], row: Row) -> Node:
        logprob, prior = max(row[token], IMPOSSIBLE), self.question.prior
        gain = logprob - (prior[paths[0]][len(node.ids)] if prior else 0.0)
        return Node(paths, (*node.ids, token), (*node.logprobs, logprob), node.score + gain)

    def _is_whole(self, path: int, depth: int) -> bool:
        return not self._trie.end_ids and self._trie.token(path, depth) is None

    def _promise(self, node: Node) -> float:
        prior = self.question.prior
        return node.score - OPTIMISM * sum(prior[node.paths[0]][len(node.ids) :]) if prior else node.score


def rank(scorer: Scorer, questions: Sequence[Question]) -> Passes[list[Ranking]]:
    rankings = [*map(Ranking, questions)]
    yield from search(scorer, rankings)
    return rankings


def search(scorer: Scorer, rankings: Sequence[Ranking]) -> Passes[None]:
    """The rankings share each round's passes."""
    while chosen := [(ranking, node) for ranking in rankings for node in ranking.best_open()]:
        most_rows = max(scorer.rows_a_round // len(chosen), 1)
        found = yield from scorer.rows([ranking.probe(node, most_rows) for ranking, node in chosen])
        for (ranking, node), rows in zip(chosen, found, strict=True):
            ranking.record(node, rows)
