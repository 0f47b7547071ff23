"""A JSON Schema as the model is shown it: `{"name": string, "tags": [string]}`."""

import json
from collections.abc import Sequence
from typing import Any

from lfm2_diffusion.errors import RequestError

MAX_OUTLINE_CHARACTERS = 32768  # references can make a short schema's outline very long
MAX_DEPTH = 128


def outline(field: str, schemas: Sequence[dict[str, Any]]) -> list[str]:
    """Each whole, or else it raises `RequestError`. What an outline has no sign for shows as `any`."""
    writer = _Writer(field)
    return [writer.text_of(schema) for schema in schemas]


class _Writer:
    def __init__(self, field: str) -> None:
        self._field, self._room = field, MAX_OUTLINE_CHARACTERS

    def text_of(self, root: dict[str, Any]) -> str:
        self._root = root
        self._pieces: list[str] = []
        self._recursive: set[str] = set()  # references that have been met within themselves, and show by name
        self._write(root, ("#",))
        return "".join(self._pieces)

    def _write(self, schema: object, within: tuple[str, ...]) -> None:
        """`within` has an entry for each level above: its reference, if it is one."""

        def each(schemas: Sequence[object], pointer: str = "") -> None:
            for place, one in enumerate(schemas):
                self._add(" | " if place else "")
                self._write(one, (*within, pointer))

        if len(within) > MAX_DEPTH:
            raise self._refusal(f"{MAX_DEPTH} levels")
        match schema:
            case {"$ref": str(pointer)} if pointer in within or pointer in self._recursive:
                self._recursive.add(pointer)
                self._add(pointer.rpartition("/")[2].lstrip("#") or "the same form")
            case {"$ref": str(pointer)}:
                target: Any = self._root
                for key in pointer.split("/")[1:]:
                    target = target.get(key) if isinstance(target, dict) else None
                each([target], pointer)
            case {"const": value}:
                self._add(json.dumps(value, ensure_ascii=False))
            case {"enum": list(values)}:
                each([{"const": value} for value in values])
            case {"anyOf": list(options)} | {"oneOf": list(options)} | {"allOf": [_] as options}:
                each(options)
            case {"properties": dict(properties)}:
                self._add("{")
                for place, (name, value) in enumerate(properties.items()):
                    self._add(f"{', ' if place else ''}{json.dumps(name, ensure_ascii=False)}: ")
                    each([value])
                    if isinstance(value, dict) and isinstance(description := value.get("description"), str):
                        self._add(f" ({description})")
                self._add("}")
            case {"items": dict(item)}:
                self._add("[")
                each([item])
                self._add("]")
            case {"type": list(kinds)}:
                each([{"type": kind} for kind in kinds])
            case {"format": str(kind)} | {"type": str(kind)}:
                self._add(kind)
            case _:
                self._add("any")

    def _add(self, piece: str) -> None:
        self._room -= len(piece)
        if self._room < 0:
            raise self._refusal(f"{MAX_OUTLINE_CHARACTERS} characters")
        self._pieces.append(piece)

    def _refusal(self, limit: str) -> RequestError:
        message = f"The schema's outline has more than the limit of {limit}. With show_schema: false it needs none."
        return RequestError(self._field, message)
