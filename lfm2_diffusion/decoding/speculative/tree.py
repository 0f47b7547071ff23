"""One pass that verifies drafts and makes the next ones (TiDAR, arXiv 2511.08923), and how many rows are worth it.

    trunk      the  big  red          the last settled token, then the likeliest drafts: causal rows
    branches    |    |    '-- _ _     masks that guess what follows, in case acceptance ends here
                |    '-- blue _       a second draft for a slot, and its masks
                '-- _ _ _

A branch sees the trunk up to where it leaves it, and itself. The trunk sees no branch.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from lfm2_diffusion.backends.passes import Pass
from lfm2_diffusion.decoding.denoiser import Denoiser

# A pass costs its rows and a fixed part, which is so many times the kernel's ridge: arithmetic and reading overlap.
FIXED_COST = 2.5


class Draft(NamedTuple):
    id: int
    accept_prob: float  # if all before it are accepted


class Branches(NamedTuple):
    drafter: Denoiser
    gains: Sequence[float]  # the tokens that a branch's first, second, ... guess adds to the next pass


@dataclass(eq=False)
class Node:
    """A causal row, and the masks behind it."""

    draft: Draft | None  # None for the last settled token
    depth: int  # its output is for the slot so many past the first open one
    ends: float  # the probability that acceptance ends here
    children: dict[int, "Node"] = field(default_factory=dict)  # by id
    masks: Sequence[int] = ()
    guesses: int = 0  # the last so many masks guess the slots after that of its own output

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
        cls, drafts: Sequence[Sequence[Draft]], branches: Branches | None, ridge_rows: float, slots: int, room: int
    ) -> "Tree":
        """For so many open `slots`, in a KV cache with `room` for so many rows. `drafts` are by slot."""

        def at_price(price: float) -> Tree:
            tree = cls([Node(None, 0, 1.0)], [], 1, 1.0)
            tree._add_drafts(drafts[: slots - 1], price)
            if branches:
                tree._add_branches(branches, slots, price)
            return tree

        price = 1 / (fixed := FIXED_COST * ridge_rows)
        # A row is worth its cost if it promises as many tokens as the pass gives for that cost.
        for _ in range(2):
            tree = at_price(price)
            price = tree.promise / (fixed + tree.rows)
        while (tree := at_price(price)).rows > room:
            price *= 1.5
        return tree

    def _add_drafts(self, drafts: Sequence[Sequence[Draft]], price: float) -> None:
        reach = 1.0
        for depth, for_slot in enumerate(drafts, 1):
            parent = self.trunk[-1]
            for rank, draft in enumerate(for_slot):
                if (promise := min(reach * draft.accept_prob, parent.ends)) >= price:
                    node = parent.children[draft.id] = Node(draft, depth, promise)
                    (self.sides if rank else self.trunk).append(node)
                    parent.ends -= promise
                    self.rows, self.promise = self.rows + 1, self.promise + promise
            if self.trunk[-1] is parent:
                return
            reach = self.trunk[-1].ends

    def _add_branches(self, branches: Branches, slots: int, price: float) -> None:
        for node in self.trunk + self.sides:
            # A guess for the last slot is no gain: the pass that reaches it fills it anyway.
            gains = branches.gains[: max(slots - node.depth - 2, 0)]
            worth = [node.ends * gain for gain in gains if node.ends * gain >= price]
            if sum(worth) >= price * len(masks := branches.drafter.branch(len(worth))):
                node.masks, node.guesses = masks, len(worth)
                self.rows, self.promise = self.rows + len(masks), self.promise + sum(worth)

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
            assert node.draft
            node.output = len(outputs)
            add_row(node.draft.id, len(ids) + 1, skip, node.depth, mask=False)

        def add_masks(node: Node, skip: tuple[int, int]) -> None:
            node.guess_outputs = range(len(outputs), len(outputs) + node.guesses)
            seen = len(ids) + len(node.masks)
            for guess, token in enumerate(node.masks, node.guesses - len(node.masks)):
                add_row(token, seen, skip, node.depth + 1 + guess if guess >= 0 else None, mask=True)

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
