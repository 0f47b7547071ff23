"""The fields that a caller asks for, by name or in a flat JSON Schema, and the forms of their values."""

from contextlib import suppress
from typing import Annotated, Any, Literal, NotRequired, Self, cast, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints, model_validator
from typing_extensions import TypedDict  # pydantic cannot read the standard one before Python 3.12

from lfm2_diffusion.fields import NullIsDefault
from lfm2_diffusion.structured.spec import MAX_LABELS, Label

MAX_FIELDS, MAX_NAME_CHARACTERS, MAX_DESCRIPTION_CHARACTERS = 32, 128, 256

Scalar = Literal["string", "number", "integer", "date", "boolean", "enum"]
List = Literal["list", "list[string]", "list[number]", "list[integer]", "list[date]", "list[enum]"]
Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=MAX_NAME_CHARACTERS)]
Options = Annotated[tuple[Label | int | float, ...], Field(min_length=1, max_length=MAX_LABELS, fail_fast=True)]

# Any value may be null and none is made up, so these have no bearing.
IGNORED_KEYWORDS = {"title", "default", "examples", "required", "additionalProperties", "nullable", "deprecated"}


Item = bool | int | float | str
# Not stripped, since spans count from its first character.
Source = Annotated[str, StringConstraints(pattern=r"\S")]


class Extracted(TypedDict):
    values: dict[str, Item | list[Item] | None]
    spans: dict[str, list[tuple[int, int]]]
    confidence: dict[str, float]
    ambiguous: NotRequired[dict[str, str]]


class FilledText(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    text: Source
    values: dict[str, Item | list[Item] | None] = Field(description="A field that is left out is null.")


class WantedField(NullIsDefault):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    name: Name
    type: Scalar | List = "string"
    description: Annotated[str, StringConstraints(strip_whitespace=True, max_length=MAX_DESCRIPTION_CHARACTERS)] = ""
    enum: Options | None = Field(None, description="The values that it may have.")

    @model_validator(mode="before")
    @classmethod
    def _from_any_form(cls, given: object) -> object:
        if not isinstance(given, dict):
            return {"name": given} if isinstance(given, str) else given
        if given.get("type") not in ("array", "list"):
            return given
        rest = {key: value for key, value in given.items() if key != "items"}
        items = given.get("items") or {}
        return rest | _list_of({"type": items} if isinstance(items, str) else items, {}, "items")

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if "enum" in self.type and not self.enum:
            raise ValueError("the type enum needs its values, in enum")
        if self.enum and self.type == "boolean":
            raise ValueError("a boolean takes no enum")
        return self

    @property
    def is_list(self) -> bool:
        return self.type.startswith("list")

    @property
    def kind(self) -> Scalar:
        """Of its value, or of each item."""
        return "enum" if self.enum else cast(Scalar, self.type.removeprefix("list").strip("[]") or "string")

    @property
    def options(self) -> tuple[str | float | bool, ...]:
        """Empty if its values are spans."""
        return (True, False) if self.type == "boolean" else tuple(dict.fromkeys(self.enum or ()))

    def items(self, given: object) -> list[Any]:
        """Of a value that a caller gives. A table's cell has a list as text."""
        if self.is_list and isinstance(given, str):
            from lfm2_diffusion.tasks.typed.lists import split, unquoted, unwrapped

            given = [*map(unquoted, split(unwrapped(given.strip()), r"[;\n]|(?<!\d),|,(?!\d| \d{4}\b)"))]
        return [
            item for item in (given if isinstance(given, list) else [given]) if item is not None and str(item).strip()
        ]


def _as_list(given: object) -> object:
    """An object is a schema, or else has each field's type under its name."""
    if isinstance(given, str):
        from lfm2_diffusion.tasks.typed.fields import read_fields

        given = read_fields(given)
    if not isinstance(given, dict):
        return given
    if not isinstance(given.get("properties"), dict):
        if given.get("type") == "object":
            raise ValueError("the schema has no properties")
        given = {"properties": {name: {"type": one} if isinstance(one, str) else one for name, one in given.items()}}
    if (count := len(given["properties"])) > MAX_FIELDS:
        raise ValueError(f"the schema has {count} fields, and may have at most {MAX_FIELDS}")
    _refuse_other_keywords("the schema", given, {"type", "properties", "description", "definitions"})
    return [{"name": name} | _field(name, schema, given) for name, schema in given["properties"].items()]


def _field(name: str, schema: object, root: dict[str, Any]) -> dict[str, Any]:
    node = _resolved(name, schema, root)
    kinds = node.get("type", "string")
    kinds = [kind for kind in kinds if kind != "null"] if isinstance(kinds, list) else [kinds]
    if len(kinds) != 1 or kinds[0] not in (*get_args(Scalar), "array", *get_args(List)):
        raise ValueError(f"{name[:80]} needs one of the types {', '.join(get_args(Scalar))} and array")
    _refuse_other_keywords(name, node, {"type", "description", "enum", "format", "items"})
    if node.get("format", "date") != "date":
        raise ValueError(f"{name[:80]} has a format other than date, which cannot be honoured: leave it out")
    field = {"type": "date" if "format" in node else kinds[0], "description": node.get("description")}
    if "enum" in node:
        field["enum"] = [one for one in node["enum"] if one is not None] if isinstance(node["enum"], list) else ()
    return field | (_list_of(node["items"], root, name) if "items" in node else {})


def _list_of(schema: object, root: dict[str, Any], name: str) -> dict[str, Any]:
    if "items" in (node := _resolved(name, schema, root)):
        raise ValueError(f"{name[:80]} is a list of lists, but fields are flat")
    item = _field(name, node, root)
    return {"type": f"list[{item['type']}]"} | ({"enum": item["enum"]} if "enum" in item else {})


def _resolved(name: str, schema: object, root: dict[str, Any]) -> dict[str, Any]:
    """As pydantic and zod write them, an optional value is a union with null, and an enum is a reference."""
    if not isinstance(schema, dict):
        raise ValueError(f"{name[:80]} needs a type, or a schema")
    node = dict(schema)
    match node.get("anyOf"):
        case [dict(one), {"type": "null"}] | [{"type": "null"}, dict(one)]:
            del node["anyOf"]
            node = one | node
    if "$ref" in node:
        target: Any = root
        for key in str(node.pop("$ref")).split("/")[1:]:
            target = target.get(key) if isinstance(target, dict) else None
        if not isinstance(target, dict):
            raise ValueError(f"the $ref of {name[:80]} is not within the schema")
        node = target | node
    return node


def _refuse_other_keywords(name: str, node: dict[str, Any], known: set[str]) -> None:
    for keyword in sorted(node.keys() - known - IGNORED_KEYWORDS):
        if not str(keyword).startswith("$"):
            raise ValueError(f"{name[:80]} has the keyword {keyword[:80]}, which cannot be honoured: leave it out")


def _checked(fields: tuple[WantedField, ...]) -> tuple[WantedField, ...]:
    names = [field.name for field in fields]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise ValueError(f"two fields are called {twice!r}")
    if (options := sum(len(field.enum or ()) for field in fields)) > MAX_LABELS:
        raise ValueError(f"the enums have {options} values in all; the limit is {MAX_LABELS}")
    return fields


WantedFields = Annotated[
    tuple[WantedField, ...],
    Field(min_length=1, max_length=MAX_FIELDS, fail_fast=True),
    BeforeValidator(_as_list, json_schema_input_type=list[str | WantedField] | dict[str, Any] | str),
    AfterValidator(_checked),
]


def fields_like(schema: dict[str, Any]) -> tuple[WantedField, ...]:
    """Those of any object's properties that a field can stand for, without their other constraints."""
    fields, properties = [], schema.get("properties")
    for name, given in properties.items() if isinstance(properties, dict) and len(properties) <= MAX_FIELDS else ():
        with suppress(ValueError):
            node = {key: value for key, value in _resolved(name, given, schema).items() if key in ("type", "enum")}
            fields.append(WantedField.model_validate({"name": name} | _field(name, node, schema)))
    return tuple(field for field in fields if field.name in (properties or ()))
