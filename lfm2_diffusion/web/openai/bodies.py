"""The bodies of the two completions routes, and the plans that they ask for."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictInt,
    field_validator,
    model_validator,
)

from lfm2_diffusion.decoding.plan import Plan
from lfm2_diffusion.engine.engine import Engine
from lfm2_diffusion.errors import RequestError
from lfm2_diffusion.fields import NullIsDefault
from lfm2_diffusion.models.config import ModelConfig
from lfm2_diffusion.request.prompt import Chat, Raw
from lfm2_diffusion.request.request import MAX_MESSAGES, Integer, Number, Options, Request
from lfm2_diffusion.tasks.dispatch import lay_out_request
from lfm2_diffusion.tasks.heal import with_healing
from lfm2_diffusion.tasks.layout import LayOut
from lfm2_diffusion.tasks.sampling import Logprobs
from lfm2_diffusion.tasks.tools import openings, wishes
from lfm2_diffusion.text.chat import Message, Turn
from lfm2_diffusion.web.openai.reads import MAX_CHOICES, Integers, ReadOptions
from lfm2_diffusion.web.openai.tools import EarlierCall, Tool, offered

MAX_TOP_LOGPROBS = 20
MAX_TOKEN_IDS = 128
MAX_LOGPROBS = 2**19  # in one reply: about 35 MB of JSON


class Lenient(NullIsDefault):
    """Unknown fields are ignored, and null is the default."""

    model_config = ConfigDict(allow_inf_nan=False)


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


def _as_parts(content: object) -> object:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return list(map(as_text_part, content)) if isinstance(content, list) else content


def as_text_part(part: object, kinds: Collection[str] = ("text",)) -> object:
    """An earlier refusal is what that turn said."""
    match part:
        case {"type": "refusal", "refusal": text}:
            return {"type": "text", "text": text}
        case {"type": str(kind)} if kind not in kinds:
            raise ValueError(f"This server reads only text, not a part of type {kind[:40]}")
    return part


Parts = Annotated[list[TextPart], Field(fail_fast=True)]


class WithContent(Lenient):
    content: Annotated[Parts, BeforeValidator(_as_parts, json_schema_input_type=str | Parts)] = Field(default=[])


class Prediction(WithContent):
    type: Literal["content"] = "content"


class StreamOptions(Lenient):
    include_usage: bool = False


class Body(Options):
    model: str = Field("", description="Any name. The reply names the model that answered.")
    max_tokens: Integer | None = Field(None, ge=0, description="Capped at the model's canvas. 0 needs `echo`.")
    repeat_penalty: Number | None = Field(None, ge=0.01, le=100, description="llama.cpp's `repetition_penalty`.")
    max_completion_tokens: Integer | None = Field(None, ge=1, description="Wins over `max_tokens`.")
    n: Integer = Field(1, ge=1, le=MAX_CHOICES, description="Choice i of a prompt uses seed + i.")
    stop_token_ids: Integers = Field((), max_length=MAX_TOKEN_IDS)
    prediction: Prediction = Field(Prediction(), description="Text that much of the answer will repeat.")
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    diffusing: bool = Field(
        False, description="Each streamed chunk holds the whole text so far, and replaces the last."
    )

    logprob_token_ids: Integers = Field((), max_length=MAX_TOKEN_IDS, description="Listed in place of the likeliest.")
    return_tokens_as_token_ids: bool = Field(False, description="Logprobs name their tokens `token_id:N`.")
    vllm_xargs: ReadOptions = ReadOptions()

    @property
    def listed_tokens(self) -> int | None:
        """How many of the likeliest tokens to list; None for no logprobs."""
        raise NotImplementedError

    @property
    def samples(self) -> int:
        """Choices per prompt."""
        return self.vllm_xargs.diffusion_samples or self.n

    @property
    def offers_tools(self) -> bool:
        return False

    @property
    def echoes(self) -> bool:
        return False

    @property
    def length(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    def prompts(self, engine: Engine) -> Sequence[Chat | Raw]:
        raise NotImplementedError

    def plans(self, engine: Engine) -> list[Plan]:
        """One per choice, prompt by prompt. Raises `RequestError`."""
        self._check()
        request, prompts = self._request(engine.config), self.prompts(engine)
        if (choices := len(prompts) * self.samples) > MAX_CHOICES:
            raise RequestError("n", f"That makes {choices} choices; the limit is {MAX_CHOICES}.")
        plan_for = partial(
            engine.plan,
            shows_canvas=self.diffusing and self.stream,
            logprobs=self._logprobs(),
            stop_token_ids=self.stop_token_ids,
            compiled={},
        )

        def plan_within(prompt: Chat | Raw, lay_out: LayOut) -> Plan:
            return _plan_within(
                engine.planner.max_model_len, partial(plan_for, prompt=prompt, lay_out=lay_out), request
            )

        plans = [self._plan(engine, prompt, partial(plan_within, prompt)) for prompt in prompts]
        if self.listed_tokens is not None:
            _refuse_many_logprobs(choices, max(plans, key=_scored_slots), self.listed_tokens)
        return [plan.with_seed(plan.sampling.seed + sample) for plan in plans for sample in range(self.samples)]

    def _plan(self, engine: Engine, prompt: Chat | Raw, plan_for: Callable[[LayOut], Plan]) -> Plan:
        read = self.vllm_xargs.read()
        return plan_for(read.lay_out if read else lay_out_request)

    def _check(self) -> None:
        """The fields that need or exclude each other."""
        if self.logprob_token_ids and self.listed_tokens is None:
            raise RequestError("logprob_token_ids", "logprob_token_ids needs logprobs.")
        if self.vllm_xargs.diffusion_constrained and not self.logprob_token_ids:
            raise RequestError("read", "diffusion_constrained needs logprob_token_ids.")
        if self.n not in (1, self.samples):
            raise RequestError("n", "Give n or diffusion_samples, not both.")
        if self.length == 0 and not self.echoes:
            raise RequestError("max_tokens", "max_tokens may be 0 only with echo, on /v1/completions.")

    def _request(self, config: ModelConfig) -> Request:
        given = self.model_dump(include=set(Options.model_fields), exclude_unset=True)
        fields: dict[str, Any] = {"repetition_penalty": self.repeat_penalty, "grow": True} | given
        prediction = "".join(part.text for part in self.prediction.content)
        slots = None if self.length is None else min(max(self.length, 1), config.max_canvas)
        return Request(max_tokens=slots, prediction=prediction, **fields)

    def _logprobs(self) -> Logprobs:
        return Logprobs(
            top=self.listed_tokens or 0,
            token_ids=self.logprob_token_ids,
            constrained=bool(self.vllm_xargs.diffusion_constrained),
            of_prompt=self.echoes and self.listed_tokens is not None,
        )


def _scored_slots(plan: Plan) -> int:
    return len(plan.canvas) + len(plan.prompt.ids) * plan.sampling.prompt_logprobs


def _refuse_many_logprobs(choices: int, plan: Plan, top_logprobs: int) -> None:
    slots, each = _scored_slots(plan), 1 + (len(plan.sampling.logprob_token_ids) or top_logprobs)
    if (total := choices * slots * each) > MAX_LOGPROBS:
        message = f"{choices} choices of {slots} slots with {each} logprobs each make {total}"
        raise RequestError("logprobs", f"{message}; the limit is {MAX_LOGPROBS}.")


def _plan_within(max_model_len: int, plan_for: Callable[[Request], Plan], request: Request) -> Plan:
    """Here a length is only an upper bound, so it yields to a long prompt."""
    try:
        return plan_for(request)
    except RequestError as error:
        if error.field != "max_tokens":
            raise
    prompt = plan_for(request.model_copy(update={"max_tokens": 1})).prompt
    return plan_for(request.model_copy(update={"max_tokens": max_model_len - len(prompt.ids) - len(prompt.tail_ids)}))


class ChatMessage(WithContent):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    tool_calls: list[EarlierCall] = Field(default=[], fail_fast=True)
    tool_call_id: str = ""
    reasoning: str = Field("", validation_alias=AliasChoices("reasoning", "reasoning_content"))
    refusal: str = ""

    def message(self) -> Message:
        """With any calls or result as plain text."""
        text = "\n".join(self._said() + [call.text for call in self.tool_calls])
        if self.role == "tool":
            return Message(role="user", content=f"The result of that call: {text}")
        return Message(role="system" if self.role == "developer" else self.role, content=text)

    def turn(self) -> Turn:
        calls = [call.parsed() for call in self.tool_calls]
        others = {"tool_calls": calls, "tool_call_id": self.tool_call_id, "reasoning_content": self.reasoning}
        role = "system" if self.role == "developer" else self.role
        return role, "\n".join(self._said()), {key: value for key, value in others.items() if value}

    def _said(self) -> list[str]:
        return [part.text for part in self.content] + [self.refusal] * bool(self.refusal)


def _results_in_order(messages: list[ChatMessage]) -> list[ChatMessage]:
    """A model matches them to its calls by their order, and a client by `tool_call_id`."""
    places, ordered = dict[str, int](), list[ChatMessage]()
    for is_result, run in groupby(messages, lambda message: message.role == "tool"):
        if is_result:
            ordered += sorted(run, key=lambda result: places.get(result.tool_call_id, len(places)))
        else:
            ordered += (said := [*run])
            places = {call.id: place for place, call in enumerate(call for one in said for call in one.tool_calls)}
    return ordered


ChatMessages = Annotated[
    list[ChatMessage], Field(max_length=MAX_MESSAGES, fail_fast=True), AfterValidator(_results_in_order)
]


def chat_of(messages: Sequence[ChatMessage], chat_template_kwargs: dict[str, Any]) -> Chat:
    has_tools = any(message.tool_calls or message.role == "tool" for message in messages)
    return Chat(chat_template_kwargs, tuple(message.turn() for message in messages) if has_tools else ())


def _name_of(tool: object) -> str | None:
    match tool:
        case {"function": {"name": str(name)}}:
            return name
    return None


class ChatBody(Body):
    """OpenAI's chat completion. Unknown fields are ignored, and null is the default."""

    messages: ChatMessages = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: Integer = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    chat_template_kwargs: dict[str, Any] = Field({}, description="Template variables, such as `enable_thinking`.")
    tools: Any = Field(None, description="Functions that the model may call.")
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"

    @model_validator(mode="before")
    @classmethod
    def _only_allowed_tools(cls, fields: Any) -> Any:
        """`allowed_tools` is a mode for some of the tools."""
        match fields:
            case {"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(allowed)}}}:
                names, tools = set(map(_name_of, allowed)), fields.get("tools")
                kept = [tool for tool in tools if _name_of(tool) in names] if isinstance(tools, list) else tools
                return fields | {"tool_choice": mode, "tools": kept}
        return fields

    @property
    def offers_tools(self) -> bool:
        return bool(self.tools) if self.tool_choice == "auto" else self.tool_choice != "none"

    @property
    def listed_tokens(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    def prompts(self, engine: Engine) -> list[Chat]:
        shown = {"tools": self.tools} if self.offers_tools and engine.planner.chat.call_form else {}
        chat = chat_of(self.messages, self.chat_template_kwargs | shown)
        return [replace(chat, bidirectional_spans=self.vllm_xargs.bidirectional_spans)]

    def _plan(self, engine: Engine, prompt: Chat | Raw, plan_for: Callable[[LayOut], Plan]) -> Plan:
        if not self.offers_tools:
            return super()._plan(engine, prompt, plan_for)
        tools = offered(self.tools, self.tool_choice.function.name if isinstance(self.tool_choice, Tool) else None)
        config, may_answer = engine.config, self.tool_choice == "auto"
        if form := engine.planner.chat.call_form:
            thinks = isinstance(prompt, Chat) and prompt.thinks(config, self) and bool(config.empty_thought_ids)
            return openings.plan(plan_for, tools, form, may_answer, thinks)
        return wishes.plan(plan_for, engine.planner, tools, [message.turn() for message in self.messages], may_answer)

    def _check(self) -> None:
        super()._check()
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs", "top_logprobs needs logprobs to be true.")
        reads = self.vllm_xargs.read() or self.vllm_xargs.bidirectional_spans
        if self.offers_tools and (rival := "diffusing" if self.diffusing else "read" if reads else ""):
            raise RequestError(rival, f"Give {rival} or tools, not both.")

    def _request(self, config: ModelConfig) -> Request:
        messages = tuple(message.message() for message in self.messages)
        return super()._request(config).model_copy(update={"messages": messages})


Prompts = Annotated[list[str | Integers], Field(min_length=1, max_length=MAX_CHOICES, fail_fast=True)]


class CompletionBody(Body):
    """OpenAI's text completion: no chat template. Unknown fields are ignored, and null is the default."""

    prompt: Prompts = Field(description="Text or token ids, or a list of either.")
    suffix: str | None = Field(None, description="The text after the completion, which then fills the middle.")
    logprobs: Integer | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    echo: bool = Field(False, description="The text, and any logprobs, begin with the prompt's.")
    add_special_tokens: bool = Field(
        True, description="Puts the tokenizer's start token, if it has one, before a text."
    )

    @field_validator("prompt", mode="before", json_schema_input_type=str | list[StrictInt] | Prompts)
    @classmethod
    def _as_list(cls, prompt: object) -> object:
        is_ids = isinstance(prompt, list) and prompt and isinstance(prompt[0], int)
        return [prompt] if is_ids or isinstance(prompt, str) else prompt

    @property
    def listed_tokens(self) -> int | None:
        return self.logprobs

    @property
    def echoes(self) -> bool:
        return self.echo

    def prompts(self, engine: Engine) -> list[Raw]:
        suffix, spans = self.suffix or "", self.vllm_xargs.bidirectional_spans
        return [Raw(one, self.add_special_tokens, suffix=suffix, bidirectional_spans=spans) for one in self.prompt]

    def _plan(self, engine: Engine, prompt: Chat | Raw, plan_for: Callable[[LayOut], Plan]) -> Plan:
        """A caller who gives ids, or asks for logprobs, means those very tokens."""
        plan, is_text = (
            super()._plan(engine, prompt, plan_for),
            isinstance(prompt, Raw) and isinstance(prompt.content, str),
        )
        heals = is_text and self.logprobs is None and self.length != 0
        return with_healing(plan, engine.config, engine.tokenizer) if heals else plan

    def _check(self) -> None:
        super()._check()
        for rival, given in {
            "suffix": self.suffix,
            "diffusing": self.diffusing,
            "a read": self.vllm_xargs.read(),
        }.items():
            if self.echo and given:
                raise RequestError("echo", f"Give echo or {rival}, not both.")
