"""Messages to prompt ids, through a Jinja template. Only the template's own text can hold a control token."""

import json
import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, Literal, NamedTuple, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from pydantic import BaseModel, ConfigDict

from lfm2_diffusion.errors import LoadError, RequestError
from lfm2_diffusion.text.tokenizer import BREAK, REASONING_TAGS, SPLIT, Tokenizer

_HERE, _NAME = "\udffe", "\udffc"  # find the end of a turn's content, and a tool's name, in the rendered text
_NO_TOOLS: dict[str, object] = {"tools": None, "documents": None}  # as `transformers` passes them
_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")


# A role, its content, and any other keys of a message as `transformers` has them, such as `tool_calls`.
Turn = tuple[str, str, *tuple[Mapping[str, Any], ...]]


class CallForm(NamedTuple):
    """How a template writes a call, around its arguments in JSON."""

    start: str  # with `_NAME` for the tool's
    closing: str  # up to a control token

    def opening(self, tool: str) -> str:
        return self.start.replace(_NAME, tool)


class Message(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    role: Literal["system", "user", "assistant"]
    content: str


def calls_in(turn: Turn) -> list[dict[str, Any]]:
    return [call for more in turn[2:] for call in more.get("tool_calls", ())]


def clean(text: str) -> str:
    """Text as editors and keyboards vary it (line ends, a byte-order mark, split accents), in one form."""
    return unicodedata.normalize("NFC", re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff")))


def has_piled_marks(text: str, limit: int) -> bool:
    """Whether more than `limit` combining marks stand in a row."""
    marks = "".join(one for one in set(text) if unicodedata.combining(unicodedata.normalize("NFD", one)[0]))
    return bool(marks) and max(map(len, re.findall(f"[{marks}]+", text))) > limit


class _Generation(Extension):
    """`{% generation %}` marks the answers for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class ChatTemplate:
    plain_tags: re.Pattern[str] | None = None  # mark its turns in ordinary tokens, so content spells them in others

    def __init__(
        self,
        tokenizer: Tokenizer,
        template: str,
        variables: Mapping[str, object] | None = None,
        default_system: str | None = None,
        for_tools: str = "",
    ) -> None:
        self._tokenizer = tokenizer
        self._variables = variables or {}
        tokenizer.reserve(tag for tag in tokenizer.added_ids if tag in template + for_tools and _TAG.fullmatch(tag))
        self._default_system = default_system
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _Generation]
        )
        # What templates written for `transformers` expect to find.
        sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        sandbox.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        try:
            self._template = sandbox.from_string(template)
            self._for_tools = sandbox.from_string(for_tools) if for_tools else self._template
        except jinja2.TemplateError as error:
            raise LoadError(f"The chat template is not valid Jinja ({error}): fetch that file again.") from error

    def encode(
        self, turns: Sequence[Turn], options: Mapping[str, object], continue_final_message: bool = False
    ) -> list[int]:
        """`options` are variables of the template. Raises `RequestError`.

        With `continue_final_message` the ids end within the last turn, in place of opening another.
        """
        return self._tokenizer.encode_marked(
            self._around_end(turns, options)[0] if continue_final_message else self._render(turns, options, True)
        )

    @cached_property
    def call_form(self) -> CallForm | None:
        """None unless the template shows tools, their results, and calls with their arguments in JSON."""
        function = {"name": _NAME, "description": "<purpose>", "parameters": {"type": "object", "properties": {}}}
        call = {"id": "call12345", "type": "function", "function": {"name": _NAME, "arguments": {_HERE: 0}}}
        options, asked = {"tools": [{"type": "function", "function": function}]}, ("user", "Hi")
        turns: list[Turn] = [asked, ("assistant", "", {"tool_calls": [call]})]
        try:
            whole = self._render([*turns, ("tool", "<result>", {"tool_call_id": call["id"]})], options, True)
            before, found, after = self._render(turns, options, False).partition(
                json.dumps({_HERE: 0}, ensure_ascii=False)
            )
            plain = self._around_end([asked, ("assistant", "")], options)[0]
        except RequestError:
            return None
        if not (found and "<purpose>" in whole and "<result>" in whole):
            return None
        shared = os.path.commonprefix([before, plain])  # noqa: RUF071  # they are no paths
        closing = re.split(self._tokenizer.controls_in(after) or "$", after)[0]
        return CallForm(before.removeprefix(shared).removesuffix(" "), closing)

    @cached_property
    def takes_system(self) -> bool:
        try:
            return _HERE in self._render([("system", _HERE), ("user", "Hi")], {}, True)
        except RequestError:
            return False

    def closing(self) -> str:
        """What the template writes after an answer. Raises `RequestError`."""
        return self._around_end([("user", "Hi"), ("assistant", "Hello")], {})[1]

    def _around_end(self, turns: Sequence[Turn], options: Mapping[str, object]) -> tuple[str, str]:
        *earlier, (role, content, *_) = turns
        before, found, after = self._render([*earlier, (role, content + _HERE)], options, False).partition(_HERE)
        if not found:
            raise RequestError("messages", "The model's chat template leaves out the last message.")
        return before, after

    def _render(self, turns: Sequence[Turn], options: Mapping[str, object], opens_answer: bool) -> str:
        if self._default_system and turns[0][0] != "system":
            turns = [("system", self._default_system), *turns]
        messages = [self._message(*turn) for turn in turns]
        variables = _NO_TOOLS | {name: self._defuse(value) for name, value in options.items()}
        try:
            return (self._for_tools if options.get("tools") else self._template).render(
                {**variables, **self._variables, "messages": messages, "add_generation_prompt": opens_answer}
            )
        except (jinja2.TemplateError, TypeError, ValueError, ArithmeticError) as error:
            if isinstance(error, RequestError):
                raise
            field = "chat_template_kwargs" if options else "messages"
            raise RequestError(field, f"The model's chat template cannot use these {field}.") from error

    def _message(self, role: str, content: str, *others: Mapping[str, Any]) -> dict[str, object]:
        message = {"role": role, "content": self._defuse(content, REASONING_TAGS if role == "assistant" else ())}
        return message | {key: self._defuse(value) for more in others for key, value in more.items()}

    def _defuse(self, value: object, spared: Sequence[str] = ()) -> object:
        if isinstance(value, dict):
            return {self._defuse(key): self._defuse(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._defuse(item) for item in value]
        if isinstance(value, str) and self.plain_tags:
            value = self.plain_tags.sub(lambda tag: SPLIT.join(tag[0]), value)
        if isinstance(value, str) and (controls := self._tokenizer.controls_in(value)):
            # By lookahead, as two spellings may overlap.
            return re.sub(f"(?s)(?=({controls})).", lambda m: m[0] if m[1] in spared else m[0] + BREAK, value)
        return value


def _refuse(reason: str) -> NoReturn:
    raise RequestError("messages", f"The model's chat template refuses these messages: {reason}")
