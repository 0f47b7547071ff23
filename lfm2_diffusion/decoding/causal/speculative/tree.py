"""One pass that verifies drafts and makes the next ones (TiDAR, arXiv 2511.08923).

    trunk      the  big  red          the last settled token, then the likeliest drafts: causal rows
    branches    |    |    '-- _ _     masks that guess what follows, in case acceptance ends here
                |    '-- blue sky _   a side: another draft for a slot, what follows it, and masks
                '-- _ _ _

A branch sees the trunk up to where it leaves it, and itself. The trunk sees no branch. A row can skip only one range of
the KV cache, so a side does not fork, and only its last draft has masks.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from lfm2_diffusion.backends.passes import Pass
from lfm2_diffusion.decoding.branches import Branches
from lfm2_diffusion.decoding.denoiser import Denoiser

MAX_DRAFTS = 24  # on one path of the tree
SIDE_ACCEPT_PROB = 0.4  # what a side's next draft is expected to have. Asking the proposers takes time too.

Path = tuple[int, ...]


class Draft(NamedTuple):
    id: int
    accept_prob: float  # if all before it are accepted


class Drafting(NamedTuple):
    drafter: Denoiser
    gains: Sequence[float]  # the tokens that a branch's first, second, ... guess adds to the next pass


@dataclass(eq=False)
class Node:
    """A causal row, and the masks behind it."""

    path: Path  # the drafts up to its own. Its output is for the slot after them.
    reach: float  # the probability that it is accepted
    children: dict[int, "Node"] = field(default_factory=dict)  # by id
    masks: Sequence[int] = ()
    guesses: int = 0  # the last so many masks guess the slots after that of its own output

    output: int = 0  # the place of its row among the pass's outputs
    guess_outputs: range = range(0)

    def add(self, draft: Draft) -> "Node":
        child = self.children[draft.id] = Node((*self.path, draft.id), self.reach * draft.accept_prob)
        return child


@dataclass
class Tree:
    trunk: list[Node]
    sides: list[list[Node]]

    @classmethod
    def at_price(
        cls, price: float, drafts_after: Callable[[Path, float], Sequence[Draft]], drafting: Drafting | None, slots: int
    ) -> "Tree":
        """Every row that promises so many tokens, for so many open `slots`.

        `drafts_after` gives those with at least some probability, the likeliest first.
        """

        def worth_adding(node: Node) -> Sequence[Draft]:
            has_room = len(node.path) < min(slots - 1, MAX_DRAFTS) and node.reach >= price
            return drafts_after(node.path, price / node.reach) if has_room else ()

        tree = cls([Node((), 1.0)], [])
        while drafts := worth_adding(parent := tree.trunk[-1]):
            tree.trunk.append(parent.add(drafts[0]))
            tree.sides += [[parent.add(draft)] for draft in drafts[1:]]
        for side in tree.sides:
            while side[-1].reach * SIDE_ACCEPT_PROB >= price and (drafts := worth_adding(side[-1])):
                side.append(side[-1].add(drafts[0]))
        if drafting:
            for node in (*tree.trunk, *(side[-1] for side in tree.sides)):
                _add_masks(node, drafting, slots, price)
        return tree

    @property
    def drafted(self) -> list[Node]:
        return [*self.trunk[1:], *(node for side in self.sides for node in side)]

    @property
    def rows(self) -> int:
        return sum(1 + len(node.masks) for node in (self.trunk[0], *self.drafted))

    def lay_out(self, stem: Pass) -> tuple[Pass, list[int]]:
        """`stem` ends in the last settled token. Returns it with the tree's other rows, and by output, the slot (from
        the first open one)."""
        branches, slots = Branches(stem), [0]

        def add_node(node: Node) -> None:
            [node.output] = branches.add(node.path[-1:], [0])
            slots.append(len(node.path))

        def add_masks(node: Node) -> None:
            guessing = range(len(node.masks) - node.guesses, len(node.masks))
            node.guess_outputs = branches.add(node.masks, guessing, both_ways=True, use_lora=True)
            slots.extend(range(len(node.path) + 1, len(node.path) + 1 + node.guesses))

        for node in self.trunk[1:]:
            add_node(node)
        for node in self.trunk:
            branches.fork(stem.stop + len(node.path))
            add_masks(node)
        for side in self.sides:
            branches.fork(stem.stop + len(side[0].path) - 1)
            for node in side:
                add_node(node)
            add_masks(side[-1])
        return branches.pass_(None), slots


def _add_masks(node: Node, drafting: Drafting, slots: int, price: float) -> None:
    ends_here = node.reach - sum(child.reach for child in node.children.values())
    # A guess for the last slot is no gain: the pass that reaches it fills it anyway.
    gains = drafting.gains[: max(slots - len(node.path) - 2, 0)]
    # A guess takes a row of the next pass too, as a draft.
    worth = [net for gain in gains if (net := ends_here * (gain - price)) >= price]
    if worth and sum(worth) >= price * len(masks := drafting.drafter.branch(len(worth))):
        node.masks, node.guesses = masks, len(worth)
