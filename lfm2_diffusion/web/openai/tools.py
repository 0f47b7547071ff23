"""A forced tool call is a structured output of the form `name {arguments}`."""

import secrets
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import Field

from lfm2_diffusion.errors import RequestError
from lfm2_diffusion.fields import NullIsDefault
from lfm2_diffusion.structured.spec import Form, GrammarSpec, Schema, written
from lfm2_diffusion.web.body import validate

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
    function: Called

    @property
    def text(self) -> str:
        return f"{self.function.name} {self.function.arguments}"


def forced_call(tools: object, choice: Literal["required"] | Tool) -> GrammarSpec:
    """Tools are checked only here: those that the model is free not to call are ignored. Raises `RequestError`."""
    functions = [tool.function for tool in validate(Tools, {"tools": tools}).tools] if tools else []
    if not (functions := [one for one in functions if choice == "required" or one.name == choice.function.name]):
        raise RequestError("tool_choice", "tool_choice needs a tool of its name in tools.")
    forms = tuple(
        Form(written("tools", {"type": "object"} | (one.parameters or NO_PARAMETERS)), f"{one.name} ", one.description)
        for one in functions
    )
    return GrammarSpec("tools", forms=forms, wish="Answer with a call of this form:\n")


@dataclass(frozen=True)
class Call:
    """One choice's call, as OpenAI spells it."""

    id: str = field(default_factory=lambda: "call_" + secrets.token_hex(12))

    def whole(self, text: str) -> dict[str, Any]:
        name, _, arguments = text.partition(" ")
        return {"id": self.id, "type": "function", "function": {"name": name, "arguments": arguments}}

    def delta(self, sent: str, text: str) -> list[dict[str, Any]]:
        """Nothing until the name is whole."""
        if " " in sent:
            return [{"index": 0, "function": {"arguments": text[len(sent) :]}}]
        return [{"index": 0} | self.whole(text)] if " " in text else []
