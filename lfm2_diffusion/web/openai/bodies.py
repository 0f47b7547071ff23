"""The bodies of the two completions routes, and the plans that they ask for."""

from collections.abc import Collection
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictInt, field_validator, model_validator

from lfm2_diffusion.decoding.plan import Plan
from lfm2_diffusion.engine.engine import Engine
from lfm2_diffusion.errors import RequestError
from lfm2_diffusion.fields import NullIsDefault
from lfm2_diffusion.tasks.request import MAX_MESSAGES, Extras, Integer, Message, Number, Options, Request
from lfm2_diffusion.web.openai.reads import MAX_CHOICES, Integers, ReadOptions
from lfm2_diffusion.web.openai.tools import EarlierCall, Tool, forced_call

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
    def fills_a_middle(self) -> bool:
        return False

    @property
    def echoes(self) -> bool:
        return False

    @property
    def length(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    def prompts(self, request: Request, extras: Extras) -> list[tuple[Request, Extras]]:
        """The options, once with each of the body's prompts."""
        raise NotImplementedError

    def plans(self, engine: Engine) -> list[Plan]:
        """One per choice, prompt by prompt. Raises `RequestError`."""
        config, read = engine.config, self.vllm_xargs.read()
        if self.logprob_token_ids and self.listed_tokens is None:
            raise RequestError("logprob_token_ids", "logprob_token_ids needs logprobs.")
        if read and read.constrained and not self.logprob_token_ids:
            raise RequestError("read", "diffusion_constrained needs logprob_token_ids.")
        if self.n not in (1, self.samples):
            raise RequestError("n", "Give n or diffusion_samples, not both.")

        if self.length == 0 and not self.echoes:
            raise RequestError("max_tokens", "max_tokens may be 0 only with echo, on /v1/completions.")

        # A budget of steps is spread over the canvas, and the open-ended one would spread it far too thin.
        usual = config.max_tokens if self.steps or self.fills_a_middle else config.open_ended_tokens
        length = max(usual, len(read.canvas or ()) if read else 0) if self.length is None else max(self.length, 1)
        is_laid_out = self.length is None and (self.canvas or self.template)
        fields: dict[str, Any] = {"repetition_penalty": self.repeat_penalty, "grow": True} | self.model_dump(
            include=set(Options.model_fields), exclude_unset=True
        )
        options = Request(
            max_tokens=None if is_laid_out else min(length, config.max_canvas),
            prediction="".join(part.text for part in self.prediction.content),
            **fields,
        )
        extras = Extras(
            shows_canvas=self.diffusing and self.stream,
            stop_token_ids=self.stop_token_ids,
            top_logprobs=self.listed_tokens,
            logprob_token_ids=self.logprob_token_ids,
            read=read,
            prompt_logprobs=self.echoes and self.listed_tokens is not None,
        )
        prompts = self.prompts(options, extras)
        if len(prompts) * self.samples > MAX_CHOICES:
            raise RequestError("n", f"That makes {len(prompts) * self.samples} choices; the limit is {MAX_CHOICES}.")
        plans = [_plan_within_context(engine, *prompt) for prompt in prompts]
        if self.listed_tokens is not None:
            _refuse_many_logprobs(len(plans) * self.samples, max(plans, key=_scored_slots), self.listed_tokens)
        return [replace(plan, seed=plan.seed + sample) for plan in plans for sample in range(self.samples)]


def _scored_slots(plan: Plan) -> int:
    return len(plan.canvas) + len(plan.prompt_ids) * plan.prompt_logprobs


def _refuse_many_logprobs(choices: int, plan: Plan, top_logprobs: int) -> None:
    slots, each = _scored_slots(plan), 1 + (len(plan.logprob_token_ids) or top_logprobs)
    if (total := choices * slots * each) > MAX_LOGPROBS:
        message = f"{choices} choices of {slots} slots with {each} logprobs each make {total}"
        raise RequestError("logprobs", f"{message}; the limit is {MAX_LOGPROBS}.")


def _plan_within_context(engine: Engine, request: Request, extras: Extras) -> Plan:
    """Here a length is only an upper bound, so it yields to a long prompt."""
    try:
        return engine.plan(request, extras)
    except RequestError as error:
        if error.field != "max_tokens":
            raise
    least = engine.plan(request.model_copy(update={"max_tokens": 1}), extras)
    room = engine.planner.max_model_len - len(least.prompt_ids) - len(least.tail_ids)
    return engine.plan(request.model_copy(update={"max_tokens": room}), extras)


class ChatMessage(WithContent):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    tool_calls: list[EarlierCall] = Field(default=[], fail_fast=True)
    refusal: str = ""

    def message(self) -> Message:
        said = [part.text for part in self.content] + [self.refusal] * bool(self.refusal)
        text = "\n".join(said + [call.text for call in self.tool_calls])
        if self.role == "tool":
            return Message(role="user", content=f"The result of that call: {text}")
        return Message(role="system" if self.role == "developer" else self.role, content=text)


def _name_of(tool: object) -> str | None:
    match tool:
        case {"function": {"name": str(name)}}:
            return name
    return None


class ChatBody(Body):
    """OpenAI's chat completion. Unknown fields are ignored, and null is the default."""

    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    logprobs: bool = False
    top_logprobs: Integer = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    chat_template_kwargs: dict[str, Any] = Field({}, description="Template variables, such as `enable_thinking`.")
    tools: Any = Field(None, description="Used only with a named or required `tool_choice`.")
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
    def calls_a_tool(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def listed_tokens(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    def prompts(self, request: Request, extras: Extras) -> list[tuple[Request, Extras]]:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs", "top_logprobs needs logprobs to be true.")
        chat = request.model_copy(update={"messages": tuple(message.message() for message in self.messages)})
        if self.tool_choice != "auto" and self.tool_choice != "none":
            if self.diffusing:
                raise RequestError("diffusing", "Give diffusing or a forced tool_choice, not both.")
            extras = replace(extras, spec=forced_call(self.tools, self.tool_choice))
        return [(chat, replace(extras, chat_template_kwargs=self.chat_template_kwargs))]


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
    def fills_a_middle(self) -> bool:
        return bool(self.suffix)

    @property
    def echoes(self) -> bool:
        return self.echo

    def prompts(self, request: Request, extras: Extras) -> list[tuple[Request, Extras]]:
        if self.echo and (
            rival := "suffix" if self.suffix else "diffusing" if self.diffusing else extras.read and "a read"
        ):
            raise RequestError("echo", f"Give echo or {rival}, not both.")
        extras = replace(extras, suffix=self.suffix, add_special_tokens=self.add_special_tokens)
        return [(request, replace(extras, raw_prompt=prompt)) for prompt in self.prompt]
