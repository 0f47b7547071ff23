"""A batch's output as a table for a spreadsheet: the input's columns, and then the answers."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO

from lfm2_diffusion.cli.batch.defaults import Defaults
from lfm2_diffusion.cli.batch.output import Line, Output
from lfm2_diffusion.cli.batch.rows import Row
from lfm2_diffusion.cli.batch.tables import Column

OWN_COLUMNS = ("batch note", "batch error", "batch flags")
CUT_OFF = "The answer was cut off at its limit."

# A spreadsheet would run a cell that begins so, unless it is a number. An apostrophe before it makes it text.
_FORMULA = re.compile(r"(?!-\d[\d.,]*(?:[eE][+-]?\d+)?%?\Z)\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")


class Sheet(Output):
    """Every cell is in quotes, so a record is whole once it has an even number of them and a line's end."""

    def __init__(self, columns: Sequence[Column], defaults: Defaults, delimiter: str) -> None:
        self._columns, self._delimiter, self._has_label = columns, delimiter, bool(defaults.labels)
        self._fields = [field.name for field in defaults.fields]
        self._decimal_mark = (
            "," if delimiter == ";" else "."
        )  # where a comma is the decimal mark, semicolons part cells
        names = [column.name for column in columns]
        for name in ["label"] * self._has_label + self._fields or ["answer"]:
            while name.casefold() in {one.strip().casefold() for one in names}:
                name = f"predicted {name}"
            names += [name, f"{name} confidence"] if self._has_label or self._fields else [name]
        self.heading = "\ufeff".encode() + self._record([*names, *OWN_COLUMNS])  # Excel takes the mark for UTF-8

    def encoded(self, row: Row, answer: Line, flags: dict[str, Any], is_first: bool) -> bytes:
        cells = [answer.get("text")] if self._has_label or not self._fields else []
        if self._has_label:
            share = answer.get("scores", {}).get(answer.get("text"))
            cells.append(share and round(share, 4))
        cells += [answer.get(part, {}).get(name) for name in self._fields for part in ("values", "confidence")]
        notes = [f"{name}: {doubt}" for name, doubt in answer.get("ambiguous", {}).items()]
        notes += [CUT_OFF] * (answer.get("finish_reason") == "length")
        return self._record(
            [*self._own(row), *cells, " ".join(notes), answer.get("error"), flags if is_first else None]
        )

    def records(self, file: BinaryIO) -> Iterator[tuple[bytes, bool]]:
        lines, quotes = list[bytes](), 0
        for line in file:
            lines.append(line)
            if (quotes := quotes + line.count(b'"')) % 2 == 0 and line.endswith(b"\n"):
                yield b"".join(lines), True
                lines.clear()
        if lines:
            yield b"".join(lines), False

    def begins_an_answer(self, data: bytes, row: Row, number: int) -> bool:
        start = self._record(self._own(row)).removesuffix(b"\r\n") + self._delimiter.encode()
        return start.startswith(data[: len(start)])

    def answer(self, data: bytes, row: Row) -> Line | None:
        text = io.StringIO(data.decode(errors="replace"), newline="")
        cells = next(csv.reader(text, delimiter=self._delimiter), [])[len(self._columns) :]
        if not self.begins_an_answer(data, row, 0) or len(cells) <= len(OWN_COLUMNS):
            return None
        *found, _, error, flags = (cell[1:] if cell[:1] == "'" and _FORMULA.match(cell, 1) else cell for cell in cells)
        values = dict(zip(self._fields, found[2 * self._has_label :: 2], strict=False))
        try:
            return {"text": found[0], "values": values, "error": error, "flags": json.loads(flags or "{}")}
        except ValueError:
            return None

    def _own(self, row: Row) -> list[object]:
        return [row.cells.get(column) for column in self._columns]

    def _record(self, values: Iterable[object]) -> bytes:
        cells = (f"'{cell}" if _FORMULA.match(cell) else cell for cell in map(self._cell, values))
        csv.writer(text := io.StringIO(), delimiter=self._delimiter, quoting=csv.QUOTE_ALL).writerow(cells)
        return text.getvalue().encode(errors="backslashreplace")

    def _cell(self, value: object) -> str:
        match value:
            case None | str():
                return value or ""
            case bool():
                return str(value).upper()
            case int() | float():
                return str(value).removesuffix(".0").replace(".", self._decimal_mark)
            case [*items] if not any(isinstance(item, dict | list) for item in items):
                return "; ".join(map(self._cell, items))
        return json.dumps(value, ensure_ascii=False)
