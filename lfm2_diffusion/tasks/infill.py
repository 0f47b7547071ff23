"""Gaps that find their own length, one after another from the left.

A gap has its largest number of slots. Those that it does not need are settled as the mask id, which has no text and
which the model is not shown.
"""

import math
import random
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from itertools import takewhile
from statistics import fmean
from typing import Any, NamedTuple, TypeAlias

from lfm2_diffusion.backends.passes import Pass, SampledToken, Sampling
from lfm2_diffusion.decoding.blocks import Denoiser
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.denoiser import Sight
from lfm2_diffusion.decoding.plan import PlannedGap
from lfm2_diffusion.decoding.prefill import Prefill
from lfm2_diffusion.decoding.schemes.scheme import Decoder
from lfm2_diffusion.structured.grammar import GrammarMatcher
from lfm2_diffusion.tasks.distributions import Distributions, draw

FIRST_TOKENS = 4  # that candidates begin with
FOLLOWING_TOKENS = 16  # that a candidate is judged by
LENGTHS = (*range(1, 13), 16, 24, 32, 48, 64)  # that are tried as masks
EXPECTED_TOKENS = 2


class Filling(NamedTuple):
    samples: Sequence[SampledToken]
    is_whole: bool  # or else it ran out of room


Search: TypeAlias = Generator[Pass, Any, Filling]


def fill(canvas: Canvas, search: Callable[[PlannedGap], Search], end_id: int) -> Decoder:
    """The canvas's last slot is for the end, which does not come if a gap ran out of room."""
    whole = True
    for gap in canvas.plan.gaps:
        canvas.block = gap.slots
        filling = yield from search(gap)
        whole &= filling.is_whole
        unused = [SampledToken(canvas.mask_id, 0.0)] * (len(gap.slots) - len(filling.samples))
        for slot, sample in zip(gap.slots, [*filling.samples, *unused], strict=True):
            canvas.reveal(slot, sample)
    canvas.reveal(len(canvas.ids) - 1, SampledToken(end_id if whole else canvas.mask_id, 0.0))


def by_likelihood(canvas: Canvas, prefill: Prefill, denoiser: Denoiser, gap: PlannedGap) -> Search:
    """For a causal model: a few candidates, cut at every length, and the one that makes the whole text likeliest.

    One pass scores a cut and finds the next token. A candidate ends once it is less likely than the best whole text.
    """
    plan, following = canvas.plan, _following(canvas, gap)
    proposed = yield from _proposals(canvas, prefill, denoiser, gap, following)
    found: list[tuple[float, Filling]] = []
    longest = Filling((), is_whole=False)
    candidates: list[tuple[list[SampledToken], GrammarMatcher | None]] = [([], gap.grammar.start())]
    while candidates:
        tried, matcher = candidates.pop()
        likelihood = sum(sample.logprob for sample in tried)
        if not matcher or any(likelihood < best for best, _ in found):
            continue
        _show(canvas, gap, tried)
        ids = [*(sample.id for sample in tried), *following[:-1]]
        logits = yield from prefill.logits_after(gap.slots.start, ids, max(len(following), 1))
        logprobs = Distributions(logits)
        going_on = matcher.going_on if len(tried) < len(gap.slots) else None
        if _may_end(gap, matcher, len(tried)):
            found.append((likelihood + logprobs.of_text(following), Filling(tried, is_whole=True)))
        if len(tried) > len(longest.samples):
            longest = Filling(tried, is_whole=False)
        if going_on:
            if penalties := canvas.penalties(ids[: len(tried)]):  # they bear on what is written, not on fixed text
                logprobs = Distributions(logits[:1], penalties)
            best = logprobs.likeliest(1 if tried else FIRST_TOKENS, going_on)
            nexts = [*dict.fromkeys(([] if tried else proposed) + best)][::-1]
            candidates += [([*tried, one], matcher.after(one.id)) for one in logprobs.samples(nexts, plan)]

    rng = random.Random(f"{plan.seed} {gap.slots.start}")
    return found[draw([score for score, _ in found], plan, rng)][1] if found else longest


def _proposals(
    canvas: Canvas, prefill: Prefill, denoiser: Denoiser, gap: PlannedGap, following: list[int]
) -> Generator[Pass, Any, list[int]]:
    """First tokens from the denoiser, which sees what they must lead up to."""
    proposed: list[int] = []
    yield from prefill.extend(gap.slots.start)
    *before, lead = canvas.text_before(gap.slots.start)
    prefill.cut(len(before))
    sampling = Sampling(top_logprobs=FIRST_TOKENS // 2, bitmasks=[gap.grammar.start().going_on])
    for masks in range(1, min(len(gap.slots), 2) + 1) if sampling.bitmasks[0] else ():
        rows = [lead, *[canvas.mask_id] * masks, *following]
        kv_end, use_lora = [len(before) + len(rows)] * len(rows), [denoiser.use_lora] * len(rows)
        [guess] = yield Pass(rows, len(before), kv_end, [1 - denoiser.shifted], sampling, use_lora)
        proposed += _possible(guess)
    return proposed


def _possible(sample: SampledToken) -> list[int]:
    return [token for token, logprob in sample.alternatives if logprob > -math.inf]


def by_confidence(canvas: Canvas, sight: Sight, gap: PlannedGap) -> Search:
    """For any other: the number of masks that it is surest of (arXiv 2602.00476), filled from the left.

    The next few tokens are masked too while a length is tried: the model should expect them just there.
    """
    sureness = {}
    before, expected = canvas.text_before(gap.slots.start), _following(canvas, gap)[:EXPECTED_TOKENS]

    def pass_over(ids: Sequence[int], masks: int, hidden: int, outputs: int, sampling: Sampling) -> Pass:
        text = [*before, *ids, *[canvas.mask_id] * (masks + hidden), *gap.after[hidden:]]
        first = len(before) + len(ids) - len(canvas.plan.prompt_ids)
        return sight.pass_over(canvas, text, range(first, first + outputs), sampling)

    least = max(gap.min_tokens, 1)
    lengths = sorted({gap.min_tokens, *(length for length in LENGTHS if least <= length <= len(gap.slots))})
    for length in lengths if len(lengths) > 1 else ():
        if outputs := length + len(expected):
            guesses = yield pass_over(
                (), length, len(expected), outputs, Sampling(scored_ids=[None] * length + expected)
            )
            _show(canvas, gap, guesses[:length])
            logprobs = [guess.logprob for guess in guesses]
            sureness[length] = fmean(logprobs[:length] or [0]) + sum(logprobs[length:])
    if not (length := max(sureness, key=sureness.__getitem__, default=least)):
        return Filling((), is_whole=True)

    tried: list[SampledToken] = []
    matcher, whole = gap.grammar.start(), None
    while len(tried) < len(gap.slots) and (len(tried) < length or not whole) and (going_on := matcher.going_on):
        penalties = canvas.penalties([one.id for one in tried])
        sampling = replace(canvas.sampling([gap.slots[len(tried)]]), bitmasks=[going_on], penalties=penalties)
        tried += yield pass_over([one.id for one in tried], max(length - len(tried), 1), 0, 1, sampling)
        _show(canvas, gap, tried)
        matcher = matcher.after(tried[-1].id) or matcher
        if _may_end(gap, matcher, len(tried)):
            whole = Filling(list(tried), is_whole=True)
    return whole or Filling(tried, is_whole=False)


def _may_end(gap: PlannedGap, matcher: GrammarMatcher, length: int) -> bool:
    if not length:
        return not gap.min_tokens
    return matcher.is_whole and (length >= gap.min_tokens or not matcher.going_on)


def _following(canvas: Canvas, gap: PlannedGap) -> list[int]:
    """Up to the next gap."""
    return list(takewhile(lambda token: token != canvas.mask_id, gap.after[:FOLLOWING_TOKENS]))


def _show(canvas: Canvas, gap: PlannedGap, guesses: Sequence[SampledToken]) -> None:
    canvas.samples[gap.slots.start : gap.slots.stop] = [*guesses, *[None] * (len(gap.slots) - len(guesses))]
