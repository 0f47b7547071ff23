"""What a converted model gains, measured as it is served."""

import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass

from lfm2_diffusion.decoding.frame import Frame
from lfm2_diffusion.engine.engine import Engine
from lfm2_diffusion.request.prompt import Raw
from lfm2_diffusion.request.request import Request
from lfm2_diffusion.settings import Mode

ANSWER_TOKENS, WHOLE_TOKENS, SAMPLE_TOKENS = 64, 256, 24


@dataclass(frozen=True)
class Evaluation:
    summary: str
    sample: Sequence[Frame]  # of an answer in `diffusion`


def evaluate(engine: Engine, prompts: Sequence[Sequence[int]], deadline: float) -> Evaluation:
    """On as many of the prompts as there is time for, and at least two."""
    is_causal = engine.config.scheme.is_causal
    modes: tuple[Mode, ...] = ("ar", "speculative") if is_causal else ("diffusion",)

    def answer(mode: Mode, ids: Sequence[int]) -> Frame:
        most = min(ANSWER_TOKENS if is_causal else WHOLE_TOKENS, engine.planner.max_model_len - len(ids))
        request = Request(mode=mode, max_tokens=most, grow=not is_causal, cache_salt=secrets.token_hex())
        *_, last = engine.run(engine.plan(request, Raw(tuple(ids))))
        return last

    sample = list(
        engine.generate(Request(prompt=engine.config.examples[0], mode="diffusion", max_tokens=SAMPLE_TOKENS))
    )
    answers, began = list[list[Frame]](), time.monotonic()
    for done, ids in enumerate(prompts):
        if done >= 2 and (now := time.monotonic()) + (now - began) / done > deadline:
            break
        answers.append([answer(mode, ids) for mode in modes])
    plain, drafted = [one[0] for one in answers], [one[-1] for one in answers]
    ended = sum(last.finish_reason == "stop" for last in drafted)
    pace = (sum(last.completion_tokens for last in drafted) + ended) / sum(last.step for last in drafted)
    speedup = sum(last.ms for last in plain) / sum(last.ms for last in drafted)
    gain = f"at {speedup:.2f}x the speed of ar" if is_causal else f"and {ended} answers end by themselves"
    summary = (
        f"On {len(answers)} held-out prompts, {modes[-1]} gives {pace:.2f} tokens a pass, {gain} ({engine.kernel})."
    )
    return Evaluation(summary, sample)
