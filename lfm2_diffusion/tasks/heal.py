"""The task of healing a raw prompt's last tokens, before `Generate` takes over. The answer has only the text beyond."""

import random
from dataclasses import dataclass, replace

from lfm2_diffusion.backends.passes import Traits
from lfm2_diffusion.decoding import healing
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.decoder import Passes
from lfm2_diffusion.decoding.distributions import draw
from lfm2_diffusion.decoding.params import DecodeParams
from lfm2_diffusion.decoding.plan import Handover, Plan, Task
from lfm2_diffusion.decoding.ranking import Ids, Probe
from lfm2_diffusion.decoding.scheme import Scheme
from lfm2_diffusion.models.config import ModelConfig
from lfm2_diffusion.tasks.generate import Generate
from lfm2_diffusion.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Heal(Task[None]):
    ids: Ids  # the prompt's last
    characters: tuple[int, ...]  # of each of those and the rest
    covering: tuple[list[int], ...]  # likewise, the tokens that cover them

    def run(self, scheme: Scheme, canvas: Canvas, traits: Traits) -> Passes[Handover]:
        params, sampling, count = canvas.params, canvas.params.sampling, len(self.ids)
        wanted = [[own, *longer] for own, longer in zip(self.ids, self.covering, strict=True)]
        [rows] = yield from scheme.scorer(_taking_back(params, count)).rows([Probe((), self.ids[:-1], wanted)])

        ways, logprob = dict[tuple[int, int] | None, float](), 0.0
        for place, (row, (own, *longer)) in enumerate(zip(rows, wanted, strict=True)):
            ways |= {(place, token): logprob + row[token] for token in longer}
            logprob += row[own]
        ways = {None: logprob} | ways
        if not (way := list(ways)[draw([*ways.values()], sampling, random.Random(sampling.seed))]):
            return Handover(Generate(), params)
        place, token = way
        stopping = replace(params.stopping, healed=self.characters[place])
        healed = replace(_taking_back(params, count - place), canvas=(token, *params.canvas[1:]), stopping=stopping)
        return Handover(Generate(), healed)


def with_healing(plan: Plan, config: ModelConfig, tokenizer: Tokenizer) -> Plan:
    """Only free text is healed."""
    is_free = plan.task == Generate() and set(plan.canvas) == {None} and not plan.prompt.tail_ids
    can_heal = is_free and config.scheme.shapes and not plan.prompt.bidirectional_spans
    if not (ids := healing.taken_back(tokenizer, plan.prompt.ids) if can_heal else ()):
        return plan
    rests, banned = [ids[place:] for place in range(len(ids))], set(config.suppress_tokens)
    covering = (
        sorted(
            token for token in healing.covering(tokenizer, rest) if token < config.vocab_size and token not in banned
        )
        for rest in rests
    )
    return replace(plan, task=Heal(ids, tuple(len(tokenizer.decode(rest)) for rest in rests), tuple(covering)))


def _taking_back(params: DecodeParams, count: int) -> DecodeParams:
    return replace(params, prompt=replace(params.prompt, ids=params.prompt.ids[:-count]))
