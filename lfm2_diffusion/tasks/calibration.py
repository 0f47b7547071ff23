"""The prior of some answers. A small model favours some whatever it reads, so each is also scored after neutral texts.

What counts is how much likelier the real text makes it (arXiv 2102.09690, 2104.08315).
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from hashlib import sha256
from statistics import fmean
from typing import NamedTuple

from lfm2_diffusion.decoding.decoder import Passes
from lfm2_diffusion.decoding.frame import R
from lfm2_diffusion.decoding.params import DecodeParams
from lfm2_diffusion.decoding.plan import Task
from lfm2_diffusion.decoding.ranking import Ids, Question, rank
from lfm2_diffusion.decoding.scheme import Scheme

MAX_CACHED_NUMBERS = 1 << 18  # of all priors: about 10 MB
MARGIN = 4.0  # nats behind the best answer, from which one that has a prior is no longer scored


class Prior(NamedTuple):
    """The log-probabilities of one answer."""

    by_token: Sequence[float]  # the mean over the neutral texts
    by_text: Sequence[float]


Priors = Sequence[Sequence[Prior]]  # by question and answer


class PriorCache:
    """The priors that were used last. Only the thread that steps the model touches it."""

    def __init__(self) -> None:
        self.entries: dict[Hashable, Priors] = {}  # the longest unused first
        self._numbers = 0

    def use(self, key: Hashable, priors: Priors) -> Priors:
        self._numbers += 0 if self.entries.pop(key, None) else _numbers(priors)
        self.entries[key] = priors
        while self._numbers > MAX_CACHED_NUMBERS and len(self.entries) > 1:
            self._numbers -= _numbers(self.entries.pop(next(iter(self.entries))))
        return priors


@dataclass(frozen=True)
class Calibration:
    prompts: tuple[Ids, ...]  # the request's, with each neutral text or example in place of its own
    questions: tuple[Question, ...]  # with listed answers
    cache: PriorCache = field(repr=False)

    def key(self, params: DecodeParams) -> Hashable:
        """The salt scopes it as it does the prefix cache, so no caller learns of another's question by its speed."""
        return params.prompt.cache_salt, params.denoising.cache, self._digest

    @cached_property
    def _digest(self) -> bytes:
        return sha256(repr(self).encode()).digest()

    def priors(self, scheme: Scheme, params: DecodeParams) -> Passes[Priors]:
        """Without the request's penalties, on its own KV cache."""
        if known := self.cache.entries.get(key := self.key(params)):
            return self.cache.use(key, known)
        by_text = {}
        for ids in dict.fromkeys(self.prompts):
            neutral = replace(unpenalized(params), prompt=replace(params.prompt, ids=ids, bidirectional_spans=()))
            by_text[ids] = [ranking.by_path() for ranking in (yield from rank(scheme.scorer(neutral), self.questions))]
        priors = [
            [_prior([node.logprobs for node in nodes]) for nodes in zip(*question, strict=True)]
            for question in zip(*map(by_text.__getitem__, self.prompts), strict=True)
        ]
        return self.cache.use(key, priors)


@dataclass(frozen=True, kw_only=True)
class Calibrated(Task[R]):
    calibration: Calibration | None = None  # without one, the scores are the model's own

    def series(self, params: DecodeParams) -> Hashable:
        return self.calibration and self.calibration.key(params)

    def shared_work(self, params: DecodeParams) -> Hashable:
        key = self.calibration and self.calibration.key(params)
        return None if not self.calibration or key in self.calibration.cache.entries else key


def against(question: Question, priors: Sequence[Prior]) -> Question:
    """Its answers' scores are then their gains over their priors."""
    return question._replace(prior=[prior.by_token for prior in priors], margin=MARGIN)


def unpenalized(params: DecodeParams) -> DecodeParams:
    return replace(params, sampling=replace(params.sampling, penalties=None))


def _prior(by_text_and_token: Sequence[Sequence[float]]) -> Prior:
    return Prior([*map(fmean, zip(*by_text_and_token, strict=True))], [*map(sum, by_text_and_token)])


def _numbers(priors: Priors) -> int:
    return sum(len(prior.by_token) + len(prior.by_text) + 8 for question in priors for prior in question)
