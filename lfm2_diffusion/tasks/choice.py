"""The task of choosing one of some labels. Each is scored as a whole text, so their order decides nothing."""

import math
import random
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from lfm2_diffusion.backends.passes import SampledToken, Traits
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.decoder import Passes
from lfm2_diffusion.decoding.distributions import draw, log_sum
from lfm2_diffusion.decoding.params import DecodeParams
from lfm2_diffusion.decoding.ranking import Ids, Listed, Question, rank
from lfm2_diffusion.decoding.scheme import Scheme
from lfm2_diffusion.request.checks import cleaned, encode
from lfm2_diffusion.request.prompt import Chat, Framing
from lfm2_diffusion.structured.spec import GrammarSpec
from lfm2_diffusion.tasks import wording
from lfm2_diffusion.tasks.calibration import Calibrated, Calibration, against
from lfm2_diffusion.tasks.layout import Layout, Planning
from lfm2_diffusion.tasks.wording import LabelledText, Quiz
from lfm2_diffusion.text.detokenizer import StoppingCriteria

Scores = dict[str, float]  # by label, its probability among them


class Label(NamedTuple):
    text: str
    ids: Ids  # as it is written
    scored_ids: Ids  # as it follows the prompt


@dataclass(frozen=True)
class Choice(Calibrated[Scores]):
    labels: tuple[Label, ...]
    question: Question
    catch_all: int | None = None  # the place of a label such as "other"
    has_seen_catch_all: bool = False  # in an example

    def run(self, scheme: Scheme, canvas: Canvas, traits: Traits) -> Passes[Scores]:
        """The first token of the answer carries the whole label's probability."""
        sampling, canvas.block = canvas.params.sampling, range(len(canvas.ids))
        # In a chat a label is scored in another spelling than it is written in, and a bias counts for both.
        bias = dict(sampling.penalties.bias) if sampling.penalties else {}
        logits = [
            score + sum(bias.get(token, 0.0) for token in label.ids if token not in label.scored_ids)
            for label, score in zip(self.labels, (yield from self._scores(scheme, canvas.params)), strict=True)
        ]
        total = log_sum(logits)
        canvas.scores = {label.text: math.exp(logit - total) for label, logit in zip(self.labels, logits, strict=True)}

        label = self.labels[draw(logits, sampling, random.Random(sampling.seed))]
        logprob = math.log(max(canvas.scores[label.text], sys.float_info.min))
        for slot, token in zip(canvas.block, [*label.ids, canvas.params.special.eos_token_id], strict=False):
            canvas.reveal(slot, SampledToken(token, 0.0 if slot else logprob))
        return canvas.scores

    def _scores(self, scheme: Scheme, params: DecodeParams) -> Passes[list[float]]:
        """A neutral text is itself an "other" one, so that label's own prior would count against it.

        Where examples show it, it gets the others' mean prior. Otherwise it scores as a label that no text changes,
        and that starts with the others' weight.
        """
        question, place = self.question, self.catch_all
        if self.calibration:
            [priors] = yield from self.calibration.priors(scheme, params)
            question = against(question, priors)
        [ranking] = yield from rank(
            scheme.scorer(params), [question if place is None else question._replace(margin=math.inf)]
        )
        scores = [node.score for node in ranking.by_path()]
        if place is not None:
            usual = [*map(sum, question.prior)]
            own = scores[place] + usual.pop(place)
            scores[place] = own - fmean(usual) if self.has_seen_catch_all else math.log(len(usual))
        return scores


def lay_out(planning: Planning, spec: GrammarSpec, examples: Sequence[LabelledText] = ()) -> Layout[Scores]:
    """After a raw prompt the caller owns the wording, so the labels are scored as they stand."""
    labels = sorted(spec.labels)
    if isinstance(planning.prompt, Chat):
        quiz = wording.of_chat(planning.config.wording, planning.encoder.messages(planning.request), labels, examples)
        return lay_out_quiz(planning, spec.field, labels, quiz, examples)
    written = _written(planning, spec.field, labels)
    scored = tuple(ids + planning.config.closing_ids[:1] for ids in written)
    return _layout(planning, Choice(tuple(map(Label, labels, written, scored)), Question(Listed(scored))), Framing())


def lay_out_quiz(
    planning: Planning, field: str, labels: Sequence[str], quiz: Quiz, examples: Sequence[LabelledText]
) -> Layout[Scores]:
    written, spellings = _written(planning, field, labels), [cleaned(field, one) for one in quiz.spellings]
    encoded = planning.tokenizer.encode_each(wording.ended(spellings, quiz.closing))
    scored = tuple(tuple(ids) or planning.config.closing_ids[:1] for ids in encoded)
    question = Question(Listed(scored), closing=tuple(planning.tokenizer.encode(quiz.closing)))
    catch_all = wording.catch_all(labels)
    task = Choice(
        tuple(map(Label, labels, written, scored)),
        question,
        catch_all,
        catch_all is not None and any(one.label == labels[catch_all] for one in examples),
        calibration=Calibration(tuple(map(planning.prompt_ids, quiz.neutral)), (question,), planning.priors),
    )
    return _layout(planning, task, quiz.framing)


def _written(planning: Planning, field: str, labels: Sequence[str]) -> list[Ids]:
    return [encode(planning.tokenizer, field, text, planning.config.max_canvas - 1) for text in labels]


def _layout(planning: Planning, task: Choice, framing: Framing) -> Layout[Scores]:
    length = planning.request.max_tokens or max(len(label.ids) for label in task.labels) + 1
    return Layout(
        task=task,
        slots=(None,) * length,
        stopping=StoppingCriteria(ids=planning.stop_ids),  # nothing may cut or trim it
        framing=framing,
        longest=max(length, *(len(label.scored_ids) for label in task.labels)),
        neutral_prompts=task.calibration.prompts if task.calibration else (),
        scored_tokens=sum(len(label.scored_ids) for label in task.labels),
    )
