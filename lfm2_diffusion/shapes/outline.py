"""A JSON Schema as the model is shown it: `{"name": string, "tags": [string]}`."""

import json
from collections.abc import Iterator
from itertools import islice
from typing import Any

MAX_PIECES = 400  # references can make a short schema's outline very long
MAX_DEPTH = 8


def outline(schema: dict[str, Any]) -> str:
    """It is not checked yet, so whatever is not understood shows as `any`."""
    return "".join(islice(_pieces(schema, schema, MAX_DEPTH), MAX_PIECES))


def _pieces(schema: object, root: dict[str, Any], depth: int) -> Iterator[str]:
    def each(schemas: list[Any], separator: str) -> Iterator[str]:
        for place, one in enumerate(schemas):
            yield separator if place else ""
            yield from _pieces(one, root, depth - 1)

    match schema if depth else None:
        case {"$ref": str(pointer)}:
            target: Any = root
            for key in pointer.split("/")[1:]:
                target = target.get(key) if isinstance(target, dict) else None
            yield from each([target], "")
        case {"const": value}:
            yield json.dumps(value, ensure_ascii=False)
        case {"enum": list(values)}:
            yield from each([{"const": value} for value in values], " | ")
        case {"anyOf": list(options)} | {"oneOf": list(options)} | {"allOf": [_] as options}:
            yield from each(list(options), " | ")
        case {"properties": dict(properties)}:
            yield "{"
            for place, (name, value) in enumerate(properties.items()):
                yield f"{', ' if place else ''}{json.dumps(name, ensure_ascii=False)}: "
                yield from each([value], "")
                if isinstance(value, dict) and isinstance(description := value.get("description"), str):
                    yield f" ({description})"
            yield "}"
        case {"items": dict(item)}:
            yield "["
            yield from each([item], "")
            yield "]"
        case {"type": list(kinds)}:
            yield from each([{"type": kind} for kind in kinds], " | ")
        case {"format": str(kind)} | {"type": str(kind)}:
            yield kind
        case _:
            yield "any"
