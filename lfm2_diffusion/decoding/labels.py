"""An answer that is one of some labels. Each is scored as a whole text, so their order decides nothing."""

import math
import random
from collections.abc import Callable, Generator, Sequence
from typing import TypeAlias

from lfm2_diffusion.backends.passes import Choice, Pass
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.frame import shares
from lfm2_diffusion.decoding.scheme import Decoder

# Given an answer's ids, runs the passes that find each one's log-probability.
Scorer: TypeAlias = Callable[[Sequence[int]], Generator[Pass, list[Choice], list[Choice]]]


def choose(canvas: Canvas, score: Scorer, end_id: int) -> Decoder:
    """The first token of the answer carries the whole label's probability."""
    plan, likelihoods = canvas.plan, {}
    canvas.block = range(len(canvas.ids))
    for label in plan.labels:
        likelihoods[label.text] = sum(choice.logprob for choice in (yield from score(label.scored_ids)))
    if plan.temperature:
        most = max(likelihoods.values())
        weights = shares({text: (value - most) / plan.temperature for text, value in likelihoods.items()})
        [label] = random.Random(plan.seed).choices(plan.labels, list(weights.values()))
    else:
        label = max(plan.labels, key=lambda label: likelihoods[label.text])

    canvas.likelihoods = likelihoods
    for slot, token in zip(canvas.block, [*label.ids, end_id], strict=False):
        canvas.reveal(slot, Choice(token, 0.0 if slot else math.log(shares(likelihoods)[label.text])))
