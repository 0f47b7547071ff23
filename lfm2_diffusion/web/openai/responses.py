"""OpenAI's Responses API, without its stored state: a chat completion in other words."""

import secrets
import time
from collections.abc import Iterable, Iterator
from itertools import count, pairwise
from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, ConfigDict, Field

from lfm2_diffusion.decoding.frame import Frame
from lfm2_diffusion.decoding.plan import Plan
from lfm2_diffusion.engine.job import Job, Place, Step
from lfm2_diffusion.errors import RequestError
from lfm2_diffusion.request.request import MAX_MESSAGES, Integer
from lfm2_diffusion.web.encoding import json_line
from lfm2_diffusion.web.errors import cut_short
from lfm2_diffusion.web.openai.bodies import Body, Lenient, as_text_part
from lfm2_diffusion.web.openai.tools import new_call_id, prompt_tokens, thought_tokens, tool_of
from lfm2_diffusion.web.openai.unsupported import NOT_IN_RESPONSES, refuse_fields

Json = dict[str, Any]
TextKind = Literal["input_text", "output_text", "text", "reasoning_text"]

STATEFUL = ("previous_response_id", "conversation", "background", "prompt")
# A chat completion's field, and where a request for a response has it.
RENAMED = {"messages": "input", "prompt": "input", "max_tokens": "max_output_tokens", "response_format": "text"}
RENAMED["reasoning_effort"] = "reasoning"


def _as_parts(content: object) -> object:
    if isinstance(content, list):
        return [as_text_part(part, get_args(TextKind)) for part in content]
    return [{"type": "input_text", "text": content}] if isinstance(content, str) else content


def _as_items(given: object) -> object:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class Part(Lenient):
    type: TextKind
    text: str


Parts = Annotated[list[Part], Field(fail_fast=True)]
Content = Annotated[Parts, BeforeValidator(_as_parts, json_schema_input_type=str | Parts)]


class Item(Lenient):
    type: Literal["message", "function_call", "function_call_output", "reasoning"] = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: Content = Field(default=[])
    output: Content = Field(default=[])
    call_id: str = ""
    name: str = ""
    arguments: str = "{}"


class Reasoning(Lenient):
    effort: str | None = None


class TextOptions(Lenient):
    format: Json = Field(default={"type": "text"})


Items = Annotated[list[Item], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]


class ResponsesBody(Lenient):
    """OpenAI's request for a response. It also takes the options of a chat completion."""

    model_config = ConfigDict(extra="allow")

    input: Annotated[Items, BeforeValidator(_as_items, json_schema_input_type=str | Items)]
    instructions: str | None = None
    max_output_tokens: Integer | None = Field(default=None, ge=1)
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    tools: list[Json] = Field(default=[], description="Functions that the model may call.")
    tool_choice: str | Json = "auto"
    metadata: dict[str, str] = Field(default={})
    stream: bool = False

    def as_chat(self) -> Json:
        """The fields of the chat completion that asks the same. Raises `RequestError`."""
        others: Json = self.model_extra or {}
        if name := next((name for name in STATEFUL if others.get(name)), None):
            raise RequestError(name, f"This server stores nothing, so it has no {name}: send the whole input.")
        refuse_fields(others, NOT_IN_RESPONSES)
        if isinstance(others.get("include"), list) and "message.output_text.logprobs" in others["include"]:
            raise RequestError("include", "This route cannot include logprobs. /v1/chat/completions has them.")
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        form, choice = self.text.format, self.tool_choice
        own: Json = {"max_completion_tokens": self.max_output_tokens} if self.max_output_tokens else {}
        own |= {"reasoning_effort": self.reasoning.effort} if self.reasoning.effort else {}
        if form.get("type") not in (None, "text"):
            own["response_format"] = {"type": form["type"]} | ({"json_schema": form} if "schema" in form else {})
        return (
            others
            | own
            | {
                "messages": system
                + [_message(*pair) for pair in pairwise(self.input[:1] + self.input) if pair[1].type != "reasoning"],
                "tools": [{"type": tool.get("type"), "function": _without_type(tool)} for tool in self.tools],
                "tool_choice": _tool_choice(choice),
                "stream": self.stream,
            }
        )


def _tool_choice(choice: str | Json) -> str | Json:
    match choice:
        case {"type": "allowed_tools", "mode": mode, "tools": list(tools)}:
            return {
                "type": "allowed_tools",
                "allowed_tools": {"mode": mode, "tools": [{"function": one} for one in tools]},
            }
    return choice if isinstance(choice, str) else {"function": choice}


def _without_type(tool: Json) -> Json:
    return {key: value for key, value in tool.items() if key != "type"}


def _message(before: Item, item: Item) -> Json:
    if item.type == "function_call":
        call = {"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}
        thought = "".join(part.text for part in before.content) if before.type == "reasoning" else ""
        return {"role": "assistant", "tool_calls": [call], "reasoning": thought}
    role, parts = ("tool", item.output) if item.type == "function_call_output" else (item.role, item.content)
    return {"role": role, "content": "\n".join(part.text for part in parts), "tool_call_id": item.call_id}


class ResponseReply:
    def __init__(self, model: str, body: ResponsesBody, chat: Body, plan: Plan) -> None:
        """`chat` is what the body comes to as a chat completion."""
        self._plan, self._offers_tools = plan, chat.offers_tools
        self._key, self._call_id = secrets.token_hex(12), new_call_id()
        self._tool: str | None = None  # known from the first frame that is shown
        self._place = 0  # of the answer among the items: a thought comes before it
        self._numbers = count()
        self._begun: Json = {
            "id": "resp_" + secrets.token_hex(12),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            **body.model_dump(
                include={"instructions", "max_output_tokens", "text", "tools", "tool_choice", "metadata"}
            ),
            "temperature": plan.sampling.temperature,
            "top_p": plan.sampling.top_p,
            "parallel_tool_calls": False,
            "store": False,
        }

    def whole(self, steps: Iterable[Step]) -> bytes:
        [(_, frame)] = steps
        self._tool = tool_of(frame)
        return json_line(self._ended(frame))

    def stream(self, job: Job) -> Iterator[bytes]:
        """Server-sent events."""
        yield self._event("response.created", response=self._begun)
        yield self._event("response.in_progress", response=self._begun)
        sent, thought = None, ""
        try:
            for event in job.events():
                if isinstance(event, Place):
                    yield b": queue %d\n\n" % event.ahead
                    continue
                frame = event.frame
                if sent is None and frame.reasoning != thought:
                    if not thought:
                        yield self._event("response.output_item.added", output_index=0, item=self._thought(""))
                    yield self._about_thought("delta", delta=frame.reasoning[len(thought) :])
                    thought = frame.reasoning
                if not (frame.finish_reason or (frame.decision if self._offers_tools else frame.text)):
                    continue
                if sent is None:
                    self._tool, self._place = tool_of(frame), int(bool(thought))
                    if thought:
                        yield self._about_thought("done", text=thought)
                        yield self._event("response.output_item.done", output_index=0, item=self._thought(thought))
                    yield from self._opening()
                if news := frame.text[len(sent or "") :]:
                    yield self._about_text("delta", delta=news)
                sent = frame.text
                if frame.finish_reason:
                    yield from self._closing(frame)
        except Exception as error:
            failure = cut_short(job, error)
            fault = {"code": "server_error", "message": failure.message}
            yield self._event("error", code=failure.code, message=failure.message, param=None, error=fault)

    def _opening(self) -> Iterator[bytes]:
        empty: Json = {} if self._tool else {"content": []}
        yield self._event(
            "response.output_item.added", output_index=self._place, item=self._item("", "in_progress") | empty
        )
        if not self._tool:
            yield self._in_item("response.content_part.added", content_index=0, part=_part(""))

    def _closing(self, frame: Frame) -> Iterator[bytes]:
        response = self._ended(frame)
        item = response["output"][-1]
        if self._tool:
            yield self._about_text("done", name=item["name"], arguments=item["arguments"])
        else:
            yield self._about_text("done", text=frame.text)
            yield self._in_item("response.content_part.done", content_index=0, part=_part(frame.text))
        yield self._event("response.output_item.done", output_index=self._place, item=item)
        yield self._event(f"response.{response['status']}", response=response)

    @property
    def _item_id(self) -> str:
        return ("fc_" if self._tool else "msg_") + self._key

    def _item(self, text: str, status: str) -> Json:
        item = {"id": self._item_id, "status": status}
        if self._tool:
            return item | {"type": "function_call", "call_id": self._call_id, "name": self._tool, "arguments": text}
        return item | {"type": "message", "role": "assistant", "content": [_part(text)]}

    def _thought(self, text: str) -> Json:
        content = [{"type": "reasoning_text", "text": text}] * bool(text)
        return {"id": f"rs_{self._key}", "type": "reasoning", "summary": [], "content": content}

    def _about_thought(self, kind: str, **fields: object) -> bytes:
        place = {"item_id": f"rs_{self._key}", "output_index": 0, "content_index": 0}
        return self._event(f"response.reasoning_text.{kind}", **place, **fields)

    def _ended(self, frame: Frame) -> Json:
        is_cut, read, written = (
            frame.finish_reason == "length",
            prompt_tokens(self._plan, frame),
            frame.completion_tokens - frame.unused_slots + thought_tokens(frame),
        )
        status = "incomplete" if is_cut else "completed"
        return self._begun | {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [self._thought(frame.reasoning)] * bool(frame.reasoning) + [self._item(frame.text, status)],
            "usage": {
                "input_tokens": read,
                "input_tokens_details": {"cached_tokens": min(frame.cached_tokens, read), "cache_write_tokens": 0},
                "output_tokens": written,
                "output_tokens_details": {"reasoning_tokens": frame.reasoning_tokens + thought_tokens(frame)},
                "total_tokens": read + written,
            },
        }

    def _about_text(self, kind: str, **fields: object) -> bytes:
        if self._tool:
            return self._in_item(f"response.function_call_arguments.{kind}", **fields)
        return self._in_item(f"response.output_text.{kind}", content_index=0, logprobs=[], **fields)

    def _in_item(self, kind: str, **fields: object) -> bytes:
        return self._event(kind, item_id=self._item_id, output_index=self._place, **fields)

    def _event(self, kind: str, **fields: object) -> bytes:
        data = json_line({"type": kind, "sequence_number": next(self._numbers), **fields})
        return b"event: %s\ndata: %s\n" % (kind.encode(), data)


def _part(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
