"""How a caller asks for a shape: OpenAI's `response_format` and vLLM's `structured_outputs`."""

import json
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, model_validator

from lfm2_diffusion.errors import RequestError
from lfm2_diffusion.fields import NullIsDefault
from lfm2_diffusion.shapes.outline import outline

MAX_GRAMMAR_CHARACTERS = 32768
MAX_LABELS, MAX_LABEL_CHARACTERS = 64, 256

# One spelling of each value, so that keys and punctuation are forced. A schema's own options cannot loosen the check.
JSON_OPTIONS = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "json_allow_general_unicode_escapes": False,
}


def _parsed(schema: object) -> object:
    try:
        return json.loads(schema) if isinstance(schema, str) else schema
    except (ValueError, RecursionError):
        raise ValueError("should be a JSON Schema, or one written as JSON") from None


def _distinct(labels: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(labels))


Schema = Annotated[dict[str, Any], BeforeValidator(_parsed, json_schema_input_type=dict[str, Any] | str)]
Label = Annotated[str, Field(min_length=1, max_length=MAX_LABEL_CHARACTERS)]
Labels = Annotated[
    tuple[Label, ...], Field(min_length=1, max_length=MAX_LABELS, fail_fast=True), AfterValidator(_distinct)
]


@dataclass(frozen=True)
class Shape:
    """A grammar, or else labels."""

    field: str  # of the request, for errors
    grammar: str = ""
    syntax: Literal["lark", "regex", "grammar"] = "lark"  # the last is Lark or GBNF
    labels: tuple[str, ...] = ()
    hint: str = ""  # tells the model of it


class Aliased(NullIsDefault):
    """pydantic has its own `schema` and `json`."""

    model_config = ConfigDict(frozen=True, serialize_by_alias=True)


class NamedSchema(Aliased):
    schema_: Schema = Field(alias="schema")


class ResponseFormat(Aliased):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if self.type == "json_schema" and not self.json_schema:
            raise ValueError("the type json_schema needs json_schema.schema")
        return self

    def shape(self) -> Shape | None:
        if self.type == "text":
            return None
        given = self.json_schema if self.type == "json_schema" else None
        return _json_shape("response_format", given.schema_ if given else {"type": "object"})


class StructuredOutputs(Aliased):
    """At most one of these."""

    model_config = ConfigDict(extra="forbid")

    json_: Schema | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Labels | None = None
    grammar: str | None = Field(default=None, description="Lark or GBNF.")

    @model_validator(mode="after")
    def _is_one(self) -> Self:
        if self.json_object + sum(kind is not None for kind in (self.json_, self.regex, self.choice, self.grammar)) > 1:
            raise ValueError("give only one of json, json_object, regex, choice and grammar")
        return self

    def shape(self) -> Shape | None:
        field = "structured_outputs"
        if self.json_object or self.json_ is not None:
            return _json_shape(field, {"type": "object"} if self.json_ is None else self.json_)
        if self.choice:
            return Shape(field, labels=self.choice)  # listed in the prompt, they mislead a small model
        if self.regex is not None:
            return Shape(field, self.regex, "regex")
        return None if self.grammar is None else Shape(field, self.grammar, "grammar")


def json_rule(field: str, schema: dict[str, Any]) -> str:
    """As the right side of a Lark rule."""
    text = json.dumps(schema | {"x-guidance": JSON_OPTIONS}, ensure_ascii=False)
    refuse_long(field, text)
    return f"%json {text}"


def refuse_long(field: str, grammar: str) -> None:
    if len(grammar) > MAX_GRAMMAR_CHARACTERS:
        message = f"The schema or grammar has {len(grammar)} characters; the limit is {MAX_GRAMMAR_CHARACTERS}."
        raise RequestError(field, message)


def _json_shape(field: str, schema: dict[str, Any]) -> Shape:
    rule = json_rule(field, schema)
    hint = "Answer in JSON." if schema == {"type": "object"} else f"Answer in JSON of this form: {outline(schema)}"
    return Shape(field, f"start: {rule}", hint=hint)
