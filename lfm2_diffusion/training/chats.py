"""The base model's answers to its training prompts, which the engine writes."""

import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import tee
from typing import Protocol

from lfm2_diffusion.decoding.plan import Plan
from lfm2_diffusion.engine.engine import Engine
from lfm2_diffusion.request.prompt import Raw
from lfm2_diffusion.request.request import Request
from lfm2_diffusion.tasks.sampling import Logprobs
from lfm2_diffusion.training.prompts import Asked

ANSWER_TOKENS = (96, 96, 128, 256)  # each answer is cut at one of these
SHORT_ANSWER_TOKENS = 64
TOP_TOKENS = 8


@dataclass(frozen=True, eq=False)
class Chat:
    prompt: list[int]
    answer: list[int]  # with its end token, if that came
    has_ended: bool
    likeliest: list[list[tuple[int, float]]]  # by token of its own answer: the model's best ids and their logprobs

    @property
    def ids(self) -> list[int]:
        return self.prompt + self.answer


class Author(Protocol):
    def __call__(self, asked: Iterable[Asked], rng: random.Random, is_short: bool = False) -> Iterator[Chat]: ...


def plan_answer(engine: Engine, asked: Asked, rng: random.Random, is_short: bool = False) -> Plan:
    wanted = SHORT_ANSWER_TOKENS if is_short else rng.choice(ANSWER_TOKENS)
    max_tokens = max(min(wanted, engine.planner.max_model_len - len(asked.ids)), 1)
    request = Request(
        mode="ar", max_tokens=max_tokens, temperature=asked.temperature, loop_penalty=0, seed=rng.getrandbits(31)
    )
    return engine.plan(request, Raw(tuple(asked.ids)), logprobs=Logprobs(top=TOP_TOKENS))


def own_chats(engine: Engine, asked: Iterable[Asked], rng: random.Random, is_short: bool = False) -> Iterator[Chat]:
    yield from write_chats(engine, (plan_answer(engine, one, rng, is_short) for one in asked))
    engine.batcher.kv_cache.shrink(0)


def write_chats(engine: Engine, plans: Iterable[Plan]) -> Iterator[Chat]:
    plans, ahead = tee(plans)
    for frame, plan in zip(engine.finish_all(ahead), plans, strict=True):
        if isinstance(frame, Exception):
            raise frame
        samples = [sample for sample in frame.samples if sample]
        yield Chat(
            prompt=list(plan.prompt.ids),
            answer=[sample.id for sample in samples],
            has_ended=frame.finish_reason == "stop",
            likeliest=[list(sample.alternatives) for sample in samples],
        )
