"""A source of drafts."""

from collections.abc import Iterable, Sequence
from typing import Protocol, TypeAlias

# By token, the probability that it is accepted if the drafts before it are.
Proposal: TypeAlias = dict[int, float]


class Proposer(Protocol):
    """For one answer."""

    def append(self, token: int) -> None:
        """Is told each token of the answer, in order, once that is settled."""

    def propose(self, path: Sequence[int], least: float = 0.0) -> Proposal:
        """For the slot that follows the settled tokens and the drafts in `path`. What is under `least` gets no row."""


def combined(proposals: Iterable[Proposal]) -> Proposal:
    """Each proposer is taken at its word, and those before it share the probability that it leaves."""
    whole: Proposal = {}
    for proposal in proposals:
        left = 1 - sum(proposal.values())
        whole = {token: left * whole.get(token, 0.0) + proposal.get(token, 0.0) for token in whole | proposal}
    return whole
