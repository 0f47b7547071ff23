"""Prompt lookup: drafts that cost no pass, from where the last few tokens stood before (arXiv 2304.04487)."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import TypeAlias

from lfm2_diffusion.decoding.causal.speculative.proposer import Proposal

# By place in the source, how many tokens before it equal the last ones of the text.
Matches: TypeAlias = dict[int, int]

GAP = -1  # no token: parts of the source do not run into each other
MAX_MATCHES = 32  # so that a repetitive text costs no more than another
# The probability that a match goes on, by its length, as measured on smol's answers. Fitted drafts do not use these.
ACCEPT_PROBS = (0.0, 0.1, 0.35, 0.55, 0.7, 0.7, 0.75, 0.8, 0.85, 0.9, 0.9, 0.9, 0.95)
PREDICTION_TRUST = 8  # a prediction begins as if so many tokens had matched


class NgramProposer:
    """The source is the prompt, the caller's prediction, and the answer so far."""

    def __init__(self, prompt: Sequence[int], prediction: Sequence[int]) -> None:
        self._source: list[int] = []
        self._places: defaultdict[int, list[int]] = defaultdict(list)
        for token in (*prompt, GAP, *prediction, GAP):
            self._add(token)
        self._prediction = range(len(prompt) + 1, len(prompt) + 1 + len(prediction))
        self._predicted: dict[int, int] = {}  # by place in the source, the slot
        self._length = 0  # of the answer so far
        # By the drafts that follow it.
        self._matches = {tuple[int, ...](): {self._prediction.start: PREDICTION_TRUST} if prediction else {}}

    @property
    def predicted(self) -> Collection[int]:
        """A live view of the slots of the answer in which a token of the prediction was foreseen."""
        return self._predicted.values()

    def append(self, token: int) -> None:
        matches = self._matches[()]
        foreseen = (place for place in matches if place in self._prediction and self._source[place] == token)
        if (place := next(foreseen, None)) is not None:
            self._predicted.setdefault(place, self._length)
        self._matches = {(): self._after(matches, token)}
        self._add(token)
        self._length += 1

    def propose(self, path: Sequence[int], least: float = 0.0) -> Proposal:
        """The token that follows the longest match."""
        for place, length in self._matches_after(tuple(path)).items():
            if (token := self._at(place)) != GAP:
                return {token: ACCEPT_PROBS[min(length, len(ACCEPT_PROBS) - 1)]}
        return {}

    def followers(self, path: Sequence[int]) -> dict[int, tuple[int, int]]:
        """By token, the longest match that it follows and the number of those. The longest come first."""
        found: dict[int, tuple[int, int]] = {}
        for place, length in self._matches_after(tuple(path)).items():
            if (token := self._at(place)) != GAP:
                longest, number = found.get(token, (length, 0))
                found[token] = longest, number + 1
        return found

    def _matches_after(self, path: tuple[int, ...]) -> Matches:
        if path not in self._matches:
            self._matches[path] = self._after(self._matches_after(path[:-1]), path[-1])
        return self._matches[path]

    def _after(self, matches: Matches, token: int) -> Matches:
        """The matches of the text with `token` added: the longest first, and of equals the latest."""
        places = {*self._places[token][-MAX_MATCHES:], *(at for at in matches if self._at(at) == token)}
        longer = sorted(((matches.get(place, 0) + 1, place + 1) for place in places), reverse=True)
        return {place: length for length, place in longer[:MAX_MATCHES]}

    def _at(self, place: int) -> int:
        return self._source[place] if place < len(self._source) else GAP

    def _add(self, token: int) -> None:
        self._places[token].append(len(self._source))
        self._source.append(token)
