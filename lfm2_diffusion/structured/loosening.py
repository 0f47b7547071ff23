"""A normalised schema as `llguidance` can follow it. What it cannot hold is put in other words, or else left out."""

import json
import math
from typing import Any

from lfm2_diffusion.structured import formats
from lfm2_diffusion.structured.patterns import Patterns
from lfm2_diffusion.structured.schema import DEFINITIONS, KINDS, LIST, MAP, ONE, Node
from lfm2_diffusion.structured.spec import MAX_INTERSECTION

# One spelling of each value, so that keys and punctuation are forced.
OPTIONS = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "json_allow_general_unicode_escapes": False,
    "coerce_one_of": True,
}
NOT_HELD = {
    *("not", "if", "then", "else", "uniqueItems", "contains", "minContains", "maxContains"),
    *("propertyNames", "dependentRequired", "dependentSchemas"),
    *("pattern", "format"),  # as they stand
}


def json_rule(schema: Node, patterns: Patterns) -> str:
    """As the right side of a Lark rule."""
    definitions = schema["$defs"]
    holds_patterns = can_hold_patterns(schema, patterns)

    def loosened(given: Node | bool) -> Node | bool:
        if isinstance(given, bool):
            return given
        if given.get("not") in (True, {}):
            return False
        given = _with_keys_held(given, definitions, patterns)
        node = {keyword: each(keyword, value) for keyword, value in given.items() if keyword not in NOT_HELD}
        loose = patterns[given["pattern"]].loose if holds_patterns and "pattern" in given else []
        if strings := [*filter(None, [formats.holding(given.get("format", "")), *({"pattern": one} for one in loose)])]:
            node["allOf"] = [*node.get("allOf", ()), *strings]
        return node

    def each(keyword: str, value: Any) -> Any:
        kind = MAP if keyword == "$defs" else KINDS.get(keyword)
        if kind == MAP:
            return {name: loosened(one) for name, one in value.items()}
        return loosened(value) if kind == ONE else list(map(loosened, value)) if kind == LIST else value

    root = loosened(schema)
    assert root is not True
    return "%json " + json.dumps((root or {"allOf": [False]}) | {"x-guidance": OPTIONS}, ensure_ascii=False)


def can_hold_patterns(schema: Node, patterns: Patterns) -> bool:
    return _largest_intersection(schema, patterns) <= MAX_INTERSECTION


def _largest_intersection(schema: Node, patterns: Patterns) -> int:
    """A bound on it, for any string in the answer. It stops counting past the limit."""
    known: dict[int, int] = {}

    def ways(node: Node | bool) -> int:
        if isinstance(node, bool) or id(node) in known:
            return known.get(id(node), 1)
        known[id(node)] = 1  # for a reference back to it
        target = schema["$defs"][node["$ref"].removeprefix(DEFINITIONS)] if "$ref" in node else True
        members = [*node.get("properties", {}).values(), *node.get("prefixItems", ())]
        members += [node.get("items", True), node.get("additionalProperties", True)]
        choices = (node.get("anyOf", ()), node.get("oneOf", ()), node.get("patternProperties", {}).values(), members)
        factors = [*map(ways, [target, *node.get("allOf", ())]), *(max(map(ways, one), default=1) for one in choices)]
        own = patterns[node["pattern"]].ways if "pattern" in node else 1
        known[id(node)] = min(own * math.prod(factors), MAX_INTERSECTION + 1)
        return known[id(node)]

    return ways(schema)


def _with_keys_held(given: Node, definitions: Node, patterns: Patterns) -> Node:
    node = dict(given)
    if "patternProperties" in node:
        by_pattern = node.pop("patternProperties")
        if all(patterns[pattern].is_held for pattern in by_pattern):
            node["patternProperties"] = {patterns[pattern].loose[0]: one for pattern, one in by_pattern.items()}
        else:
            node.pop("additionalProperties", None)
    elif "properties" not in node and isinstance(names := node.get("propertyNames"), dict):
        if "$ref" in names and isinstance(target := definitions[names["$ref"].removeprefix(DEFINITIONS)], dict):
            names = target | names
        node |= _named(names, node.get("additionalProperties", True), patterns)
    if not node.get("properties", {}).keys() <= set(node.get("required", ())):  # it counts no optional keys
        node = {keyword: value for keyword, value in node.items() if keyword not in ("minProperties", "maxProperties")}
    return node


def _named(names: Node, values: Node | bool, patterns: Patterns) -> Node:
    """An object whose keys fit `names`."""
    if keys := [names["const"]] if "const" in names else names.get("enum"):
        return {"properties": {key: values for key in keys if isinstance(key, str)}, "additionalProperties": False}
    if "pattern" in names:
        pattern = patterns[names["pattern"]].loose[0]
    elif names.get("format") in formats.PATTERNS:
        pattern = formats.PATTERNS[names["format"]]
    elif "minLength" in names or "maxLength" in names:
        most = int(names["maxLength"]) if "maxLength" in names else ""
        pattern = rf"^[\s\S]{{{int(names.get('minLength', 0))},{most}}}$"
    else:
        return {}
    return {"patternProperties": {pattern: values}, "additionalProperties": False}
