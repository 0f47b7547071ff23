"""The task of choosing one of some labels. Each is scored as a whole text, so their order decides nothing."""

import math
import random
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import NamedTuple

from lfm2_diffusion.backends.passes import SampledToken, Traits
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.decoder import Passes
from lfm2_diffusion.decoding.distributions import draw
from lfm2_diffusion.decoding.frame import Likelihoods
from lfm2_diffusion.decoding.plan import Task
from lfm2_diffusion.decoding.scheme import Scheme
from lfm2_diffusion.request.checks import cleaned, encode
from lfm2_diffusion.request.prompt import Chat, Framing
from lfm2_diffusion.structured.spec import GrammarSpec
from lfm2_diffusion.tasks import labelling
from lfm2_diffusion.tasks.labelling import LabelledText, Wording
from lfm2_diffusion.tasks.layout import Layout, Planning
from lfm2_diffusion.tasks.scoring import Baseline, Ids, total
from lfm2_diffusion.text.detokenizer import StoppingCriteria


class Label(NamedTuple):
    text: str
    ids: Ids
    scored_ids: Ids


@dataclass(frozen=True)
class Choice(Task):
    labels: tuple[Label, ...]
    blanks: tuple[Ids, ...] = ()  # without any, the scores are the model's own
    baseline: Baseline = field(default_factory=Baseline)
    catch_all: int | None = None  # the place of a label such as "other"
    has_seen_catch_all: bool = False  # in an example

    @property
    def scored_tokens(self) -> int:
        return (1 + len(self.blanks)) * sum(len(label.scored_ids) for label in self.labels)

    def run(self, scheme: Scheme, canvas: Canvas, traits: Traits) -> Passes[Likelihoods]:
        """The first token of the answer carries the whole label's probability."""
        sampling, answers = canvas.params.sampling, [label.scored_ids for label in self.labels]
        canvas.block = range(len(canvas.ids))
        usual = yield from self.baseline.scores(scheme, canvas, self.blanks, answers)
        scores = [*map(total, (yield from scheme.score(canvas, answers)))]
        if usual:
            scores = self._corrected(scores, [*map(fmean, usual)])
        # In a chat a label is scored in another spelling than it is written in, and a bias counts for both.
        bias = dict(sampling.penalties.bias) if sampling.penalties else {}
        likelihoods = Likelihoods(
            (label.text, score + sum(bias.get(token, 0.0) for token in label.ids if token not in label.scored_ids))
            for label, score in zip(self.labels, scores, strict=True)
        )

        label = self.labels[draw([*likelihoods.values()], sampling, random.Random(sampling.seed))]
        logprob = math.log(max(likelihoods.shares()[label.text], sys.float_info.min))
        for slot, token in zip(canvas.block, [*label.ids, canvas.params.special.eos_token_id], strict=False):
            canvas.reveal(slot, SampledToken(token, 0.0 if slot else logprob))
        return likelihoods

    def _corrected(self, scores: list[float], usual: list[float]) -> list[float]:
        """A blank is itself an "other" text, so that label's own baseline would count against it.

        Unless examples show it, it scores as a label that no text changes, and that starts with the others' weight.
        """
        gains = [score - bias for score, bias in zip(scores, usual, strict=True)]
        if (place := self.catch_all) is not None:
            rest = usual[:place] + usual[place + 1 :]
            gains[place] = scores[place] - fmean(rest) if self.has_seen_catch_all else math.log(len(rest))
        return gains


def lay_out(planning: Planning, spec: GrammarSpec, examples: Sequence[LabelledText] = ()) -> Layout:
    """After a raw prompt the caller owns the wording, so the labels are scored as they stand."""
    labels = sorted(spec.labels)
    if isinstance(planning.prompt, Chat):
        wording = labelling.of_chat(planning.encoder.messages(planning.request), labels, examples)
        return lay_out_worded(planning, spec.field, labels, wording, examples, Baseline())
    written = _written(planning, spec.field, labels)
    task = Choice(tuple(map(Label, labels, written, (ids + planning.config.closing_ids[:1] for ids in written))))
    return _layout(planning, task, Framing())


def lay_out_worded(
    planning: Planning,
    field: str,
    labels: Sequence[str],
    wording: Wording,
    examples: Sequence[LabelledText],
    baseline: Baseline,
) -> Layout:
    written, spellings = _written(planning, field, labels), [cleaned(field, one) for one in wording.spellings]
    ended = [
        one + wording.closing * any(other != one and other.startswith(one) for other in spellings) for one in spellings
    ]
    scored = (tuple(ids) or planning.config.closing_ids[:1] for ids in planning.tokenizer.encode_each(ended))
    catch_all = labelling.catch_all(labels)
    task = Choice(
        tuple(map(Label, labels, written, scored)),
        tuple(map(planning.prompt_ids, wording.blanks)),
        baseline,
        catch_all,
        catch_all is not None and any(one.label == labels[catch_all] for one in examples),
    )
    return replace(_layout(planning, task, wording.framing), longest_prompt=max(map(len, task.blanks)))


def _written(planning: Planning, field: str, labels: Sequence[str]) -> list[Ids]:
    return [encode(planning.tokenizer, field, text, planning.config.max_canvas - 1) for text in labels]


def _layout(planning: Planning, task: Choice, framing: Framing) -> Layout:
    length = planning.request.max_tokens or max(len(label.ids) for label in task.labels) + 1
    return Layout(
        task=task,
        slots=(None,) * length,
        stopping=StoppingCriteria(ids=planning.stop_ids),  # nothing may cut or trim it
        framing=framing,
        longest=max(length, *(len(label.scored_ids) for label in task.labels)),
        scored_rows=sum(len(label.scored_ids) for label in task.labels),
    )
