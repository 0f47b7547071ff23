"""The rows of a batch's input: JSONL of requests, a table's column, or a prompt a line. They are read one at a time."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple, TextIO

from lfm2_diffusion.cli.batch.tables import ID, PROMPT, Column, Entry, read_table
from lfm2_diffusion.errors import RequestError
from lfm2_diffusion.web.body import parse_object

JSONL, TABLES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
CUSTOM_ID = "custom_id"
NOT_UNICODE = "The row is not valid Unicode text in UTF-8: save the file in that encoding."


class Row(NamedTuple):
    id: Any  # its own, or else from its number among the rows, from 1
    line: int  # where it begins
    fields: dict[str, Any]
    fault: str | None  # why `fields` may not be what was typed
    cells: Mapping[Column, Any] = MappingProxyType({})  # all that the input has of it
    delimiter: str = ","


def is_openai(fields: dict[str, Any]) -> bool:
    """Whether they are a line of OpenAI's batch format."""
    return CUSTOM_ID in fields or {"url", "body"} <= fields.keys()


def read_rows(path: Path, column: str | None) -> Iterator[Row]:
    """Blank rows are passed over. Raises `RequestError` where rows cannot be told apart, and `OSError`."""
    kind = path.suffix.lower()
    is_table = kind in TABLES or (column is not None and kind not in JSONL)
    # Bytes that are not UTF-8 are kept until their line is known.
    with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="" if is_table else None) as file:
        if (start := file.read(4096)).lstrip().startswith("[") and kind in JSONL:
            raise RequestError("", f"{path.name} is a JSON array: give one object a line, as `jq -c '.[]'` writes it.")
        if "\0" in start:
            raise RequestError("", f"{path.name} has NUL bytes, as UTF-16 and workbooks do: save it as text in UTF-8.")
        file.seek(0)
        if is_table:
            entries = read_table(file, path, column or PROMPT)
        elif kind in JSONL:
            entries = _objects(file, column)
        else:
            entries = (Entry(line, {PROMPT: text}, None, {Column(PROMPT): text}) for line, text in _lines(file))
        for number, (line, fields, fault, cells, delimiter) in enumerate(entries, 1):
            own = fields.pop(ID, None)
            if not _is_unicode(own):
                own, fault = None, NOT_UNICODE
            elif not _is_unicode(fields.get(PROMPT)):
                fault = NOT_UNICODE
            if own in (None, ""):
                own = f"batch_req_{number}" if is_openai(fields) else number
            yield Row(own, line, fields, fault, cells, delimiter)


def _lines(file: TextIO) -> Iterator[tuple[int, str]]:
    return ((line, text) for line, text in enumerate(map(str.strip, file), 1) if text)


def _objects(file: TextIO, column: str | None) -> Iterator[Entry]:
    custom_ids: dict[str, int] = {}  # each with its first line
    for line, text in _lines(file):
        try:
            fields = parse_object(text.encode(errors="surrogateescape"), "row")
        except RequestError as error:
            is_one_object = text.startswith("{") and text.endswith("}")
            mend = "" if is_one_object else " Give one object a line, as `jq -c .` writes them."
            yield Entry(line, {"": text}, str(error).replace("line 1, ", "") + mend, {})
            continue
        cells, fault = {Column(name): value for name, value in fields.items()}, None
        if column is not None:
            fault = None if column in fields else f"The row has no field {column!r}, only {list(fields)}."
            fields = {ID: None if column == ID else fields.get(ID), PROMPT: fields.get(column)}
        elif CUSTOM_ID in fields and (first := custom_ids.setdefault(str(fields[CUSTOM_ID]), line)) != line:
            fault = f"Line {first} has the same {CUSTOM_ID}."
        yield Entry(line, fields, fault, cells)


def _is_unicode(value: object) -> bool:
    try:
        str(value).encode()
    except UnicodeEncodeError:
        return False
    return True
