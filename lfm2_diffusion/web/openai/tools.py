"""Tools and their calls, as OpenAI spells them."""

import secrets
from contextlib import suppress
from typing import Any, Literal

from pydantic import Field

from lfm2_diffusion.decoding.frame import Frame
from lfm2_diffusion.decoding.plan import Plan
from lfm2_diffusion.errors import RequestError
from lfm2_diffusion.fields import NullIsDefault
from lfm2_diffusion.structured.spec import Schema
from lfm2_diffusion.tasks.tools.calls import Declared
from lfm2_diffusion.web.body import parse_object, validate

MAX_TOOLS = 128
NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


class Function(NullIsDefault):
    name: str = Field(pattern=r"^[\w.-]{1,64}$")
    description: str = ""
    parameters: Schema = Field(default={})


class Tool(NullIsDefault):
    type: Literal["function"] = "function"
    function: Function


class Tools(NullIsDefault):
    tools: list[Tool] = Field(min_length=1, max_length=MAX_TOOLS, fail_fast=True)


class Called(NullIsDefault):
    name: str
    arguments: str = "{}"


class EarlierCall(NullIsDefault):
    id: str = ""
    function: Called

    @property
    def text(self) -> str:
        return f"{self.function.name} {self.function.arguments}"

    def parsed(self) -> dict[str, Any]:
        """As a template takes it. A call that was cut short keeps its text."""
        function: dict[str, Any] = self.function.model_dump()
        with suppress(RequestError):
            function["arguments"] = parse_object(self.function.arguments.encode())
        return {"id": self.id, "type": "function", "function": function}


def offered(tools: object, name: str | None) -> list[Declared]:
    """All by their names, or the one of that name. Raises `RequestError`."""
    functions = [tool.function for tool in validate(Tools, {"tools": tools}).tools] if tools else []
    if not (functions := [one for one in functions if name in (None, one.name)]):
        raise RequestError("tool_choice", "tool_choice needs a tool of its name in tools.")
    if len({one.name for one in functions}) < len(functions):
        raise RequestError("tools", "Two tools have the same name.")
    return [
        Declared(one.name, one.description, {"type": "object"} | (one.parameters or NO_PARAMETERS))
        for one in sorted(functions, key=lambda one: one.name)
    ]


def new_call_id() -> str:
    return "call_" + secrets.token_hex(12)


def tool_of(frame: Frame) -> str | None:
    """That whose arguments the frame's text is."""
    return frame.decision.tool if frame.decision else None


def prompt_tokens(plan: Plan, frame: Frame) -> int:
    """Of the prompt that was answered."""
    own = len(plan.prompt.ids) + len(plan.prompt.tail_ids)
    return frame.decision.prompt_tokens if frame.decision else own


def thought_tokens(frame: Frame) -> int:
    """Those that were written before a tool or none was chosen, and so are not on the frame's canvas."""
    return frame.decision.thought_tokens if frame.decision else 0
