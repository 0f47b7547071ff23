"""How a caller asks for structured output: OpenAI's `response_format` and vLLM's `structured_outputs`."""

import json
import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, model_validator

from lfm2_diffusion.errors import RequestError
from lfm2_diffusion.fields import NullIsDefault
from lfm2_diffusion.structured.outline import outline

MAX_GRAMMAR_CHARACTERS = 32768
# The parser's limits miss the work of intersecting regexes, which is the product of their sizes.
MAX_INTERSECTION = 250_000
MAX_LABELS, MAX_LABEL_CHARACTERS = 256, 256
UNMET_SWITCHES = {
    "disable_additional_properties": "put additionalProperties: false in the schema",
    "whitespace_pattern": "JSON has one space after each comma and colon",
    "structural_tag": "give a grammar",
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


class Form(NamedTuple):
    """JSON of a schema, after some fixed text."""

    schema: str  # as JSON
    lead: str = ""
    purpose: str = ""
    closing: str = ""  # follows the JSON, and is left out of the answer


ANY_OBJECT = Form('{"type":"object"}')


@dataclass(frozen=True)
class GrammarSpec:
    """A grammar, one of some forms, or one of some labels."""

    field: str  # of the request, for errors
    grammar: str = ""
    syntax: Literal["lark", "grammar"] = "lark"  # the second is Lark or GBNF
    labels: tuple[str, ...] = ()
    forms: tuple[Form, ...] = ()
    wish: str = ""  # introduces the forms to the model

    def __post_init__(self) -> None:
        refuse_long(self.field, sum(len(form.schema) for form in self.forms))

    def hint(self) -> str:
        """Tells the model of it. Raises `RequestError`."""
        if self.forms == (ANY_OBJECT,):
            return "Answer in JSON."
        outlines = outline(self.field, [json.loads(form.schema) for form in self.forms])
        lines = (f"{form.lead}{shown} {form.purpose}".strip() for form, shown in zip(self.forms, outlines, strict=True))
        return self.wish + "\n".join(lines)


class Aliased(NullIsDefault):
    """pydantic has its own `schema` and `json`."""

    model_config = ConfigDict(frozen=True, serialize_by_alias=True)


class NamedSchema(Aliased):
    schema_: Schema = Field(alias="schema")


class ResponseFormat(Aliased):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None
    schema_: Schema | None = Field(default=None, alias="schema", description="llama.cpp's place for the schema.")

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if self.json_schema and self.schema_:
            raise ValueError("give json_schema or schema, not both")
        if self.type == "json_schema" and not (self.json_schema or self.schema_):
            raise ValueError("the type json_schema needs json_schema.schema")
        if self.type == "text" and (self.json_schema or self.schema_):
            raise ValueError("a schema needs the type json_schema")
        return self

    def spec(self) -> GrammarSpec | None:
        if self.type == "text":
            return None
        return _json_spec("response_format", self.json_schema.schema_ if self.json_schema else self.schema_ or None)


class StructuredOutputs(Aliased):
    """At most one of these."""

    model_config = ConfigDict(extra="forbid")

    json_: Schema | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Labels | None = None
    grammar: str | None = Field(default=None, description="Lark or GBNF.")

    disable_any_whitespace: bool = Field(default=False, description="vLLM's. JSON has fixed spaces either way.")
    disable_fallback: bool = Field(default=False, description="vLLM's. There is one backend either way.")
    disable_additional_properties: bool = Field(default=False, description="vLLM's. It must be false.")

    @model_validator(mode="before")
    @classmethod
    def _has_no_switch_to_ignore(cls, fields: object) -> object:
        for name, advice in UNMET_SWITCHES.items():
            if isinstance(fields, dict) and fields.get(name):
                raise ValueError(f"{name} cannot be honoured: {advice}")
        return fields

    @model_validator(mode="after")
    def _is_one(self) -> Self:
        if self.json_object + sum(kind is not None for kind in (self.json_, self.regex, self.choice, self.grammar)) > 1:
            raise ValueError("give only one of json, json_object, regex, choice and grammar")
        return self

    def spec(self) -> GrammarSpec | None:
        field = "structured_outputs"
        if self.json_object or self.json_ is not None:
            return _json_spec(field, self.json_)
        if self.choice:
            return GrammarSpec(field, labels=self.choice)  # listed in the prompt, they mislead a small model
        refuse_long(field, len(self.regex or self.grammar or ""))
        if self.regex is not None:
            return GrammarSpec(field, f"start: {lark_regex(self.regex)}")
        return None if self.grammar is None else GrammarSpec(field, self.grammar, "grammar")


def lark_regex(regex: str) -> str:
    """As a literal."""
    escapes = {"/": r"\/", "\n": r"\n", "\r": r"\r", "\\\n": r"\n"}
    return "/" + re.sub(r"(?s)\\.?|[/\n\r]", lambda match: escapes.get(match[0], match[0]), regex or "(?:)") + "/"


def written(field: str, schema: dict[str, Any]) -> str:
    """Without spaces, so that it is no longer than the caller's text."""
    try:
        return json.dumps(schema, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(field, f"The schema is not JSON: {error}.") from None


def refuse_long(field: str, characters: int) -> None:
    if characters > MAX_GRAMMAR_CHARACTERS:
        message = f"The schema or grammar has {characters} characters; the limit is {MAX_GRAMMAR_CHARACTERS}."
        raise RequestError(field, message)


def _json_spec(field: str, schema: dict[str, Any] | None) -> GrammarSpec:
    form = ANY_OBJECT if schema is None else Form(written(field, schema))
    return GrammarSpec(field, forms=(form,), wish="Answer in JSON of this form: ")
