"""The rows of a CSV or TSV file."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from lfm2_diffusion.errors import RequestError

PROMPT, ID = "prompt", "id"
MAX_FIELD_CHARACTERS = 1 << 24
DELIMITERS = ",;\t|"
NO_DELIMITER = "\0"  # for a lone column: its commas part nothing, so people leave them unquoted
DECLARATION = re.compile(r'"?sep=([^"\r\n])"?[\s,;]*', re.IGNORECASE)  # as Excel reads it, in the first line


class Column(NamedTuple):
    name: str
    place: int = 0  # tells apart those of one name


class Entry(NamedTuple):
    line: int
    fields: dict[str, Any]  # with any id
    fault: str | None
    cells: dict[Column, Any]
    delimiter: str = ","


class Record(NamedTuple):
    line: int  # where it begins
    cells: list[str]
    texts: list[str]  # its lines as they were typed
    is_misquoted: bool  # then `cells` are those of its first line, with their quotes


def read_table(file: TextIO, path: Path, column: str) -> Iterator[Entry]:
    """Raises `RequestError` where rows cannot be told apart."""
    csv.field_size_limit(MAX_FIELD_CHARACTERS)
    wanted = column.strip().casefold()
    if not (found := _heading(file, path, wanted)):
        return
    heading, delimiter = found
    names, after = _names(heading), heading.line + len(heading.texts) - 1
    if twice := next((name for name in (wanted, ID) if names.count(name) > 1), None):
        raise RequestError("", f"{path.name}, line {heading.line}: Two columns are called {twice!r}: rename one.")
    delimiter, place = delimiter if len(names) > 1 else NO_DELIMITER, names.index(wanted)
    columns = [Column(name, place) for place, name in enumerate(heading.cells)]
    # Some programs end every row with a delimiter. Where only some rows have one more, their cells may have moved.
    width = max(len(names), min((len(record.cells) for record in _records(file, delimiter, after)), default=0))

    for record in _records(file, delimiter, after):
        if len(record.texts) > 1 and (record.is_misquoted or _looks_like_rows(record, delimiter, len(names))):
            cause = f"A quote opens a cell that runs on to line {record.line + len(record.texts) - 1}"
            mend = "If the quote is text, double it and put the cell in quotes"
            mend += "" if record.is_misquoted else "; if those lines are one cell, save the table with commas"
            raise RequestError("", f"{path.name}, line {record.line}: {cause}. {mend}.")
        cells, fault = record.cells, None
        named = dict(zip(names, cells, strict=False))
        own = named.get(ID, "").strip() if wanted != ID else ""
        row = f"The row with the id {own[:40]!r}" if own else "The row"
        if record.is_misquoted and delimiter not in ("\t", NO_DELIMITER):  # in those two, a quote may be plain text
            fault = f"{row} has a stray quote: double it, and put its cell in quotes."
        elif _has_text(cells[len(names) :]) or (len(cells) > width and _has_text(cells[place + 1 :])):
            fault = f"{row} has too many cells: put quotes around those with {delimiter!r}."
        elif wanted not in named:
            fault = f"{row} has too few cells to reach {wanted!r}: put quotes around those with a line break."
        elif len(names) > 1 and _names(record) == names:
            fault = "The heading is repeated here: delete this line."
        by_column = dict(zip(columns, chain(cells, repeat("")), strict=False))
        yield Entry(record.line, {ID: own, PROMPT: named.get(wanted, "")}, fault, by_column, delimiter)


def _heading(file: TextIO, path: Path, wanted: str) -> tuple[Record, str] | None:
    """With the delimiter, which is the first that makes `wanted` a cell of it. None if the file is blank."""
    declared = DECLARATION.fullmatch(file.readline())
    usual = "\t" if path.suffix.lower() == ".tsv" else ","
    headings = []
    for delimiter in declared[1] if declared else dict.fromkeys(usual + DELIMITERS):
        if not (heading := next(_records(file, delimiter, after=bool(declared)), None)):
            return None
        if wanted in _names(heading) and not (heading.is_misquoted and len(heading.texts) > 1):
            return heading, delimiter
        headings.append(heading)
    heading = max(headings, key=lambda heading: (heading.line, len(heading.cells)))
    cause = f"The first row has no {wanted!r}, only {_names(heading)}"
    mend = "the heading must come first, and --column names another"
    raise RequestError("", f"{path.name}, line {heading.line}: {cause}: {mend}.")


def _records(file: TextIO, delimiter: str, after: int) -> Iterator[Record]:
    """Those that begin after so many lines, and are not blank."""
    file.seek(0)
    texts: list[str] = []

    def lines() -> Iterator[str]:
        for text in islice(file, after, None):
            texts.append(text)
            yield text

    reader = csv.reader(lines(), delimiter=delimiter, skipinitialspace=delimiter != " ", strict=True)
    while True:
        line = after + reader.line_num + 1
        try:
            cells, is_misquoted = next(reader), False
        except StopIteration:
            return
        except csv.Error:
            cells, is_misquoted = _with_quotes(texts[0], delimiter), True
        if _has_text(cells):
            yield Record(line, cells, texts.copy(), is_misquoted)
        texts.clear()


def _looks_like_rows(record: Record, delimiter: str, columns: int) -> bool:
    """Many programs write TSV without quoting, so there two stray quotes can enclose whole rows."""
    rows = (_with_quotes(text, delimiter) for text in record.texts if text.strip())
    return delimiter == "\t" and all(len(cells) == columns and cells[0].strip() for cells in rows)


def _with_quotes(text: str, delimiter: str) -> list[str]:
    return text.rstrip("\r\n").split(delimiter)


def _names(record: Record) -> list[str]:
    return [cell.strip().casefold() for cell in record.cells]


def _has_text(cells: list[str]) -> bool:
    return any(map(str.strip, cells))
