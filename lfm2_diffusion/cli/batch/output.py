"""A batch's output, which is its own record of progress: a record for each row, whole or not at all."""

import csv
import io
import json
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from lfm2_diffusion.cli.batch.rows import Row
from lfm2_diffusion.cli.batch.tables import PROMPT
from lfm2_diffusion.errors import RequestError

Line = dict[str, Any]  # an answer, as JSONL has it


@dataclass
class Progress:
    rows: int = 0
    failed: int = 0
    whole_bytes: int = 0  # all but a last record that a kill cut short
    flags: dict[str, Any] = field(default_factory=dict)
    has_flagless_lines: bool = False  # the first release wrote those


class Output(ABC):
    """A format."""

    heading = b""

    @abstractmethod
    def encoded(self, row: Row, answer: Line, flags: dict[str, Any], is_first: bool) -> bytes:
        """With what tells a resumed batch whether the row and the flags are still the same."""

    @abstractmethod
    def records(self, file: BinaryIO) -> Iterator[tuple[bytes, bool]]:
        """Each with whether it is whole."""

    @abstractmethod
    def answer(self, data: bytes, row: Row) -> Line | None:
        """Of a whole record, unless that is no answer to the row."""

    @abstractmethod
    def begins_an_answer(self, data: bytes, row: Row, number: int) -> bool: ...

    def answers(self, target: Path, rows: Iterator[Row]) -> Iterator[tuple[Row, Line, int]]:
        """Each with its end in the file. Raises `RequestError` unless they answer the first of `rows`."""
        with target.open("rb") as file:
            if not self.heading.startswith(file.read(end := len(self.heading))):
                raise RequestError("", f"{target.name} has other columns than this batch writes: name another file.")
            for number, (data, is_whole) in enumerate(self.records(file), 1):
                row = next(rows, None)
                if row and is_whole and (line := self.answer(data, row)):
                    yield row, line, (end := end + len(data))
                elif not row or is_whole or not self.begins_an_answer(data, row, number):
                    where = f"Row {number + 1}" if self.heading else f"Line {number}"
                    raise RequestError(
                        "", f"{where} of {target.name} is not an answer to this input: name another file."
                    )

    def progress(self, target: Path, rows: Iterator[Row]) -> Progress:
        progress = Progress()
        for _, line, end in self.answers(target, rows) if target.exists() else ():
            progress.rows += 1
            progress.failed += has_failed(line)
            progress.whole_bytes = end
            progress.flags = progress.flags or line.get("flags", {})
            progress.has_flagless_lines |= "flags" not in line
        return progress


class JsonLines(Output):
    def encoded(self, row: Row, answer: Line, flags: dict[str, Any], is_first: bool) -> bytes:
        return _json({"id": row.id, "row": checksum(row.fields), **answer, "flags": flags}) + b"\n"

    def records(self, file: BinaryIO) -> Iterator[tuple[bytes, bool]]:
        return ((data, data.endswith(b"\n")) for data in file)

    def answer(self, data: bytes, row: Row) -> Line | None:
        line = _parsed(data)
        if (_json(line.get("id")), line.get("row")) == (_json(row.id), checksum(row.fields)):
            return line
        return line if "flags" not in line and _answered_in_the_first_release(line, row) else None

    def begins_an_answer(self, data: bytes, row: Row, number: int) -> bool:
        """Only a first line needs much to show that it is ours."""
        if _parsed(data):
            return bool(self.answer(data, row))
        start = b'{"id": ' if number > 1 else b'{"id": %s, "row": "' % _json(row.id)
        return start.startswith(data[: len(start)])


def checksum(content: object) -> str:
    return f"{zlib.crc32(json.dumps(content).encode()):08x}"


def has_failed(line: Line) -> bool:
    return bool(line.get("error") or ("response" in line and line["response"]["status_code"] != 200))


def _json(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace")


def _parsed(data: bytes) -> dict[str, Any]:
    """Empty if it is no JSON object."""
    try:
        line = json.loads(data)
    except ValueError:
        return {}
    return line if isinstance(line, dict) else {}


def _answered_in_the_first_release(line: dict[str, Any], row: Row) -> bool:
    """It summed the error of a row that it could not read, kept blank ids, and spaced the commas of a lone column."""
    if "error" in line and line.get("row") == checksum(line["error"]):
        return True
    prompt = io.StringIO(str(row.fields.get(PROMPT))[: csv.field_size_limit()], newline="")
    spaced = {PROMPT: ", ".join(next(csv.reader(prompt, skipinitialspace=True), []))}
    has_its_id = row.fault is not None or line.get("id") in (row.id, "", None)
    return has_its_id and line.get("row") in (checksum(row.fields), checksum(spaced))
