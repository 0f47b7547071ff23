"""The lines of an NDJSON reply. The types also describe them in the OpenAPI document."""

import math
from collections.abc import Callable
from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict  # pydantic cannot read the standard one before Python 3.12

from lfm2_diffusion.decoding.frame import Frame
from lfm2_diffusion.decoding.plan import Plan
from lfm2_diffusion.decoding.request import Request
from lfm2_diffusion.engine.scheduler import Job
from lfm2_diffusion.text.answer import FinishReason

FORMAT = 1


class Alternative(TypedDict):
    id: int
    token: str
    probability: float


class FrameLine(TypedDict):
    """The canvas after `step` passes."""

    step: int
    tokens: tuple[str | None, ...]
    revealed: tuple[int, ...]
    block: tuple[int, int]
    ms: float
    ids: NotRequired[tuple[int | None, ...]]
    confidence: NotRequired[list[float | None]]
    guesses: NotRequired[tuple[str | None, ...]]
    alternatives: NotRequired[dict[str, list[Alternative]]]


class FirstLine(FrameLine):
    """Frame 0. While the request waits, it repeats with the number of requests ahead in `queue`."""

    format: int
    model: str
    messages: list[dict[str, str]]
    settings: dict[str, Any]
    seed: int
    canvas: NotRequired[tuple[int | str | None, ...]]
    queue: NotRequired[int]


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    passes: int


class Timing(TypedDict):
    queue_ms: float
    total_ms: float
    tokens_per_second: float


class DoneLine(TypedDict):
    """The last line of a whole answer."""

    done: Literal[True]
    text: str
    finish_reason: FinishReason
    usage: Usage
    timing: Timing


class ErrorLine(TypedDict):
    """The body of a refusal, or the last line of an answer that was cut short."""

    error: str
    code: NotRequired[str]
    field: NotRequired[str]


def frame_line(frame: Frame, details: bool, piece: Callable[[int], str]) -> FrameLine:
    line = FrameLine(
        step=frame.step, tokens=frame.tokens, revealed=frame.revealed, block=frame.block, ms=round(frame.ms, 2)
    )
    if details:
        line["ids"] = frame.ids
        line["confidence"] = [choice and _probability(choice.logprob) for choice in frame.choices]
        line["guesses"] = frame.guesses
        line["alternatives"] = {
            str(slot): [
                Alternative(id=token, token=piece(token), probability=_probability(logprob))
                for token, logprob in choice.alternatives
            ]
            for slot in frame.revealed
            if (choice := frame.choices[slot])
        }
    return line


def first_line(frame: FrameLine, model: str, request: Request, plan: Plan) -> FirstLine:
    messages = [message.model_dump() for message in plan.messages]
    line: FirstLine = {
        **frame,  # type: ignore[typeddict-item]  # mypy wants the optional keys too
        "format": FORMAT,
        "model": model,
        "messages": messages,
        "settings": plan.settings,
        "seed": plan.seed,
    }
    if request.canvas:
        line["canvas"] = request.canvas
    return line


def done_line(frame: Frame, finish_reason: FinishReason, job: Job) -> DoneLine:
    [plan] = job.plans
    written = plan.canvas[: frame.completion_tokens].count(None)
    return DoneLine(
        done=True,
        text=frame.text,
        finish_reason=finish_reason,
        usage=Usage(prompt_tokens=len(plan.prompt_ids), completion_tokens=frame.completion_tokens, passes=frame.step),
        timing=Timing(
            queue_ms=round(1000 * (job.wait_seconds or 0), 2),
            total_ms=round(frame.ms, 2),
            tokens_per_second=round(1000 * written / frame.ms, 2) if frame.ms else 0,
        ),
    )


def _probability(logprob: float) -> float:
    return round(math.exp(logprob), 4)
