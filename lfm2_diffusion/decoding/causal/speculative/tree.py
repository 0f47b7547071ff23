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
from lfm2_diffusion.decoding.denoiser import Denoiser

MAX_DRAFTS = 24  # in a row
SIDE_ACCEPT_PROB = 0.4  # what a side's next draft is expected to have. Asking the proposers takes time too.

Path = tuple[int, ...]


class Draft(NamedTuple):
    id: int
    accept_prob: float  # if all before it are accepted


class Branches(NamedTuple):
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

    output: int = 0  # this and the next: where they are among the pass's outputs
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
        cls, price: float, drafts_after: Callable[[Path, float], Sequence[Draft]], branches: Branches | None, slots: int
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
        if branches:
            for node in (*tree.trunk, *(side[-1] for side in tree.sides)):
                _add_masks(node, branches, slots, price)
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
        ids, kv_end, outputs = list(stem.ids), list(stem.kv_end), list(stem.outputs)
        kv_skip, use_lora = [(0, 0)] * len(ids), [False] * len(ids)
        slots = [0]

        def add_row(token: int, seen: int, skip: tuple[int, int], slot: int | None, mask: bool) -> None:
            if slot is not None:
                outputs.append(len(ids))
                slots.append(slot)
            ids.append(token)
            kv_end.append(stem.start + seen)
            kv_skip.append(skip)
            use_lora.append(mask)

        def add_node(node: Node, skip: tuple[int, int]) -> None:
            node.output = len(outputs)
            add_row(node.path[-1], len(ids) + 1, skip, len(node.path), mask=False)

        def add_masks(node: Node, skip: tuple[int, int]) -> None:
            node.guess_outputs = range(len(outputs), len(outputs) + node.guesses)
            seen = len(ids) + len(node.masks)
            for guess, token in enumerate(node.masks, node.guesses - len(node.masks)):
                add_row(token, seen, skip, len(node.path) + 1 + guess if guess >= 0 else None, mask=True)

        for node in self.trunk[1:]:
            add_node(node, (0, 0))
        trunk_rows = len(ids)
        for node in self.trunk:
            add_masks(node, (stem.stop + len(node.path), stem.start + len(ids)))
        for side in self.sides:
            skip = (stem.stop + len(side[0].path) - 1, stem.start + len(ids))
            for node in side:
                add_node(node, skip)
            add_masks(side[-1], skip)

        return Pass(ids, stem.start, kv_end, outputs, None, use_lora, kv_skip, trunk_rows), slots


def _add_masks(node: Node, branches: Branches, slots: int, price: float) -> None:
    ends_here = node.reach - sum(child.reach for child in node.children.values())
    # A guess for the last slot is no gain: the pass that reaches it fills it anyway.
    gains = branches.gains[: max(slots - len(node.path) - 2, 0)]
    # A guess takes a row of the next pass too, as a draft.
    worth = [net for gain in gains if (net := ends_here * (gain - price)) >= price]
    if worth and sum(worth) >= price * len(masks := branches.drafter.branch(len(worth))):
        node.masks, node.guesses = masks, len(worth)
