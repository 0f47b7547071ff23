"""An answer that is one of some labels. Each is scored as a whole text, so their order decides nothing."""

import math
import random
import sys
from collections.abc import Callable, Generator, Sequence
from typing import TypeAlias

from lfm2_diffusion.backends.passes import Pass, SampledToken
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.frame import shares
from lfm2_diffusion.decoding.schemes.scheme import Decoder
from lfm2_diffusion.tasks.distributions import draw

# Given an answer's ids, runs the passes that find each one's log-probability.
Scorer: TypeAlias = Callable[[Sequence[int]], Generator[Pass, list[SampledToken], list[SampledToken]]]


def choose(canvas: Canvas, score: Scorer, end_id: int) -> Decoder:
    """The first token of the answer carries the whole label's probability."""
    plan, likelihoods = canvas.plan, {}
    canvas.block = range(len(canvas.ids))
    bias = dict(plan.penalties.bias) if plan.penalties else {}
    for label in plan.labels:
        # In a chat a label is scored in another spelling than it is written in, and a bias counts for both.
        biased = sum(bias.get(token, 0.0) for token in label.ids if token not in label.scored_ids)
        likelihoods[label.text] = biased + sum(sample.logprob for sample in (yield from score(label.scored_ids)))
    label = plan.labels[draw([*likelihoods.values()], plan, random.Random(plan.seed))]

    canvas.likelihoods = likelihoods
    logprob = math.log(max(shares(likelihoods)[label.text], sys.float_info.min))
    for slot, token in zip(canvas.block, [*label.ids, end_id], strict=False):
        canvas.reveal(slot, SampledToken(token, 0.0 if slot else logprob))
