"""The model's own numbers, for Python: the logits of one denoising pass, and the log-probabilities of whole answers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from lfm2_diffusion.backends.passes import Traits
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.decoder import Passes
from lfm2_diffusion.decoding.distributions import as_array
from lfm2_diffusion.decoding.plan import Task
from lfm2_diffusion.decoding.ranking import Listed, Question, rank
from lfm2_diffusion.decoding.scheme import Scheme
from lfm2_diffusion.errors import RequestError
from lfm2_diffusion.models.conversion import NO_DENOISER
from lfm2_diffusion.request.checks import cleaned, encode
from lfm2_diffusion.request.prompt import Framing
from lfm2_diffusion.tasks import dispatch
from lfm2_diffusion.tasks.layout import Layout, Planning
from lfm2_diffusion.text.detokenizer import StoppingCriteria


class Look(Task[NDArray[np.float32]]):
    def run(self, scheme: Scheme, canvas: Canvas, traits: Traits) -> Passes[NDArray[np.float32]]:
        logits = yield from scheme.logits(canvas)
        canvas.end()
        return as_array(logits)


@dataclass(frozen=True)
class Score(Task[list[float]]):
    question: Question

    def run(self, scheme: Scheme, canvas: Canvas, traits: Traits) -> Passes[list[float]]:
        [ranking] = yield from rank(scheme.scorer(canvas.params), [self.question])
        canvas.end()
        return [node.score for node in ranking.by_path()]


def lay_out_look(planning: Planning) -> Layout[NDArray[np.float32]]:
    planning.need_grammars("canvas")
    if not planning.config.scheme.denoiser:
        raise RequestError("canvas", f"{NO_DENOISER}, so it has no logits for masks.")
    if not planning.request.canvas:
        raise RequestError("canvas", "The canvas is empty: give None for each mask.")
    slots = dispatch.lay_out_canvas(planning).slots
    return Layout(task=Look(), slots=slots, stopping=StoppingCriteria(ids=planning.stop_ids), needs_diffusion=True)


def lay_out_score(planning: Planning, answers: Sequence[str]) -> Layout[list[float]]:
    planning.need_grammars("answers")
    config = planning.config
    ids = tuple(encode(planning.tokenizer, "answer", cleaned("answers", one), config.max_canvas) for one in answers)
    if isinstance(answers, str) or not (ids and all(ids)):
        raise RequestError("answers", "Give a list of answers, none of them empty.")
    layout = Layout(
        task=Score(Question(Listed(ids), closing=config.closing_ids * config.chats)),
        slots=(None,),
        stopping=StoppingCriteria(ids=planning.stop_ids),
        framing=Framing(is_direct=True),
    )
    return replace(layout, longest=max(map(len, ids)) + len(config.closing_ids), scored_tokens=sum(map(len, ids)))
