"""The lines of an NDJSON reply. The types also describe them in the OpenAPI document."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from operator import ne
from typing import Any, Literal, NotRequired, cast

from typing_extensions import TypedDict  # pydantic cannot read the standard one before Python 3.12

from lfm2_diffusion.decoding.frame import Frame
from lfm2_diffusion.decoding.plan import Plan
from lfm2_diffusion.engine.engine import Engine
from lfm2_diffusion.request.request import Request
from lfm2_diffusion.tasks.classify import Classified
from lfm2_diffusion.tasks.extract.fields import Extracted, WantedField
from lfm2_diffusion.text.detokenizer import FinishReason, slot_texts, used_length

FORMAT = 1
# In frame 0, if they were given.
ECHOED = {"canvas", "noise", "template", "prediction", "response_format", "structured_outputs", "show_schema"}


class Alternative(TypedDict):
    id: int
    token: str
    probability: float


class StepFields(TypedDict):
    step: int
    revealed: tuple[int, ...]
    corrected: NotRequired[tuple[int, ...]]
    completion_tokens: int
    reasoning_tokens: NotRequired[int]
    block: tuple[int, int]
    ms: float
    alternatives: NotRequired[dict[str, list[Alternative]]]


class FrameLine(StepFields):
    """The canvas after `step` passes."""

    tokens: tuple[str | None, ...]
    ids: NotRequired[tuple[int | None, ...]]
    confidence: NotRequired[list[float | None]]
    guesses: NotRequired[tuple[str | None, ...]]


class Changed(TypedDict):
    """By slot, the entries that differ from those of the frame before."""

    tokens: dict[int, str | None]
    ids: NotRequired[dict[int, int | None]]
    confidence: NotRequired[dict[int, float | None]]
    guesses: NotRequired[dict[int, str | None]]


class DeltaLine(StepFields):
    """With `delta`, a frame after frame 0."""

    changed: Changed


class FirstLine(FrameLine):
    """Frame 0. While the request waits, it repeats with the number of requests ahead in `queue`."""

    format: int
    model: str
    messages: list[dict[str, str]]
    settings: dict[str, Any]
    seed: int
    canvas: NotRequired[tuple[int | str | dict[str, Any] | None, ...]]
    noise: NotRequired[float]
    original: NotRequired[list[str | None]]
    template: NotRequired[str]
    prediction: NotRequired[str]
    response_format: NotRequired[dict[str, Any]]
    structured_outputs: NotRequired[dict[str, Any]]
    show_schema: NotRequired[bool]
    queue: NotRequired[int]


class PredictionUsage(TypedDict, total=False):
    accepted_prediction_tokens: int
    rejected_prediction_tokens: int


class Usage(PredictionUsage):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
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
    reasoning: NotRequired[str]
    scores: NotRequired[dict[str, float]]
    gaps: NotRequired[tuple[str, ...]]


class ClassifyReply(TypedDict):
    model: str
    examples: int
    results: list[Classified]


class ExtractReply(TypedDict):
    model: str
    fields: list[WantedField]
    results: list[Extracted]


class NoiseReply(TypedDict):
    """A text's tokens, and their places in the order in which `noise` masks them."""

    tokens: list[str | None]
    order: list[int]


class ErrorLine(TypedDict):
    """The body of a refusal, or the last line of an answer that was cut short."""

    error: str
    code: NotRequired[str]
    field: NotRequired[str]


def frame_line(frame: Frame, details: bool, piece: Callable[[int], str]) -> FrameLine:
    line = FrameLine(
        step=frame.step,
        tokens=frame.tokens,
        revealed=frame.revealed,
        completion_tokens=frame.completion_tokens,
        block=frame.block,
        ms=round(frame.ms, 2),
    )
    if frame.corrected:
        line["corrected"] = frame.corrected
    if frame.reasoning_tokens:
        line["reasoning_tokens"] = frame.reasoning_tokens
    if details:
        line["ids"] = frame.ids
        used = frame.samples[: used_length(frame.samples)]
        room = [None] * (len(frame.samples) - len(used))
        line["confidence"] = [sample and _probability(sample.logprob) for sample in used] + room
        line["guesses"] = frame.guesses
        line["alternatives"] = {
            str(slot): [
                Alternative(id=token, token=piece(token), probability=_probability(logprob))
                for token, logprob in sample.alternatives
            ]
            for slot in frame.revealed
            if (sample := frame.samples[slot])
        }
    return line


def delta_line(line: FrameLine, before: FrameLine) -> DeltaLine:
    fields: dict[str, Any] = dict(line)
    changed = {}
    for name in Changed.__annotations__:
        if entries := fields.pop(name, None):
            earlier = cast(Sequence[object], before.get(name, ()))
            slots = compress(range(max(used_length(entries), used_length(earlier))), map(ne, entries, earlier))
            changed[name] = {slot: entries[slot] for slot in slots}
    return cast(DeltaLine, fields | {"changed": changed})


def first_line(frame: FrameLine, engine: Engine, request: Request, plan: Plan) -> FirstLine:
    messages = [message.model_dump() for message in plan.prompt.messages]
    line: FirstLine = {
        **frame,  # type: ignore[typeddict-item]  # mypy wants the optional keys too
        "format": FORMAT,
        "model": engine.config.name,
        "messages": messages,
        "settings": dict(plan.settings),
        "seed": plan.sampling.seed,
    }
    if plan.original:
        line["original"] = slot_texts(engine.tokenizer, plan.original)
    shared = {"canvas": plan.shared_canvas} if plan.shared_canvas else {}
    return cast(FirstLine, line | request.model_dump(include=ECHOED, exclude_defaults=True) | shared)


def done_line(frame: Frame, plan: Plan, wait_seconds: float = 0.0) -> DoneLine:
    assert frame.finish_reason
    written = plan.canvas[: frame.completion_tokens].count(None) - frame.unused_slots
    line = DoneLine(
        done=True,
        text=frame.text,
        finish_reason=frame.finish_reason,
        usage={
            "prompt_tokens": len(plan.prompt.ids),
            "completion_tokens": frame.completion_tokens - frame.unused_slots,
            "cached_tokens": frame.cached_tokens,
            "passes": frame.step,
            **prediction_usage([(plan, frame)]),
        },
        timing=Timing(
            queue_ms=round(1000 * wait_seconds, 2),
            total_ms=round(frame.ms, 2),
            tokens_per_second=round(1000 * written / frame.ms, 2) if frame.ms else 0,
        ),
    )
    if frame.reasoning:
        line["reasoning"] = frame.reasoning
    if scores := frame.scores:
        line["scores"] = scores
    if frame.gaps:
        line["gaps"] = frame.gaps
    return line


def prediction_usage(answers: Iterable[tuple[Plan, Frame]]) -> PredictionUsage:
    """Empty without a prediction. One that the mode could not use counts as rejected."""
    counts = [(frame.predicted_tokens, len(plan.denoising.prediction_ids)) for plan, frame in answers]
    accepted, given = map(sum, zip(*counts, strict=True))
    return {"accepted_prediction_tokens": accepted, "rejected_prediction_tokens": given - accepted} if given else {}


def _probability(logprob: float) -> float:
    return round(math.exp(logprob), 4)
