"""The scheme in which the noise is random tokens, not masks, in a block after causal text: answers and reads.

Each pass predicts a whole block. The surest slots keep a draw from their prediction, and the others get fresh noise.
So nothing is settled before the block is, and until then the surest slots show as drafts. Which slots are kept is the
entropy-bounded rule of arXiv 2505.24857.
"""

import math
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor
from torch.distributions import Categorical

from lfm2_diffusion.backends.passes import NoisePass, Sampling, Traits
from lfm2_diffusion.backends.sampler import nucleus_weights, sample_tokens
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.decoder import Decoder, logits_of
from lfm2_diffusion.decoding.masked.scheme import NEED_A_CAUSAL_MODE
from lfm2_diffusion.decoding.params import DenoisingParams, SamplingParams
from lfm2_diffusion.decoding.prefill import Prefill
from lfm2_diffusion.decoding.scheme import Pace, Scheme, Slots

COLDEST_SCALE = 0.01  # of the schedule, by a request's temperature: far below it, logits overflow
NEVER = -1e30  # a logit; finite, so that a row with nothing else left still has a distribution


@dataclass(frozen=True, kw_only=True)
class UniformNoise(Scheme):
    """Its fields are the schedule of one block. Entropies are in nats, after the temperature."""

    shapes = False  # nothing settles before its block does
    refuses: ClassVar[Mapping[str, str]] = NEED_A_CAUSAL_MODE | dict.fromkeys(
        (
            *("repetition_penalty", "frequency_penalty", "presence_penalty", "loop_penalty", "logit_bias"),
            *("min_tokens", "ignore_eos"),
        ),
        "This model has its own sampler",
    )
    orders = ("confidence", "entropy", "left_to_right")

    steps: int
    hottest: float
    coldest: float
    entropy_bound: float  # of the slots kept in one pass, less the least sure of them
    # A block is finished early once its likeliest tokens have stood so many steps, below this mean entropy.
    stable_steps: int
    finished_entropy: float

    def temperature(self, share_left: float) -> float:
        return self.coldest + (self.hottest - self.coldest) * share_left

    def widest_read(self, block_size: int, max_canvas: int) -> int:
        return block_size

    def seeded(self, seed: Slots, pinned: Collection[int]) -> tuple[Slots, Slots]:
        """Ids that are not pinned are only a start."""
        return tuple(token if slot in pinned else None for slot, token in enumerate(seed)), seed

    def usual_steps(self, slots: int, block_size: int, steps_per_token: float) -> int:
        """A block that the canvas cuts short has as many steps as any."""
        return math.ceil(slots / block_size) * self.steps

    def pace(self, slots: int, block_size: int, steps: int, is_exact: bool) -> Pace:
        """Exact steps are each block's, as in vLLM."""
        steps = super().pace(slots, block_size, steps, is_exact).steps
        return Pace(steps, steps if is_exact else math.ceil(steps / math.ceil(slots / block_size)))

    def generate(self, canvas: Canvas, traits: Traits) -> Decoder:
        return self._denoise(canvas, traits, scores_fixed=False)

    def read(self, canvas: Canvas, traits: Traits, pinned: Collection[int]) -> Decoder:
        """The pinned slots are the canvas's fixed ones."""
        return self._denoise(canvas, traits, scores_fixed=True)

    def _denoise(self, canvas: Canvas, traits: Traits, scores_fixed: bool) -> Decoder:
        """A block keeps its width past the end of the canvas, so `max_tokens` cuts an answer and does not change it."""
        prefill, width = Prefill(canvas), canvas.params.denoising.block_size
        rng = torch.Generator(traits.device).manual_seed(canvas.params.sampling.seed % 2**64)
        for start in range(0, len(canvas.ids), width):
            canvas.block = range(start, min(start + width, len(canvas.ids)))
            if canvas.masked(canvas.block) or scores_fixed:
                yield from prefill.extend(start)
                yield from self._denoise_block(canvas, rng, scores_fixed)

    def _denoise_block(self, canvas: Canvas, rng: torch.Generator, scores_fixed: bool) -> Decoder:
        """Takes random numbers in the order that `transformers` does, so that one seed gives both the same answer."""
        params, first = canvas.params, canvas.block.start
        width, steps, start = params.denoising.block_size, params.denoising.block_steps, canvas.offset + first

        def row_of(ids: Sequence[int | None]) -> Tensor:
            """The block's part of `ids`, with -1 where they say nothing."""
            part = [-1 if token is None else token for token in ids[first : first + width]]
            return torch.tensor(part + [-1] * (width - len(part)), device=rng.device)

        def noise() -> Tensor:
            return torch.randint(params.special.vocab_size, (width,), generator=rng, device=rng.device)

        fixed, seeded = row_of([*params.canvas, *params.prompt.tail_ids]), row_of(params.denoising.start_ids)
        free = fixed < 0
        ids = torch.where(free, torch.where(seeded < 0, noise(), seeded), fixed)
        tempered, scale = None, max(params.sampling.temperature or 1, COLDEST_SCALE)
        earlier: deque[list[int]] = deque(maxlen=self.stable_steps)
        for left in range(steps, 0, -1):
            rows = (ids.tolist(), start, [start + width] * width, range(width))
            logits = torch.as_tensor((yield from logits_of(NoisePass(*rows, None, self_conditioning_logits=tempered))))
            tempered = _restricted(logits / (self.temperature(left / steps) * scale), canvas, fixed)
            predicted = Categorical(logits=tempered, validate_args=False)
            entropy, likeliest = predicted.entropy(), tempered.argmax(-1).tolist()
            kept = _kept(entropy, logits, params.denoising, self.entropy_bound) | ~free

            is_stable = earlier.count(likeliest) == self.stable_steps
            finished = (
                left == 1 or not free.any() or (is_stable and entropy[free].mean().item() < self.finished_entropy)
            )
            earlier.append(likeliest)
            _show(canvas, logits, likeliest, kept.tolist(), finished, scores_fixed)
            # Also after the last pass: the next block's noise comes after these numbers.
            drawn = torch.multinomial(_weights(tempered, predicted, params.sampling), 1, generator=rng)[:, 0]
            ids = torch.where(kept, drawn, noise())
            if finished:
                return


def _weights(logits: Tensor, predicted: Categorical, params: SamplingParams) -> Tensor:
    narrowing = Sampling(temperature=1, top_p=params.top_p, top_k=params.top_k, min_p=params.min_p)
    return predicted.probs if narrowing == Sampling(temperature=1) else nucleus_weights(logits, narrowing)


def _restricted(logits: Tensor, canvas: Canvas, fixed: Tensor) -> Tensor:
    """Takes out of `logits` what the request rules out. A fixed slot becomes certain of its token."""
    params = canvas.params
    # An answer must not end before the text that the caller fixed.
    logits[: max(canvas.last_fixed - canvas.block.start, 0), list(params.stopping.ids)] = NEVER
    if params.sampling.constrained:
        possible = fixed.new_tensor(params.sampling.logprob_token_ids)
        logits = torch.full_like(logits, -torch.inf).index_copy_(1, possible, logits[:, possible])
    (rows,) = torch.where(fixed >= 0)
    logits[rows] = -torch.inf
    logits[rows, fixed[rows]] = 0
    return logits


def _kept(entropy: Tensor, logits: Tensor, params: DenoisingParams, bound: float) -> Tensor:
    """Slots drawn in one pass do not know of each other, and the entropy before the last of them bounds the harm."""
    order = entropy.argsort() if params.order != "left_to_right" else torch.arange(len(entropy), device=entropy.device)
    ranked = entropy[order]
    kept = (ranked.cumsum(0) - ranked <= bound)[order.argsort()]
    return kept | (logits.softmax(-1).amax(-1) >= params.threshold) if params.threshold < 1 else kept


def _show(
    canvas: Canvas, logits: Tensor, likeliest: list[int], kept: list[bool], finished: bool, scores_fixed: bool
) -> None:
    block, drafts = canvas.block, {}
    sampling = replace(canvas.sampling(()), temperature=0.0, scored_ids=likeliest[: len(block)])
    for slot, sample, sure in zip(block, sample_tokens(logits[: len(block)], sampling), kept, strict=False):
        free = canvas.params.canvas[slot] is None
        if free or scores_fixed:
            canvas.samples[slot] = sample
        if free and finished:
            canvas.reveal(slot)
        elif free and sure:
            drafts[slot] = sample.id
    canvas.show(drafts)
