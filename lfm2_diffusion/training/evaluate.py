"""What a converted model gains, measured as it is served."""

import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass

from lfm2_diffusion.decoding.frame import Frame
from lfm2_diffusion.engine.engine import Engine
from lfm2_diffusion.settings import Mode
from lfm2_diffusion.tasks.prompt import Raw
from lfm2_diffusion.tasks.request import Request

ANSWER_TOKENS, SAMPLE_TOKENS = 64, 24


@dataclass(frozen=True)
class Evaluation:
    prompts: int
    tokens_a_pass: float  # in `speculative`
    speedup: float  # against `ar`
    kernel: str
    sample: Sequence[Frame]  # of an answer in `diffusion`

    def summary(self) -> str:
        return (
            f"On {self.prompts} held-out prompts, speculative gives {self.tokens_a_pass:.2f} tokens a pass, "
            f"at {self.speedup:.2f}x the speed of ar ({self.kernel})."
        )


def evaluate(engine: Engine, prompts: Sequence[Sequence[int]], deadline: float) -> Evaluation:
    """On as many of the prompts as there is time for, and at least two."""

    def answer(mode: Mode, ids: Sequence[int]) -> Frame:
        room = engine.planner.max_model_len - len(ids)
        request = Request(mode=mode, max_tokens=min(ANSWER_TOKENS, room), cache_salt=secrets.token_hex())
        *_, last = engine.run(engine.plan(request, Raw(tuple(ids))))
        return last

    sample = list(
        engine.generate(Request(prompt=engine.config.examples[0], mode="diffusion", max_tokens=SAMPLE_TOKENS))
    )
    plain, drafted, began = list[Frame](), list[Frame](), time.monotonic()
    for done, ids in enumerate(prompts):
        if done >= 2 and (now := time.monotonic()) + (now - began) / done > deadline:
            break
        plain.append(answer("ar", ids))
        drafted.append(answer("speculative", ids))
    tokens = sum(last.completion_tokens + (last.finish_reason == "stop") for last in drafted)
    speedup = sum(last.ms for last in plain) / sum(last.ms for last in drafted)
    return Evaluation(len(drafted), tokens / sum(last.step for last in drafted), speedup, engine.kernel, sample)
