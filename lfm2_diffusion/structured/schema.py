"""A caller's JSON Schema, of any draft, in one checked form: that of 2020-12, with only what bears on validity.

Each reference points into the root's `$defs`. Nothing is fetched, and no `$schema` is left to pick another validator.
"""

from typing import Any

from referencing import Registry, Specification
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012, specification_with

from lfm2_diffusion.structured.patterns import Patterns

Node = dict[str, Any]

DEFINITIONS = "#/$defs/"
MAX_NODES = 16384  # references may overlap, and each is read apart
MAX_DEPTH = 128  # at Python's own limit, the Rust code under the libraries panics and ends the thread
TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
UNSUPPORTED = ("unevaluatedProperties", "unevaluatedItems", "$dynamicRef", "$recursiveRef")

ONE, LIST, MAP = "a schema", "a list of schemas", "an object of schemas"
COUNT, NUMBER, STEP, FLAG, TEXT = "a count", "a number", "a number above 0", "true or false", "a string"
VALUE, VALUES, NAMES, NAMES_BY_NAME = "a value", "a list", "a list of strings", "an object of lists of strings"
# By the type that a keyword bears on, what its value is.
KEYWORDS: dict[str | None, dict[str, str]] = {
    None: {"const": VALUE, "enum": VALUES, "$ref": TEXT}
    | dict.fromkeys(("allOf", "anyOf", "oneOf"), LIST)
    | dict.fromkeys(("not", "if", "then", "else"), ONE),
    "number": {"multipleOf": STEP}
    | dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), NUMBER),
    "string": {"minLength": COUNT, "maxLength": COUNT, "pattern": TEXT, "format": TEXT},
    "array": {"prefixItems": LIST, "items": ONE, "contains": ONE, "uniqueItems": FLAG}
    | dict.fromkeys(("minItems", "maxItems", "minContains", "maxContains"), COUNT),
    "object": {"required": NAMES, "dependentRequired": NAMES_BY_NAME, "minProperties": COUNT, "maxProperties": COUNT}
    | dict.fromkeys(("properties", "patternProperties", "dependentSchemas"), MAP)
    | dict.fromkeys(("additionalProperties", "propertyNames"), ONE),
}
KINDS = {keyword: kind for keywords in KEYWORDS.values() for keyword, kind in keywords.items()}


def normalised(schema: Node, patterns: Patterns) -> Node:
    """Adds the schema's patterns to `patterns`. Raises `ValueError`."""
    return _Reader(schema, patterns).read()


class _Reader:
    def __init__(self, root: Node, patterns: Patterns) -> None:
        dialect = root.get("$schema")
        self._draft: Specification[Any] = specification_with(str(dialect), default=DRAFT202012)
        self._root, self._patterns, self._nodes, self._depth = root, patterns, 0, 0
        self._numbers: dict[int, int] = {}  # of the targets, by their identity
        self._targets: list[Any] = []
        self._shared: dict[str, Node] = {}

    def read(self) -> Node:
        root = self._draft.create_resource(self._root)
        registry: Registry[Any] = Registry()
        try:
            schema = self._node(self._root, registry.resolver_with_root(root))
            definitions = {
                str(number): self._node(target.contents, target.resolver, entered=True)
                for number, target in enumerate(self._targets)  # which grows meanwhile
            }
        except (AttributeError, TypeError):  # the library takes a schema to be well formed
            raise ValueError("An $id, an $anchor or what a $ref leads through is malformed.") from None
        assert isinstance(schema, dict)
        return schema | {"$defs": definitions | self._shared}

    def _node(self, given: object, resolver: Any, entered: bool = False) -> Node | bool:
        self._nodes += 1
        if self._nodes > MAX_NODES:
            raise ValueError(f"Its references make more than the limit of {MAX_NODES} subschemas.")
        if self._depth > MAX_DEPTH:
            raise ValueError(f"It has more than the limit of {MAX_DEPTH} levels.")
        if isinstance(given, bool):
            return given
        if not isinstance(given, dict):
            raise ValueError(f"A schema is an object or a boolean, not {given!r}.")
        if keyword := next((keyword for keyword in UNSUPPORTED if keyword in given), None):
            raise ValueError(f"The keyword {keyword} is not supported.")
        if not entered and given is not self._root:
            resolver = resolver.in_subresource(self._draft.create_resource(given))

        types = given.get("type", list(TYPES))
        types = types if isinstance(types, list) else [types]
        if not all(kind in TYPES for kind in types):
            raise ValueError(f"A type is one of {', '.join(TYPES)}, not {given['type']!r}.")
        bearing = {None, *("number" if kind == "integer" else kind for kind in types)}
        node = {"type": given["type"]} if "type" in given else {}
        self._depth += 1
        for keyword, value in _modernised(given).items():
            if any(keyword in KEYWORDS.get(kind, ()) for kind in bearing):
                node[keyword] = self._value(keyword, value, resolver)
        self._depth -= 1
        if "propertyNames" in node and isinstance(values := node.get("additionalProperties"), dict):
            name = f"values{len(self._shared)}"  # a grammar repeats it for each name
            self._shared[name], node["additionalProperties"] = values, {"$ref": DEFINITIONS + name}
        for pattern in [*node.get("patternProperties", ()), *([node["pattern"]] if "pattern" in node else ())]:
            self._patterns.add(pattern)
        return node

    def _value(self, keyword: str, value: Any, resolver: Any) -> Any:
        if not _is(kind := KINDS[keyword], value):
            raise ValueError(f"{keyword} must be {kind}, not {value!r}.")
        if kind == ONE:
            return self._node(value, resolver)
        if kind == LIST:
            return [self._node(one, resolver) for one in value]
        if kind == MAP:
            return {name: self._node(one, resolver) for name, one in value.items()}
        return self._reference(value, resolver) if keyword == "$ref" else value

    def _reference(self, reference: str, resolver: Any) -> str:
        try:
            target = resolver.lookup(reference)
        except (Unresolvable, ValueError):
            raise ValueError(f"The $ref {reference!r} is not within the schema, and nothing is fetched.") from None
        if id(target.contents) not in self._numbers:
            self._numbers[id(target.contents)] = len(self._targets)
            self._targets.append(target)
        return f"{DEFINITIONS}{self._numbers[id(target.contents)]}"


def _modernised(given: Node) -> Node:
    """Drafts 4 to 7 spell a few things otherwise."""
    node = dict(given)
    if isinstance(node.get("items"), list):
        node["prefixItems"], node["items"] = node["items"], node.get("additionalItems", True)
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
            node[exclusive] = node.pop(bound)
    if isinstance(needs := node.get("dependencies"), dict):
        node["dependentSchemas"] = {
            name: {"required": need} if isinstance(need, list) else need for name, need in needs.items()
        }
    return node


def _is(kind: str, value: Any) -> bool:
    if kind in (COUNT, NUMBER, STEP):
        is_number = type(value) in (int, float)
        return is_number and (kind == NUMBER or (value > 0 if kind == STEP else value >= 0 and value == int(value)))
    if kind == NAMES:
        return isinstance(value, list) and all(isinstance(name, str) for name in value)
    if kind == NAMES_BY_NAME:
        return isinstance(value, dict) and all(_is(NAMES, names) for names in value.values())
    return isinstance(value, {LIST: list, VALUES: list, MAP: dict, FLAG: bool, TEXT: str}.get(kind, object))
