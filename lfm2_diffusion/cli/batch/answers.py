"""From a batch's rows to their answers, in our own format or in OpenAI's."""

import json
import secrets
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, islice, starmap, tee
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict

from lfm2_diffusion.cli.batch.defaults import Defaults
from lfm2_diffusion.cli.batch.rows import CUSTOM_ID, Row, is_openai
from lfm2_diffusion.cli.batch.tables import PROMPT
from lfm2_diffusion.decoding.frame import Frame
from lfm2_diffusion.decoding.plan import Plan
from lfm2_diffusion.engine.engine import Engine
from lfm2_diffusion.engine.job import Step
from lfm2_diffusion.errors import RequestError
from lfm2_diffusion.request.request import Request
from lfm2_diffusion.tasks.dispatch import lay_out_request, lay_out_structured
from lfm2_diffusion.text.chat import Message
from lfm2_diffusion.web.body import validate
from lfm2_diffusion.web.errors import Failure
from lfm2_diffusion.web.lines import done_line
from lfm2_diffusion.web.openai.bodies import ChatBody, ChatMessage, CompletionBody
from lfm2_diffusion.web.openai.replies import Reply
from lfm2_diffusion.web.openai.responses import ResponseReply, ResponsesBody
from lfm2_diffusion.web.openai.routes import read_completion

Json = dict[str, Any]


class OpenAiRow(BaseModel):
    model_config = ConfigDict(extra="forbid")

    custom_id: str | int
    method: Literal["POST"] = "POST"
    url: Literal["/v1/chat/completions", "/v1/completions", "/v1/responses"]
    body: Json


class PlannedRow(NamedTuple):
    row: Row
    plans: Sequence[Plan[Any] | RequestError]
    answer: Callable[[list[Frame[Any]]], Json] | None  # from the plans' last frames; None if there is only an error


def check(row: Row, defaults: Defaults) -> None:
    """Raises `RequestError` if it is no request. Whether the model can serve it shows later, in its own line."""
    (_text if defaults.extraction else _openai_row if is_openai(row.fields) else _request)(row, defaults)


def planner_of_rows(engine: Engine, defaults: Defaults) -> Callable[[Row], PlannedRow]:
    """Both raise `RequestError`: this for flags that no row could be served with, and what it returns for a row."""
    if defaults.guide:
        _plan_own(engine, Row(0, 0, {PROMPT: "?"}, None), defaults)
    if not (asked := defaults.extraction):
        return lambda row: (_plan_openai if is_openai(row.fields) else _plan_own)(engine, row, defaults)
    plan_for = asked.planner_of_texts(engine.planner)

    def plan_row(row: Row) -> PlannedRow:
        _, plans, label = _plan_own(engine, row, defaults) if defaults.labels else (row, [], None)

        def answer(frames: list[Frame[Any]]) -> Json:
            return {**(label(frames[:-1]) if label else {}), **asked.result(frames[-1])}

        return PlannedRow(row, [*plans, plan_for(_text(row, defaults))], answer)

    return plan_row


def answer_rows(
    engine: Engine, rows: Iterator[Row], plan_row: Callable[[Row], PlannedRow]
) -> Iterator[tuple[Row, Json]]:
    planned, ahead = tee(_or_its_error(plan_row, row) for row in rows)
    finished = engine.finish_all(chain.from_iterable(one.plans for one in ahead))
    for row, plans, answer in planned:
        outcomes = list(islice(finished, len(plans)))
        if errors := [outcome for outcome in outcomes if isinstance(outcome, Exception)]:
            failure = Failure.of(errors[0])
            yield row, _response(row, failure.status, failure.openai()) if is_openai(row.fields) else failure.native()
        else:
            assert answer
            yield row, answer([outcome for outcome in outcomes if isinstance(outcome, Frame)])


def prompt_ids(engine: Engine, row: Row, defaults: Defaults) -> list[tuple[int, ...]]:
    """Raises `RequestError`."""
    return [plan.prompt.ids for plan in planner_of_rows(engine, defaults)(row).plans if isinstance(plan, Plan)]


def messages_of(row: Row, defaults: Defaults) -> tuple[Message, ...]:
    """Raises `RequestError`."""
    if is_openai(row.fields):
        raise RequestError("", "An encoder does not read OpenAI's batch format: give each row's messages alone.")
    request = _request(row, defaults)
    prompt = (request.prompt or "").strip()
    return request.messages or ((Message(role="user", content=prompt),) if prompt else ())


def _or_its_error(plan_row: Callable[[Row], PlannedRow], row: Row) -> PlannedRow:
    try:
        return plan_row(row)
    except RequestError as error:
        return PlannedRow(row, [error], None)


def _plan_own(engine: Engine, row: Row, defaults: Defaults) -> PlannedRow:
    request, spec = _request(row, defaults), defaults.options.structured_outputs.spec()
    guided = spec and defaults.guide and partial(lay_out_structured, spec=spec, guide=defaults.guide)
    plan = engine.plan(request, lay_out=guided or lay_out_request)

    def answer(frames: list[Frame]) -> Json:
        [frame] = frames
        done = {name: value for name, value in done_line(frame, plan).items() if name not in ("done", "timing")}
        return done | {"seed": frame.seed}

    return PlannedRow(row, [plan], answer)


def _text(row: Row, defaults: Defaults) -> str:
    """Of a row that may have nothing else."""
    if row.fault:
        raise RequestError("", row.fault)
    if row.fields.keys() != {PROMPT} or not isinstance(text := row.fields[PROMPT], str) or not text.strip():
        flag = "--fields" if defaults.extraction else "--labels or --examples"
        raise RequestError(PROMPT, f"With {flag}, a row is only a text: name its field with --column.")
    return text


def _request(row: Row, defaults: Defaults) -> Request:
    if row.fault:
        raise RequestError("", row.fault)
    if defaults.guide:
        _text(row, defaults)
    try:
        request = validate(Request, defaults.options.model_dump(exclude_unset=True) | row.fields)
    except RequestError as error:
        if error.field in Request.model_fields:
            raise
        raise RequestError(error.field, f"{error} To read only the prompts, name their field with --column.") from None
    if not defaults.system or (request.messages and (request.prompt or request.messages[0].role == "system")):
        return request
    prompt = (request.prompt or "").strip()
    asked = request.messages or ((Message(role="user", content=prompt),) if prompt else ())
    system = Message(role="system", content=defaults.system)
    return request.model_copy(update={"prompt": None, "messages": (system, *asked)}) if asked else request


def _openai_row(row: Row, defaults: Defaults) -> OpenAiRow:
    if row.fault:
        raise RequestError("", row.fault)
    if defaults.guide:
        _text(row, defaults)
    call = validate(OpenAiRow, row.fields)
    if defaults.system and call.url == "/v1/completions":
        raise RequestError("url", f"{call.url} has no messages, so it cannot take --system.")
    return call


def _plan_openai(engine: Engine, row: Row, defaults: Defaults) -> PlannedRow:
    call = _openai_row(row, defaults)
    asked = validate(ResponsesBody, call.body) if call.url == "/v1/responses" else None
    own = {name: value for name, value in (asked.as_chat() if asked else call.body).items() if value is not None}
    fields = defaults.options.model_dump(exclude_unset=True) | own | {"stream": False}
    body = read_completion(CompletionBody if call.url == "/v1/completions" else ChatBody, fields)
    if defaults.system and isinstance(body, ChatBody) and body.messages[0].message().role != "system":
        system = ChatMessage.model_validate({"role": "system", "content": defaults.system})
        body = body.model_copy(update={"messages": [system, *body.messages]})
    plans = body.plans(engine)

    def answer(frames: list[Frame]) -> Json:
        reply = ResponseReply(engine.config.name, asked, body, plans[0]) if asked else Reply(engine, body, plans)
        return _response(row, 200, json.loads(reply.whole(starmap(Step, enumerate(frames)))))

    return PlannedRow(row, plans, answer)


def _response(row: Row, status: int, body: Json) -> Json:
    response = {"status_code": status, "request_id": f"req_{secrets.token_hex(12)}", "body": body}
    return {CUSTOM_ID: row.fields.get(CUSTOM_ID), "response": response, "error": None}
