"""The scheme in which the noise is random tokens, not masks, in a block after causal text: answers and reads.

Each pass predicts a whole block. The surest slots keep a draw from their prediction, and the others get fresh noise.
So nothing is settled before the block is, and until then the surest slots show as drafts. Which slots are kept is the
entropy-bounded rule of arXiv 2505.24857.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.distributions import Categorical

from lfm2_diffusion.backends.passes import NoisePass, Sampling, Traits
from lfm2_diffusion.backends.sampler import nucleus_weights, sample_tokens
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.plan import Plan
from lfm2_diffusion.decoding.prefill import Prefill
from lfm2_diffusion.decoding.schemes.scheme import Decoder, Scheme
from lfm2_diffusion.errors import RequestError
from lfm2_diffusion.models.config import ModelConfig
from lfm2_diffusion.tasks import sampling as steering
from lfm2_diffusion.tasks.request import Read, Request

COLDEST_SCALE = 0.01  # of the schedule, by a request's temperature: far below it, logits overflow
NEVER = -1e30  # a logit; finite, so that a row with nothing else left still has a distribution


@dataclass(frozen=True, kw_only=True)
class UniformNoise(Scheme):
    """Its fields are the schedule of one block. Entropies are in nats, after the temperature."""

    takes_shapes = False

    steps: int
    hottest: float
    coldest: float
    entropy_bound: float  # of the slots kept in one pass, less the least sure of them
    # A block is finished early once its likeliest tokens have stood so many steps, below this mean entropy.
    stable_steps: int
    finished_entropy: float

    def temperature(self, share_left: float) -> float:
        return self.coldest + (self.hottest - self.coldest) * share_left

    def adjust(self, config: ModelConfig, request: Request, read: Read, slots: int) -> Request:
        """A block that the canvas cuts short has as many steps as any."""
        request = super().adjust(config, request, read, slots)
        steering.refuse(request, steering.PENALTIES + steering.LENGTHS, "This model has its own sampler")
        if request.order not in ("confidence", "entropy", "left_to_right"):
            raise RequestError("order", "This model has its own sampler, and cannot honour that order.")
        width = read.length or len(read.canvas or ()) or request.block_size or config.block_size
        if read.read_only:
            width = slots
        usual = None if read.read_only else math.ceil(slots / width) * self.steps
        return request.model_copy(update={"block_size": width, "steps": request.steps or usual})

    def widest_read(self, config: ModelConfig) -> int:
        return config.block_size

    def held(self, given: list[int | None], read: Read) -> list[int | None]:
        """Ids that are not pinned are only where the denoising starts."""
        return [token if slot in read.pinned else None for slot, token in enumerate(given)]

    def decoder(self, config: ModelConfig, canvas: Canvas, traits: Traits) -> Decoder:
        """A block keeps its width past the end of the canvas, so `max_tokens` cuts an answer and does not change it."""
        plan, prefill = canvas.plan, Prefill(canvas)
        starts = range(0, len(canvas.ids), plan.block_size)
        steps = plan.steps if plan.read.max_steps else math.ceil(plan.steps / len(starts))  # of each block
        rng = torch.Generator(traits.device).manual_seed(plan.seed % 2**64)
        for start in starts:
            block = canvas.block = range(start, min(start + plan.block_size, len(canvas.ids)))
            if canvas.masked(block) or plan.read.read_only:
                yield from prefill.extend(start)
                yield from _denoise_block(self, config, canvas, steps, rng)


def _denoise_block(
    schedule: UniformNoise, config: ModelConfig, canvas: Canvas, steps: int, rng: torch.Generator
) -> Decoder:
    """Takes random numbers in the order that `transformers` does, so that one seed gives both the same answer."""
    plan, block = canvas.plan, canvas.block
    width, position = plan.block_size, len(plan.prompt_ids) + block.start

    def row_of(ids: Sequence[int | None]) -> Tensor:
        """The block's part of `ids`, with -1 where they say nothing."""
        part = [-1 if token is None else token for token in ids[block.start : block.start + width]]
        return torch.tensor(part + [-1] * (width - len(part)), device=rng.device)

    def noise() -> Tensor:
        return torch.randint(config.vocab_size, (width,), generator=rng, device=rng.device)

    fixed = row_of([*plan.canvas, *plan.tail_ids])
    seeded = row_of([None if token == config.mask_id else token for token in plan.read.canvas or ()])
    free = fixed < 0
    ids = torch.where(free, torch.where(seeded < 0, noise(), seeded), fixed)
    self_conditioning_logits, scale = None, max(plan.temperature or 1, COLDEST_SCALE)
    narrowing = Sampling(temperature=1, top_p=plan.top_p, top_k=plan.top_k, min_p=plan.min_p)
    narrows = narrowing != Sampling(temperature=1)
    earlier: deque[list[int]] = deque(maxlen=schedule.stable_steps)
    for left in range(steps, 0, -1):
        logits = yield NoisePass(
            ids.tolist(),
            position,
            [position + width] * width,
            range(width),
            None,
            self_conditioning_logits=self_conditioning_logits,
        )
        self_conditioning_logits = _restricted(logits / (schedule.temperature(left / steps) * scale), canvas, fixed)
        predicted = Categorical(logits=self_conditioning_logits, validate_args=False)
        entropy, likeliest = predicted.entropy(), self_conditioning_logits.argmax(-1).tolist()
        kept = _kept(entropy, logits, plan, schedule.entropy_bound) | ~free

        stable = earlier.count(likeliest) == schedule.stable_steps
        finished = left == 1 or not free.any() or (stable and float(entropy[free].mean()) < schedule.finished_entropy)
        earlier.append(likeliest)
        _show(canvas, logits, likeliest, kept.tolist(), finished)
        # Also after the last pass: the next block's noise comes after these numbers.
        drawn = torch.multinomial(
            nucleus_weights(self_conditioning_logits, narrowing) if narrows else predicted.probs, 1, generator=rng
        )[:, 0]
        ids = torch.where(kept, drawn, noise())
        if finished:
            return


def _restricted(self_conditioning_logits: Tensor, canvas: Canvas, fixed: Tensor) -> Tensor:
    """Takes out of `self_conditioning_logits` what the request rules out. A fixed slot becomes certain of its token."""
    plan = canvas.plan
    # An answer must not end before the text that the caller fixed.
    self_conditioning_logits[: max(canvas.last_fixed - canvas.block.start, 0), list(plan.stopping.ids)] = NEVER
    if plan.constrained:
        watched = fixed.new_tensor(plan.logprob_token_ids)
        self_conditioning_logits = torch.full_like(self_conditioning_logits, -torch.inf).index_copy_(
            1, watched, self_conditioning_logits[:, watched]
        )
    (rows,) = torch.where(fixed >= 0)
    self_conditioning_logits[rows] = -torch.inf
    self_conditioning_logits[rows, fixed[rows]] = 0
    return self_conditioning_logits


def _kept(entropy: Tensor, logits: Tensor, plan: Plan, bound: float) -> Tensor:
    """Slots drawn in one pass do not know of each other, and the entropy before the last of them bounds the harm."""
    order = entropy.argsort() if plan.order != "left_to_right" else torch.arange(len(entropy), device=entropy.device)
    ranked = entropy[order]
    kept = (ranked.cumsum(0) - ranked <= bound)[order.argsort()]
    return kept | (logits.softmax(-1).amax(-1) >= plan.threshold) if plan.threshold < 1 else kept


def _show(canvas: Canvas, logits: Tensor, likeliest: list[int], kept: list[bool], finished: bool) -> None:
    plan, block = canvas.plan, canvas.block
    sampling = replace(canvas.sampling(()), temperature=0.0, scored_ids=likeliest[: len(block)])
    drafts = {}
    for slot, sample, sure in zip(block, sample_tokens(logits[: len(block)], sampling), kept, strict=False):
        free = plan.canvas[slot] is None
        if free or plan.read.read_only:
            canvas.samples[slot] = sample
        if free and finished:
            canvas.reveal(slot)
        elif free and sure:
            drafts[slot] = sample.id
    canvas.show(drafts)
