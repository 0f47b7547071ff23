"""What the tasks share that ask the model for probabilities, and not for text.

A small model favours some answers whatever it reads. So each is also scored after a *blank*: the same prompt with a
text that says nothing. What counts is how much likelier the real text makes it (arXiv 2102.09690, 2104.08315).
"""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from lfm2_diffusion.backends.passes import SampledToken
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.decoder import Passes
from lfm2_diffusion.decoding.scheme import Scheme

Ids = tuple[int, ...]

IMPOSSIBLE = -1e4  # in place of minus infinity, so that differences stay numbers
NO_TEXT, IDLE_TEXT = "", "Hello, I have a question."  # blanks

_IDENTIFIER = re.compile(r"\S*[^\W_]_+[^\W_]\S*|[A-Z]?[a-z]{2,}(?:[A-Z][a-z]+)+")


@dataclass(eq=False)
class Baseline:
    """The scores of some answers after each blank. The texts of a request share one, and the first to run fills it."""

    _scores: list[list[float]] | None = None

    def scores(
        self, scheme: Scheme, canvas: Canvas, blanks: Sequence[Ids], answers: Sequence[Ids], leads: Sequence[Ids] = ()
    ) -> Passes[list[list[float]]]:
        """By answer and blank."""
        if self._scores is None:
            by_blank = []
            for blank in blanks:
                by_blank.append([*map(total, (yield from scheme.score(aside(canvas, blank), answers, leads)))])
            self._scores = [list(scores) for scores in zip(*by_blank, strict=True)]
        return self._scores


def aside(canvas: Canvas, prompt_ids: Ids, listed_ids: Iterable[int] = ()) -> Canvas:
    """For scoring after another prompt on the same KV cache, without the request's penalties."""
    params = canvas.params
    sampling = replace(params.sampling, penalties=None, top_logprobs=0, logprob_token_ids=tuple(sorted(listed_ids)))
    prompt = replace(params.prompt, ids=prompt_ids, bidirectional_spans=())
    return Canvas(replace(params, prompt=prompt, sampling=sampling))


def total(samples: Iterable[SampledToken]) -> float:
    return max(sum(sample.logprob for sample in samples), IMPOSSIBLE)


def log_sum(logprobs: Iterable[float]) -> float:
    values = list(logprobs)
    most = max(values, default=-math.inf)
    return most + math.log(math.fsum(math.exp(value - most) for value in values)) if most > -math.inf else most


def log_complement(logprob: float) -> float:
    return math.log(max(-math.expm1(logprob), 1e-7))  # float32 resolves no less


def in_words(names: Sequence[str]) -> list[str]:
    """`card_arrival` and `CardArrival` as "card arrival". Names that would then read alike stay as they are."""
    spelt = [
        re.sub(r"_+|(?<=[a-z])(?=[A-Z])", " ", name).strip().lower() if _IDENTIFIER.fullmatch(name) else name
        for name in names
    ]
    return [words if spelt.count(words) == 1 else name for name, words in zip(names, spelt, strict=True)]
