"""Diffusion for a model whose noise is random tokens, not masks: answers and reads.

Each pass predicts a whole block. The surest slots keep a draw from their prediction, and the others get fresh noise.
So nothing is settled before the block is, and until then the surest slots show as drafts.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.distributions import Categorical

from lfm2_diffusion.backends.choosing import choose
from lfm2_diffusion.backends.passes import Sampling
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.plan import Plan
from lfm2_diffusion.models.card import Card
from lfm2_diffusion.models.model import Context, NoiseBackend, NoisePass

NEVER = -1e30  # a logit; finite, so that a row with nothing else left still has a distribution


def denoise(context: Context, card: Card, canvas: Canvas) -> Iterator[None]:
    """A block keeps its width past the end of the canvas, so `max_tokens` cuts an answer and does not change it."""
    plan = canvas.plan
    assert isinstance(context.backend, NoiseBackend)
    starts = range(0, len(canvas.ids), plan.block_size)
    steps = plan.steps if plan.read.max_steps else math.ceil(plan.steps / len(starts))  # of each block
    chance = torch.Generator(context.backend.device).manual_seed(plan.seed % 2**64)
    for start in starts:
        block = canvas.block = range(start, min(start + plan.block_size, len(canvas.ids)))
        if canvas.masked(block) or plan.read.read_only:
            yield from context.run_causal(canvas.sequence()[: len(plan.prompt_ids) + start], 0, Sampling())
            yield
            yield from _denoise_block(context, card, canvas, steps, chance)


def _denoise_block(context: Context, card: Card, canvas: Canvas, steps: int, chance: torch.Generator) -> Iterator[None]:
    """Takes random numbers in the order that `transformers` does, so that one seed gives both the same answer."""
    plan, block, schedule = canvas.plan, canvas.block, card.noise
    assert schedule is not None
    width, position = plan.block_size, len(plan.prompt_ids) + block.start

    def row_of(ids: Sequence[int | None]) -> Tensor:
        """The block's part of `ids`, with -1 where they say nothing."""
        part = [-1 if token is None else token for token in ids[block.start : block.start + width]]
        return torch.tensor(part + [-1] * (width - len(part)), device=chance.device)

    def noise() -> Tensor:
        return torch.randint(card.vocabulary, (width,), generator=chance, device=chance.device)

    fixed = row_of([*plan.canvas, *plan.tail_ids])
    seeded = row_of([None if token == card.mask_id else token for token in plan.read.canvas or ()])
    free = fixed < 0
    ids = torch.where(free, torch.where(seeded < 0, noise(), seeded), fixed)
    belief = None
    earlier: deque[list[int]] = deque(maxlen=schedule.stable_steps)
    for left in range(steps, 0, -1):
        logits = context.logits(
            NoisePass(ids.tolist(), position, [position + width] * width, range(width), belief=belief)
        )
        belief = _restricted(logits / schedule.temperature(left / steps), canvas, fixed)
        predicted = Categorical(logits=belief, validate_args=False)
        entropy, likeliest = predicted.entropy(), belief.argmax(-1).tolist()
        kept = _kept(entropy, logits, plan, schedule.entropy_bound) | ~free

        stable = earlier.count(likeliest) == schedule.stable_steps
        finished = left == 1 or not free.any() or (stable and float(entropy[free].mean()) < schedule.finished_entropy)
        earlier.append(likeliest)
        _show(canvas, logits, likeliest, kept.tolist(), finished)
        yield
        # Also after the last pass: the next block's noise comes after these numbers.
        drawn = torch.multinomial(predicted.probs, 1, generator=chance)[:, 0]
        ids = torch.where(kept, drawn, noise())
        if finished:
            return


def _restricted(belief: Tensor, canvas: Canvas, fixed: Tensor) -> Tensor:
    """Takes out of `belief` what the request rules out. A fixed slot becomes certain of its token."""
    plan = canvas.plan
    if not plan.read.read_only:  # an answer must not end before the text that the caller fixed
        belief[: max(canvas.last_fixed - canvas.block.start, 0), list(plan.end_ids)] = NEVER
    if plan.read.constrained:
        watched = fixed.new_tensor(plan.watched_ids)
        belief = torch.full_like(belief, -torch.inf).index_copy_(1, watched, belief[:, watched])
    (rows,) = torch.where(fixed >= 0)
    belief[rows] = -torch.inf
    belief[rows, fixed[rows]] = 0
    return belief


def _kept(entropy: Tensor, logits: Tensor, plan: Plan, bound: float) -> Tensor:
    """Slots drawn in one pass do not know of each other, and the entropy before the last of them bounds the harm."""
    order = entropy.argsort() if plan.order == "confidence" else torch.arange(len(entropy), device=entropy.device)
    ranked = entropy[order]
    kept = (ranked.cumsum(0) - ranked <= bound)[order.argsort()]
    return kept | (logits.softmax(-1).amax(-1) >= plan.threshold) if plan.threshold < 1 else kept


def _show(canvas: Canvas, logits: Tensor, likeliest: list[int], kept: list[bool], finished: bool) -> None:
    plan, block = canvas.plan, canvas.block
    sampling = Sampling(
        alternatives=plan.alternatives,
        watched_ids=plan.watched_ids,
        constrained=plan.read.constrained,
        given_ids=likeliest[: len(block)],
    )
    before, canvas.drafts = canvas.drafts, {}
    for slot, choice, sure in zip(block, choose(logits[: len(block)], sampling), kept, strict=False):
        free = plan.canvas[slot] is None
        if free or plan.read.read_only:
            canvas.choices[slot] = choice
        if free and (sure or finished):
            if before.get(slot) != choice.id:
                canvas.revealed.append(slot)
            if finished:
                canvas.ids[slot] = choice.id
            else:
                canvas.drafts[slot] = choice.id
