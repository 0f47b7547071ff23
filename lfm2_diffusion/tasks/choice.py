"""The task of choosing one of some labels. Each is scored as a whole text, so their order decides nothing."""

import math
import random
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from lfm2_diffusion.backends.passes import SampledToken, Traits
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.decoder import Passes
from lfm2_diffusion.decoding.distributions import draw, shares
from lfm2_diffusion.decoding.params import DecodeParams
from lfm2_diffusion.decoding.ranking import Ids, Listed, Question, rank
from lfm2_diffusion.decoding.scheme import Scheme
from lfm2_diffusion.request.checks import encode
from lfm2_diffusion.request.prompt import Chat, Framing
from lfm2_diffusion.structured.spec import GrammarSpec
from lfm2_diffusion.tasks import wording
from lfm2_diffusion.tasks.calibration import Calibrated, Calibration
from lfm2_diffusion.tasks.label_scores import LabelScorer
from lfm2_diffusion.tasks.labels import DescribedLabel, LabelledText, in_order
from lfm2_diffusion.tasks.layout import Layout, Planning
from lfm2_diffusion.tasks.wording import Quiz
from lfm2_diffusion.text.detokenizer import StoppingCriteria

UNAIDED_SHARE = 0.3  # of a label's logit

Scores = dict[str, float]  # by label, its probability among them


class Guide(NamedTuple):
    """What a caller may tell of some labels."""

    labels: Sequence[DescribedLabel]
    examples: Sequence[LabelledText] = ()


@dataclass(frozen=True)
class Choice(Calibrated[Scores]):
    written: Mapping[str, Ids]  # by label
    scorer: LabelScorer
    text: str = field(default="", repr=False)
    unaided: "Choice | None" = None  # the same without its examples, which can mislead
    prompt_ids: Ids = ()  # of such a one

    def logits(self, scheme: Scheme, params: DecodeParams) -> Passes[list[float]]:
        question = self.scorer.question
        if self.calibration:
            [priors] = yield from self.calibration.priors(scheme, params)
            question = self.scorer.against(priors)
        [ranking] = yield from rank(scheme.scorer(params), [question])
        # In a chat a label is scored in another spelling than it is written in, and a bias counts for both.
        bias = dict(params.sampling.penalties.bias) if params.sampling.penalties else {}
        scored = zip(self.scorer.logits(ranking, self.text), self.written.values(), ranking.by_path(), strict=False)
        return [
            logit + sum(bias.get(token, 0.0) for token in ids if token not in node.ids) for logit, ids, node in scored
        ]

    def run(self, scheme: Scheme, canvas: Canvas, traits: Traits) -> Passes[Scores]:
        """The first token of the answer carries the whole label's probability."""
        params, canvas.block, unaided = canvas.params, range(len(canvas.ids)), None
        if self.unaided:  # first, so that the examples are what stays in the KV cache
            prompt = replace(params.prompt, ids=self.unaided.prompt_ids, common=0)
            unaided = yield from self.unaided.logits(scheme, replace(params, prompt=prompt))
        logits = yield from self.logits(scheme, params)
        logits = [own + UNAIDED_SHARE * (other - own) for own, other in zip(logits, unaided or logits, strict=True)]
        canvas.scores = dict(zip(self.written, shares(logits), strict=True))

        label = [*self.written][draw(logits, params.sampling, random.Random(params.sampling.seed))]
        logprob = math.log(max(canvas.scores[label], sys.float_info.min))
        for slot, token in zip(canvas.block, [*self.written[label], params.special.eos_token_id], strict=False):
            canvas.reveal(slot, SampledToken(token, 0.0 if slot else logprob))
        return canvas.scores


def lay_out(planning: Planning, spec: GrammarSpec, guide: Guide | None = None) -> Layout[Scores]:
    """After a raw prompt the caller owns the wording, so the labels are scored as they stand."""
    labels, examples = guide or Guide([DescribedLabel(name=name) for name in spec.labels])
    names = [label.name for label in in_order(labels)]
    if isinstance(planning.prompt, Chat):
        messages = planning.encoder.messages(planning.request)
        quiz, text = wording.of_chat(planning.config.wording, messages, names, examples)
        return lay_out_text(planning, of_quiz(planning, spec.field, quiz, Guide(labels, examples)), quiz, text)
    written = _written(planning, spec.field, names)
    scored = Listed(tuple(ids + planning.config.closing_ids[:1] for ids in written.values()))
    return _layout(planning, Choice(written, LabelScorer(Question(scored), [*zip(range(len(names)))])), Framing())


def of_quiz(planning: Planning, field: str, quiz: Quiz, guide: Guide) -> Choice:
    """All of the task that no text bears on. The quiz has the labels `in_order`."""
    labels = in_order(guide.labels)
    scorer = LabelScorer.of(planning, field, quiz, labels, guide.examples)
    prompts = {text: planning.prompt_ids(quiz.framing(text)) for text in dict.fromkeys(quiz.prior_texts)}
    calibration = Calibration(tuple(map(prompts.__getitem__, quiz.prior_texts)), (scorer.question,), planning.priors)
    unaided = quiz.unaided and of_quiz(planning, field, quiz.unaided, guide)
    written = _written(planning, field, [label.name for label in labels])
    return Choice(written, scorer, unaided=unaided, calibration=calibration)


def lay_out_text(planning: Planning, task: Choice, quiz: Quiz, text: str) -> Layout[Scores]:
    if task.unaided and quiz.unaided:
        prompt_ids = planning.prompt_ids(quiz.unaided.framing(text))
        task = replace(task, unaided=replace(task.unaided, text=text, prompt_ids=prompt_ids))
    return _layout(planning, replace(task, text=text), quiz.framing(text))


def _written(planning: Planning, field: str, labels: Sequence[str]) -> dict[str, Ids]:
    return {text: encode(planning.tokenizer, field, text, planning.config.max_canvas - 1) for text in labels}


def _layout(planning: Planning, task: Choice, framing: Framing) -> Layout[Scores]:
    length, lengths = planning.request.max_tokens or max(map(len, task.written.values())) + 1, task.scorer.lengths
    return Layout(
        task=task,
        slots=(None,) * length,
        stopping=StoppingCriteria(ids=planning.stop_ids),  # nothing may cut or trim it
        framing=framing,
        longest=max(length, *lengths),
        neutral_prompts=task.calibration.prompts if task.calibration else (),
        scored_tokens=sum(lengths),
    )
