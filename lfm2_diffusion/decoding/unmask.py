"""Which guesses become part of the answer after a denoise pass."""

import math
import random
from collections.abc import Collection, Sequence

from lfm2_diffusion.backends.passes import SampledToken
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.orders import RANKINGS, Guess, Ranking
from lfm2_diffusion.decoding.params import DecodeParams

LAST_TIME = 0.001


class EvenPace:
    """Spends a block's budget of passes."""

    def __init__(self, budget: int) -> None:
        self.budget = self.left = budget
        self.revealed: dict[int, Guess] = {}  # by slot, for a caller who may mask them again

    def quota(self, masks: int) -> int:
        """How many this pass must reveal."""
        self.left -= 1
        return math.ceil(masks / max(self.left + 1, 1))


class TimedPace(EvenPace):
    """Dream's: masks go as a time falls evenly from 1 to `LAST_TIME`. A step that would reveal none takes no pass."""

    def quota(self, masks: int) -> int:
        while self.left > 1:
            self.left -= 1
            now, then = (LAST_TIME + (1 - LAST_TIME) * left / self.budget for left in (self.left + 1, self.left))
            if count := int(masks * (1 - then / now)):
                return count
        return masks


def pick_slots(
    ranked: Sequence[int], sure: Collection[int], quota: int, neighbour_rule: bool, gapless: bool
) -> list[int]:
    """The first `quota` of `ranked`, and any others that are `sure` (Fast-dLLM, arXiv 2505.22618).

    Neighbours guessed in one pass do not know of each other and tend to say the same word twice, so the neighbour
    rule takes both only when the quota forces it. A `gapless` pick passes over no slot.
    """
    taken: set[int] = set()
    for slot in ranked:
        is_due = len(taken) < quota
        is_apart = not (neighbour_rule and {slot - 1, slot + 1} & taken)
        if ((is_due or slot in sure) and is_apart) or (gapless and is_due):
            taken.add(slot)
        elif gapless:
            break
    rest = [slot for slot in ranked if slot not in taken]
    return sorted([*taken, *rest[: max(quota - len(taken), 0)]])


def pick_guesses(
    params: DecodeParams,
    guesses: Sequence[Guess],
    quota: int,
    due: int | None = None,
    doubtful: Collection[int] = (),
) -> list[int]:
    """The slots to reveal, by the order and the threshold. `due` comes first. No `doubtful` slot is sure."""
    order, threshold = params.denoising.order, params.denoising.threshold
    ranking, last = _ranking(params), doubtful if order == "confidence" else ()
    ranked = sorted(guesses, key=lambda guess: (guess.slot != due, guess.slot in last, -ranking(guess)))
    sure = {guess.slot for guess in guesses if threshold < 1 and guess.confidence >= threshold}.difference(doubtful)
    slots = [guess.slot for guess in ranked]
    return pick_slots(slots, sure, quota, params.denoising.neighbour_rule, gapless=order == "left_to_right")


def reveal_some(
    canvas: Canvas,
    slots: Sequence[int],
    samples: Sequence[SampledToken],
    pace: EvenPace,
    doubtful: Collection[int] = (),
) -> None:
    """Notes a guess for each of `slots`, and settles those that `pick_guesses` takes."""
    guesses = [
        Guess.of(slot, canvas.guess(slot, sample), canvas.params.sampling.likeliest(sample))
        for slot, sample in zip(slots, samples, strict=True)
    ]
    # Under a grammar, the frontier's guess alone is known to fit.
    for slot in pick_guesses(canvas.params, guesses, pace.quota(len(slots)), canvas.frontier, doubtful):
        canvas.reveal(slot)
    if remask := canvas.params.denoising.remask:
        pace.revealed |= {guess.slot: guess for guess in guesses if canvas.ids[guess.slot] is not None}
        for slot in {*remask([*pace.revealed.values()], pace.left)} if pace.left > 0 else ():
            if not pace.revealed.pop(slot, None):
                raise ValueError(f"remask gave the slot {slot}, which is none of those that it was given.")
            canvas.ids[slot] = None
        is_open = canvas.masked(canvas.up_to_end(canvas.block))
        canvas.open_from, pace.left = (min([*is_open, *pace.revealed]), pace.left) if is_open else (None, 0)


def _ranking(params: DecodeParams) -> Ranking:
    if (order := params.denoising.order) == "random":
        return lambda guess: random.Random(f"{params.sampling.seed} {guess.slot} order").random()
    return order if callable(order) else RANKINGS[order]
