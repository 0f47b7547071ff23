"""Which guesses become part of the answer after a denoise pass."""

import math
from collections.abc import Mapping, Sequence

from lfm2_diffusion.backends.passes import Choice
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.request import Order


def pick_slots(
    confidence: Mapping[int, float], budget: int, threshold: float, order: Order, neighbour_rule: bool
) -> list[int]:
    """Enough slots to finish within `budget` passes, so at least one, and any others that reach `threshold`.

    The surest go first, as in MaskGIT (arXiv 2202.04200). The threshold is Fast-dLLM's (arXiv 2505.22618).
    Neighbours guessed in one pass do not know of each other and tend to say the same word twice, so the neighbour
    rule takes both only when the budget forces it.
    """
    quota = math.ceil(len(confidence) / budget)
    sure = {slot for slot, value in confidence.items() if threshold < 1 and value >= threshold}
    if order == "left_to_right":
        slots = sorted(confidence)
        return slots[: max(quota, next((rank for rank, slot in enumerate(slots) if slot not in sure), len(slots)))]

    ranking = sorted(confidence, key=lambda slot: (-confidence[slot], slot))
    taken: set[int] = set()
    for slot in ranking:
        if (slot in sure or len(taken) < quota) and not (neighbour_rule and {slot - 1, slot + 1} & taken):
            taken.add(slot)
    rest = [slot for slot in ranking if slot not in taken]
    return sorted([*taken, *rest[: max(quota - len(taken), 0)]])


def reveal_some(canvas: Canvas, slots: Sequence[int], guesses: Sequence[Choice], budget: int, neighbours: bool) -> None:
    """Notes a guess for each of `slots`, and reveals those that `pick_slots` takes."""
    for slot, guess in zip(slots, guesses, strict=True):
        canvas.guess(slot, guess)
    confidence = {slot: math.exp(noted.logprob) for slot in slots if (noted := canvas.choices[slot])}
    if canvas.frontier in confidence:  # its guess alone is known to fit
        confidence[canvas.frontier] = math.inf
    for slot in pick_slots(confidence, max(budget, 1), canvas.plan.threshold, canvas.plan.order, neighbours):
        canvas.reveal(slot)
