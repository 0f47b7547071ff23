"""What all typed lists share: fences, bullets, quotes and separators."""

import json

import regex

MAX_TYPED_CHARACTERS = 1 << 16

_BULLET = regex.compile(r"^(?:[-*+\u2013\u2014]\s+|[•·▪◦]\s*|\d+[.)]\s+)")
_QUOTED = "|".join(f"{start}[^{end}\n]{{0,256}}{end}" for start, end in ('""', "“”", "''", "\u2018\u2019", "``"))
# Nothing within these separates items. An apostrophe or an inch mark opens no quote.
_GROUP = rf"(?<![\p{{L}}\d])(?:{_QUOTED})(?![\p{{L}}\d])|\([^()\n]*\)|\[[^\[\]\n]*\]"


def unfenced(text: str) -> str:
    """The text inside a code fence, or else the whole text. Raises `ValueError` if it is too long."""
    if len(text) > MAX_TYPED_CHARACTERS:
        raise ValueError(f"String has {len(text)} characters; the limit is {MAX_TYPED_CHARACTERS}")
    fenced = regex.search(r"(?s)```(?:[\w-]*[ \t]*\r?\n)?(.*?)(?:```|$)", text)
    return regex.sub(r"[^\S\t\r\n]+", " ", (fenced[1] if fenced else text).removeprefix("\ufeff")).strip()


def as_json(text: str) -> object:
    """None if it is not JSON."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def unwrapped(text: str) -> str:
    """Without brackets around the whole."""
    return regex.sub(r"^\[((?:[^\[\]]|\[[^\[\]]*\])*+)\]$|^\{([^{}]*)\}$", r"\1\2", text).strip()


def lines_of(text: str) -> list[str]:
    return [*filter(None, (line.replace("**", "").strip() for line in text.splitlines()))]


def unbulleted(line: str) -> str:
    return _BULLET.sub("", line)


def unquoted(item: str) -> str:
    return item[1:-1].strip() if regex.fullmatch(_QUOTED, item) else item


def split(text: str, separator: str) -> list[str]:
    """The items between those matches of `separator` that stand outside quotes and brackets."""
    return [*filter(None, map(str.strip, regex.split(f"(?i)(?:{_GROUP})(*SKIP)(*FAIL)|{separator}", text)))]
