"""The rows of a batch's input: JSONL of requests, a CSV column, or a prompt a line. They are read one at a time."""

import csv
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from lfm2_diffusion.errors import RequestError
from lfm2_diffusion.web.body import parse_object

MAX_FIELD_CHARACTERS = 1 << 24
DELIMITERS = ",;\t"
JSONL = (".jsonl", ".ndjson", ".json")
PROMPT, ID = "prompt", "id"


class Row(NamedTuple):
    id: Any  # its own, or else its number among the rows, from 1
    fields: dict[str, Any] | RequestError


def read_rows(path: Path, column: str | None) -> Iterator[Row]:
    """Blank rows are passed over. Raises `RequestError` for what is wrong with the whole file, and `OSError`."""
    kind = path.suffix.lower()
    is_table = kind in (".csv", ".tsv") or column is not None
    # Bytes that are not UTF-8 spoil their own row alone.
    with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="" if is_table else None) as file:
        if (start := file.read(4096)).lstrip().startswith("[") and kind in JSONL:
            raise RequestError("", f"{path.name} is a JSON array: give one object a line, as `jq -c '.[]'` writes it.")
        if "\0" in start:
            raise RequestError("", f"{path.name} is not text in UTF-8: save it in that encoding.")
        file.seek(0)
        lines = filter(str.strip, file)
        if is_table:
            rows: Iterator[dict[str, Any] | RequestError] = _table(file, path.name, column)
        else:
            rows = map(_request, lines) if kind in JSONL else ({PROMPT: line.strip()} for line in lines)
        for number, fields in enumerate(rows, 1):
            if isinstance(fields, RequestError):
                yield Row(number, fields)
            else:
                yield Row(fields.pop(ID, number), _if_unicode(fields))


def _request(line: str) -> dict[str, Any] | RequestError:
    try:
        return parse_object(line.strip().encode(errors="surrogateescape"), "row")
    except RequestError as error:
        return error


def _if_unicode(fields: dict[str, Any]) -> dict[str, Any] | RequestError:
    try:
        str(fields.get(PROMPT)).encode()
    except UnicodeEncodeError:
        return RequestError(PROMPT, "The row is not valid Unicode text in UTF-8.")
    return fields


def _table(file: TextIO, name: str, column: str | None) -> Iterator[dict[str, Any] | RequestError]:
    csv.field_size_limit(MAX_FIELD_CHARACTERS)
    heading = next(filter(str.strip, iter(file.readline, "")), "")
    delimiter = max(DELIMITERS, key=heading.count)
    names = [
        cell.strip().casefold() for cell in next(csv.reader([heading], delimiter=delimiter, skipinitialspace=True), [])
    ]
    wanted = (column or PROMPT).strip().casefold()
    if names and wanted not in names:
        mend = "the heading must come first, and --column names another"
        raise RequestError("", f"The first row of {name} has no {wanted!r}, only {names}: {mend}.")
    reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            yield RequestError("", f"The row that ends in line {reader.line_num + 1} is not CSV: {error}.")
            continue
        if len(names) == 1:  # its commas part nothing, so people leave them unquoted
            cells = [f"{delimiter} ".join(cells)]
        if any(map(str.strip, cells[len(names) :])):
            yield RequestError(
                "",
                f"The row in line {reader.line_num + 1} has too many cells: quote those with {delimiter!r}.",
            )
        elif any(map(str.strip, cells)):
            named = dict(zip(names, cells, strict=False))
            yield {PROMPT: named.get(wanted, "")} | ({ID: named[ID].strip()} if ID in named and wanted != ID else {})
