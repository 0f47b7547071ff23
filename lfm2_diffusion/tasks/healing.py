"""Token healing. A prompt that ends in a space or inside a word ends in tokens that the model has rarely seen there.

So the model chooses between those and each longer token that would cover them. The answer has only the text beyond.
"""

import random
from dataclasses import dataclass, replace
from itertools import takewhile

from lfm2_diffusion.backends.passes import Traits
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.decoder import Passes
from lfm2_diffusion.decoding.distributions import draw
from lfm2_diffusion.decoding.params import DecodeParams
from lfm2_diffusion.decoding.plan import Handover, Plan, Task
from lfm2_diffusion.decoding.scheme import Scheme
from lfm2_diffusion.models.config import ModelConfig
from lfm2_diffusion.tasks.generate import Generate
from lfm2_diffusion.text.tokenizer import PARTIAL, Tokenizer

MAX_TAKEN_BACK = 3  # tokens


@dataclass(frozen=True)
class Heal(Task):
    texts: tuple[str, ...]  # of the prompt's last tokens
    longer: tuple[frozenset[int], ...]  # for each of those, the tokens that cover it and the rest

    def run(self, scheme: Scheme, canvas: Canvas, traits: Traits) -> Passes[Handover]:
        params, sampling, count = canvas.params, canvas.params.sampling, len(self.texts)
        listing = replace(sampling, logprob_token_ids=tuple(sorted(frozenset().union(*self.longer))))
        before = Canvas(replace(_taking_back(params, count), sampling=listing))
        [samples] = yield from scheme.score(before, [params.prompt.ids[-count:]])

        ways, logprob = dict[tuple[int, int] | None, float](), 0.0
        for place, (sample, longer) in enumerate(zip(samples, self.longer, strict=True)):
            ways |= {(place, token): logprob + own for token, own in sample.alternatives if token in longer}
            logprob += sample.logprob
        ways = {None: logprob} | ways
        if not (way := list(ways)[draw([*ways.values()], sampling, random.Random(sampling.seed))]):
            return Handover(Generate(), params)
        place, token = way
        stopping = replace(params.stopping, healed=sum(map(len, self.texts[place:])))
        healed = replace(_taking_back(params, count - place), canvas=(token, *params.canvas[1:]), stopping=stopping)
        return Handover(Generate(), healed)


def with_healing(plan: Plan, config: ModelConfig, tokenizer: Tokenizer) -> Plan:
    """Only free text is healed. The prompt's first token always stays, to predict from."""
    is_free = plan.task == Generate() and set(plan.canvas) == {None} and not plan.prompt.tail_ids
    if not is_free or plan.prompt.bidirectional_spans or config.scheme.noise_is_tokens:
        return plan
    last = (tokenizer.whole_texts[token] or PARTIAL for token in plan.prompt.ids[1:][::-1][:MAX_TAKEN_BACK])
    texts = [*takewhile(PARTIAL.__ne__, last)][::-1]
    for first in range(len(texts)):
        if tokenizer.longer_tokens("".join(texts[first:]).encode()):
            starts = ("".join(texts[place:]).encode() for place in range(first, len(texts)))
            longer = (filter(config.vocab_size.__gt__, tokenizer.longer_tokens(start)) for start in starts)
            return replace(plan, task=Heal(tuple(texts[first:]), tuple(map(frozenset, longer))))
    return plan


def _taking_back(params: DecodeParams, count: int) -> DecodeParams:
    return replace(params, prompt=replace(params.prompt, ids=params.prompt.ids[:-count]))
