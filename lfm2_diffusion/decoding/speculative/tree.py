"""One pass that checks drafts and makes the next ones (TiDAR, arXiv 2511.08923), and how many rows are worth it.

    trunk      the  big  red          the last settled token, then the likeliest drafts: causal rows
    branches    |    |    '-- _ _     masks that guess what follows, in case the check ends here
                |    '-- blue _       a second draft for a slot, and its masks
                '-- _ _ _

A branch sees the trunk up to where it leaves it, and itself. The trunk sees no branch.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from lfm2_diffusion.backends.passes import Pass

# A pass costs its rows and a fixed part, which is so many times the kernel's free rows: arithmetic and reading overlap.
FIXED_COST = 2.5


class Draft(NamedTuple):
    id: int
    accept_prob: float  # that it is kept, if all before it are


@dataclass(eq=False)
class Node:
    """A causal row, and the masks behind it."""

    draft: Draft | None  # None for the last settled token
    depth: int  # its output is for the slot so many past the first open one
    ends: float  # the odds that the check ends here
    children: dict[int, "Node"] = field(default_factory=dict)  # by id
    guesses: int = 0  # for the slots after that of its own output

    output: int = 0  # this and the next: where they are among the pass's outputs
    guess_outputs: range = range(0)


@dataclass
class Tree:
    trunk: list[Node]
    sides: list[Node]
    rows: int
    promise: float  # tokens: of this pass, and those that its guesses add to the next

    @classmethod
    def best(
        cls,
        drafts: Sequence[Sequence[Draft]],
        gains: Sequence[float],
        shifted: bool,
        ridge_rows: float,
        bounds: "Bounds",
    ) -> "Tree":
        """`drafts` are by slot, the likeliest first, and each slot's presume the first of those before.

        `gains` is what a branch's first, second, ... guess adds to the next pass.
        """
        price = 1 / (fixed := FIXED_COST * ridge_rows)
        # A row is worth its cost if it promises as many tokens as the pass gives for that cost.
        for _ in range(2):
            tree = cls._at_price(drafts, gains, shifted, bounds.slots, price)
            price = tree.promise / (fixed + tree.rows)
        while (tree := cls._at_price(drafts, gains, shifted, bounds.slots, price)).rows > bounds.rows:
            price *= 1.5
        return tree

    @classmethod
    def _at_price(
        cls, drafts: Sequence[Sequence[Draft]], gains: Sequence[float], shifted: bool, slots: int, price: float
    ) -> "Tree":
        tree, reach = cls([Node(None, 0, 1.0)], [], 1, 1.0), 1.0
        for depth, for_slot in enumerate(drafts[: slots - 1], 1):
            parent = tree.trunk[-1]
            for rank, draft in enumerate(for_slot):
                if (accept_prob := min(reach * draft.accept_prob, parent.ends)) >= price:
                    node = parent.children[draft.id] = Node(draft, depth, accept_prob)
                    (tree.sides if rank else tree.trunk).append(node)
                    parent.ends -= accept_prob
                    tree.rows, tree.promise = tree.rows + 1, tree.promise + accept_prob
            if tree.trunk[-1] is parent:
                break
            reach = tree.trunk[-1].ends
        for node in tree.trunk + tree.sides:
            # A guess for the last slot is no gain: the check that reaches it fills it anyway.
            worth = [node.ends * gain for gain in gains[: max(slots - node.depth - 2, 0)] if node.ends * gain >= price]
            if sum(worth) >= price * (rows := _masks(len(worth), shifted)):
                node.guesses, tree.rows, tree.promise = len(worth), tree.rows + rows, tree.promise + sum(worth)
        return tree

    def lay_out(self, stem: Pass, mask_id: int, shifted: bool) -> tuple[Pass, list[int]]:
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
            assert node.draft
            node.output = len(outputs)
            add_row(node.draft.id, len(ids) + 1, skip, node.depth, mask=False)

        def add_masks(node: Node, skip: tuple[int, int]) -> None:
            node.guess_outputs = range(len(outputs), len(outputs) + node.guesses)
            seen = len(ids) + (masks := _masks(node.guesses, shifted))
            for guess in range(node.guesses - masks, node.guesses):
                add_row(mask_id, seen, skip, node.depth + 1 + guess if guess >= 0 else None, mask=True)

        for node in self.trunk[1:]:
            add_node(node, (0, 0))
        trunk_rows = len(ids)
        for node in self.trunk:
            add_masks(node, (stem.stop + node.depth, stem.start + len(ids)))
        for node in self.sides:
            skip = (stem.stop + node.depth - 1, stem.start + len(ids))
            add_node(node, skip)
            add_masks(node, skip)

        return Pass(ids, stem.start, kv_end, outputs, None, use_lora, kv_skip, trunk_rows), slots


class Bounds(NamedTuple):
    slots: int  # that are open
    rows: int  # that the cache has room for


def _masks(guesses: int, shifted: bool) -> int:
    """Without a shift, the first mask stands in the slot that the node itself fills."""
    return guesses and guesses + (not shifted)
