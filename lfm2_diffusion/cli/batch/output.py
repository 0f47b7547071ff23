"""A batch's output, which is its own record of progress: a line for each row, whole or not at all."""

import csv
import io
import json
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lfm2_diffusion.cli.batch.rows import Row
from lfm2_diffusion.cli.batch.tables import PROMPT
from lfm2_diffusion.errors import RequestError


@dataclass
class Progress:
    rows: int = 0
    failed: int = 0
    whole_bytes: int = 0  # all but a last line that a kill cut short
    flags: dict[str, Any] = field(default_factory=dict)
    has_flagless_lines: bool = False  # the first release wrote those


def checksum(content: object) -> str:
    return f"{zlib.crc32(json.dumps(content).encode()):08x}"


def encoded(row: Row, answer: dict[str, Any], flags: dict[str, Any]) -> bytes:
    """`row` and `flags` tell a resumed batch whether it is still the same."""
    return _json({"id": row.id, "row": checksum(row.fields), **answer, "flags": flags}) + b"\n"


def has_failed(line: dict[str, Any]) -> bool:
    return bool(line.get("error") or ("response" in line and line["response"]["status_code"] != 200))


def read_progress(target: Path, rows: Iterator[Row]) -> Progress:
    """Raises `RequestError` unless it holds nothing but answers to the first of `rows`."""
    progress = Progress()
    if not target.exists():
        return progress
    with target.open("rb") as file:
        for number, data in enumerate(file, 1):
            row, line, is_whole = next(rows, None), _parsed(data), data.endswith(b"\n")
            if not row or not (_answers(line, row) if line or is_whole else _begins_an_answer(data, row, number)):
                raise RequestError(
                    "", f"Line {number} of {target.name} is not an answer to this input: name another file."
                )
            if is_whole:
                progress.rows += 1
                progress.failed += has_failed(line)
                progress.whole_bytes += len(data)
                progress.flags = progress.flags or line.get("flags", {})
                progress.has_flagless_lines |= "flags" not in line
    return progress


def _json(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace")


def _parsed(data: bytes) -> dict[str, Any]:
    """Empty if it is no JSON object."""
    try:
        line = json.loads(data)
    except ValueError:
        return {}
    return line if isinstance(line, dict) else {}


def _begins_an_answer(data: bytes, row: Row, number: int) -> bool:
    """Only a first line needs much to show that it is ours."""
    start = b'{"id": ' if number > 1 else b'{"id": %s, "row": "' % _json(row.id)
    return start.startswith(data[: len(start)])


def _answers(line: dict[str, Any], row: Row) -> bool:
    if (_json(line.get("id")), line.get("row")) == (_json(row.id), checksum(row.fields)):
        return True
    return "flags" not in line and _answered_in_the_first_release(line, row)


def _answered_in_the_first_release(line: dict[str, Any], row: Row) -> bool:
    """It summed the error of a row that it could not read, kept blank ids, and spaced the commas of a lone column."""
    if "error" in line and line.get("row") == checksum(line["error"]):
        return True
    prompt = io.StringIO(str(row.fields.get(PROMPT))[: csv.field_size_limit()], newline="")
    spaced = {PROMPT: ", ".join(next(csv.reader(prompt, skipinitialspace=True), []))}
    has_its_id = row.fault is not None or line.get("id") in (row.id, "", None)
    return has_its_id and line.get("row") in (checksum(row.fields), checksum(spaced))
