"""Fields as people type them, such as `name, age: integer`, to the API's form. The functions raise `ValueError`."""

import json
from difflib import get_close_matches
from typing import Any

import regex

from lfm2_diffusion.tasks.typed.lists import as_json, lines_of, split, unbulleted, unfenced, unquoted, unwrapped

_NAMES = {
    "string": "string|str|text",
    "integer": "integer|int|whole number",
    "number": "number|float|decimal|double",
    "date": "date",
    "boolean": "boolean|bool|yes ?/ ?no|true ?/ ?false|yes or no|true or false",
    "list": "list|array",
}
_JSON_TYPES = {bool: "boolean", int: "number", float: "number"}
_LIST_OF = r"""(?i)(?|(?:list|array)(?: of |[\[<])(\w+)[\]>]?|(\w+)\[\]|\[["']?(\w+)["']?\])"""
_DASH = r"\s[-\u2013\u2014]\s"
_COLON, _PAUSE = rf"[:\uff1a=]|{_DASH}", rf"[,;:]|{_DASH}"  # after a name; between a type and a description
_COMMA = r"[,;\uff0c、\uff1b\t](?:\s+and\s)?"
_AND = rf"\s(?:and|&)\s(?<=(?:^[^:]{{1,256}}|:\s*(?:{'|'.join(_NAMES.values())})s?)\s\S+\s)"  # not in a description

Field = dict[str, Any]


def read_fields(typed: str) -> object:
    source = unfenced(typed)
    match as_json(source):
        case {"properties": dict()} | [str() | dict(), *_] as given:
            return given
        case dict(sample):
            fields = [_sampled(name, value) for name, value in sample.items()]
        case _ if regex.match(r"""(?s)\{.*?["']properties["']\s*:""", source):
            raise ValueError("that looks like a JSON Schema, but is not valid JSON")
        case _ if unwrapped(source).startswith(("[", "{")):
            raise ValueError("those brackets do not close, or hold no list of fields")
        case _:
            lines = lines_of(regex.sub(r"""(?<=\w["']) (?=["']\w)""", ", ", unwrapped(source)))  # a forgotten comma
            fields = _written([item for line in lines for item in _items_in(line, is_alone=len(lines) == 1)])
    if not (distinct := {json.dumps(field): field for field in fields if field["name"]}):
        raise ValueError("name the fields, such as: name, age: integer")
    return [*distinct.values()]


def _items_in(line: str, is_alone: bool) -> list[str]:
    """A line of its own may hold commas in its description."""
    bare = unbulleted(line).rstrip(",;")
    (name, detail), items = _halves(bare, _COLON), split(bare, _COMMA)
    if detail and ":" not in detail and not regex.search(_COMMA, name):
        has_own_line = line != unbulleted(line) or (not is_alone and not _kind(_halves(detail, _PAUSE)[0]))
        if has_own_line:
            return [bare]
    joined: list[str] = []
    for item in items:  # options such as S, M, L stay with their field
        if joined and _is_option(item) and _is_option(regex.split("[:,] ?", joined[-1])[-1]) and ":" in joined[-1]:
            joined[-1] += f", {item}"
        else:
            joined.append(item)
    if not is_alone or not joined or regex.search(r",\s+and\s", bare):
        return joined
    return [*joined[:-1], *split(joined[-1], _AND)]


def _written(items: list[str]) -> list[Field]:
    """Where brackets alone tell two fields apart, as in "phone (home)", they are part of the name."""
    halves = [_halves(item, _COLON) for item in dict.fromkeys(items)]
    names = [name for name, _ in halves]
    return [
        {"name": item}
        if item.endswith(")") and names.count(name) > 1
        else _described(unquoted(name).removesuffix("."), detail)
        for item, (name, detail) in zip(dict.fromkeys(items), halves, strict=True)
    ]


def _halves(text: str, separator: str) -> tuple[str, str]:
    """What stands before the first separator or a last bracket, and the rest."""
    parts = regex.fullmatch(rf"(?s)(.*?)(?|(?:{separator})(.*)|\(([^():]*)\))?", text)
    assert parts
    return parts[1].strip(), (parts[2] or "").strip()


def _described(name: str, detail: str) -> Field:
    """With a type, a description, or one after the other."""
    if (kind := _kind(detail)) or not detail:
        return {"name": name} | kind
    head, tail = _halves(detail, _PAUSE)
    if tail and (kind := _kind(head)):
        return {"name": name, **kind, "description": unquoted(tail)}
    if meant := get_close_matches(unquoted(head).lower(), [*_NAMES], 1, 0.8):
        raise ValueError(f"“{head}” is no type. For “{name[:80]}”, write {meant[0]}, or a longer description")
    return {"name": name, "description": unquoted(detail)}


def _kind(words: str) -> Field:
    """Empty if they name no type."""
    word = regex.sub(r"(?i)\?$|^optional | ?(?:\||or) ?(?:null|none)$", "", unquoted(words))
    if kind := _type(word):
        return {"type": kind}
    if item := regex.fullmatch(_LIST_OF, word):
        return _list_of(_type(item[1]))
    listed = regex.fullmatch(r"(?i)(?|(?:one of|enum)\b:?\s*\(?(.+?)\)?|(\[.+\]|[^|]+\|.+))", word)
    options = split(unwrapped(listed[1] if listed else word), r"[,|]|\sor\s")
    is_enum = len(options) > 1 and (listed or all(map(_is_option, options)))
    return {"type": "enum", "enum": [*map(unquoted, options)]} if is_enum else {}


def _is_option(word: str) -> bool:
    """No field would be called so."""
    return bool(regex.fullmatch(r"X{0,3}[A-Z]|[A-Z]?\d+", word))


def _type(word: str) -> str | None:
    return next((kind for kind, names in _NAMES.items() if regex.fullmatch(f"(?i)(?:{names})s?", word)), None)


def _list_of(item: str | None) -> Field:
    return {"type": "list" if item in (None, "string") else f"list[{item}]"}


def _sampled(name: str, value: object) -> Field:
    """As in {"name": "string"}, or in a sample of the answer."""
    match value:
        case str() | None:
            return _described(name, (value or "").strip())
        case dict() if value.keys() & {"type", "description", "enum"}:
            return {"name": name, **value}
        case dict() | [dict(), *_]:
            raise ValueError(f"“{name[:80]}” has fields of its own. Name each of those instead")
        case [str(), str(), *_]:
            return {"name": name, "type": "enum", "enum": value}
        case [*items]:
            item = next(iter(items), "")
            return {"name": name} | _list_of(_type(item) if isinstance(item, str) else _JSON_TYPES.get(type(item)))
    return {"name": name, "type": _JSON_TYPES[type(value)]}
