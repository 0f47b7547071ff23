"""The task of choosing one of some labels. Each is scored as a whole text, so their order decides nothing."""

import math
import random
import sys
from dataclasses import dataclass
from typing import NamedTuple

from lfm2_diffusion.backends.passes import SampledToken, Traits
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.decoder import Passes
from lfm2_diffusion.decoding.frame import Likelihoods
from lfm2_diffusion.decoding.plan import Task
from lfm2_diffusion.decoding.schemes.scheme import Scheme
from lfm2_diffusion.structured.spec import GrammarSpec
from lfm2_diffusion.tasks.checks import encode
from lfm2_diffusion.tasks.distributions import draw
from lfm2_diffusion.tasks.layout import Layout, Planning
from lfm2_diffusion.tasks.prompt import Chat, Framing
from lfm2_diffusion.text.detokenizer import StoppingCriteria

PREFILL = "In a word, it is"  # in a chat, labels are scored as the end of this sentence


class Label(NamedTuple):
    text: str
    ids: tuple[int, ...]
    scored_ids: tuple[int, ...]  # with what ends it, so that a label which begins another gains nothing


@dataclass(frozen=True)
class Choice(Task):
    labels: tuple[Label, ...]

    @property
    def scored_tokens(self) -> int:
        return sum(len(label.scored_ids) for label in self.labels)

    def run(self, scheme: Scheme, canvas: Canvas, traits: Traits) -> Passes[Likelihoods]:
        """The first token of the answer carries the whole label's probability."""
        sampling, likelihoods = canvas.params.sampling, Likelihoods()
        canvas.block = range(len(canvas.ids))
        bias = dict(sampling.penalties.bias) if sampling.penalties else {}
        scored = yield from scheme.score(canvas, [label.scored_ids for label in self.labels])
        for label, samples in zip(self.labels, scored, strict=True):
            # In a chat a label is scored in another spelling than it is written in, and a bias counts for both.
            biased = sum(bias.get(token, 0.0) for token in label.ids if token not in label.scored_ids)
            likelihoods[label.text] = biased + sum(sample.logprob for sample in samples)

        label = self.labels[draw([*likelihoods.values()], sampling, random.Random(sampling.seed))]
        logprob = math.log(max(likelihoods.shares()[label.text], sys.float_info.min))
        for slot, token in zip(canvas.block, [*label.ids, canvas.params.special.eos_token_id], strict=False):
            canvas.reveal(slot, SampledToken(token, 0.0 if slot else logprob))
        return likelihoods


def lay_out(planning: Planning, spec: GrammarSpec) -> Layout:
    config, tokenizer, is_chat = planning.config, planning.tokenizer, isinstance(planning.prompt, Chat)
    labels = []
    for text in sorted(spec.labels):
        ids = encode(tokenizer, spec.field, text, config.max_canvas - 1)
        labels.append(
            Label(text, ids, tuple(tokenizer.encode(f" {text}.")) if is_chat else ids + config.closing_ids[:1])
        )
    length = planning.request.max_tokens or max(len(label.ids) for label in labels) + 1
    return Layout(
        task=Choice(tuple(labels)),
        slots=(None,) * length,
        stopping=StoppingCriteria(ids=planning.stop_ids),  # nothing may cut or trim it
        framing=Framing(prefill=PREFILL),
        longest=max(length, *(len(label.scored_ids) for label in labels)),
    )
