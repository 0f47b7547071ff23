"""`lfm2-diffusion batch`. The output is its own record of progress: a line for each row, whole or not at all."""

import json
import sys
import zlib
from argparse import Namespace
from collections import deque
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout
from tqdm import tqdm

from lfm2_diffusion.cli.options import checked, shared_options, with_room
from lfm2_diffusion.cli.rows import Row, read_rows
from lfm2_diffusion.cli.status import showing_progress
from lfm2_diffusion.decoding.frame import Frame
from lfm2_diffusion.decoding.plan import Plan
from lfm2_diffusion.decoding.request import Message, Request
from lfm2_diffusion.engine.engine import Engine
from lfm2_diffusion.engine.loading import load_engine
from lfm2_diffusion.errors import RequestError
from lfm2_diffusion.settings import Settings
from lfm2_diffusion.web.body import validate
from lfm2_diffusion.web.errors import Failure
from lfm2_diffusion.web.lines import done_line


def run(settings: Settings, arguments: Namespace) -> None:
    source, target, shared = arguments.source, arguments.target, shared_options(arguments)
    system = [Message(role="system", content=checked(arguments.system))] if arguments.system else []
    lock = Path(f"{target}.lock")
    try:
        if not source.is_file():
            raise RequestError("", f"{source} is no file: a batch reads its input more than once.")
        total = sum(1 for _ in read_rows(source, arguments.column))
        if not total:
            raise RequestError("", f"{source.name} has no prompts.")
        with FileLock(lock, timeout=0), target.open("a+b") as output:
            done, failed = _written(output, read_rows(source, arguments.column), target)
            if done < total:
                with showing_progress() as report:
                    engine = load_engine(settings, report)
                lines = _answers(engine, islice(read_rows(source, arguments.column), done, None), shared, system)
                for line in tqdm(lines, total=total, initial=done, unit="row", disable=None):
                    output.write(_encoded(line) + b"\n")
                    output.flush()
                    failed += "error" in line
        lock.unlink(missing_ok=True)
    except Timeout:
        raise RequestError("", f"Another batch is writing {target.name}.") from None
    except OSError as error:
        raise RequestError("", f"{error.filename or target} cannot be used: {error.strerror}.") from None
    summary = f"{target.name} has {total} rows, {total - done} of them new."
    if failed:
        raise RequestError("", f"{summary} {failed} have an error in place of an answer.")
    print(summary, file=sys.stderr)


def _written(output: BinaryIO, rows: Iterator[Row], target: Path) -> tuple[int, int]:
    """How many rows it has, and how many of them failed. It drops a line that a kill cut short."""
    done = failed = whole_bytes = 0
    output.seek(0)
    for line in output:
        is_whole = line.endswith(b"\n")
        start = _start_of(row) if (row := next(rows, None)) else None
        if not start or not (line.startswith(start) if is_whole else start.startswith(line[: len(start)])):
            raise RequestError(
                "", f"Line {done + 1} of {target.name} is not an answer to this input: name another file."
            )
        if is_whole:
            done += 1
            failed += line.startswith(b'"error"', len(start))
            whole_bytes += len(line)
    output.truncate(whole_bytes)
    return done, failed


def _label(row: Row) -> dict[str, Any]:
    """`row` tells a resumed batch whether the input is still the same."""
    content = str(row.fields) if isinstance(row.fields, RequestError) else row.fields
    return {"id": row.id, "row": f"{zlib.crc32(json.dumps(content).encode()):08x}"}


def _encoded(fields: dict[str, Any]) -> bytes:
    return json.dumps(fields, ensure_ascii=False).encode(errors="backslashreplace")


def _start_of(row: Row) -> bytes:
    return _encoded(_label(row))[:-1] + b", "


def _answers(engine: Engine, rows: Iterator[Row], shared: Request, system: list[Message]) -> Iterator[dict[str, Any]]:
    waiting: deque[tuple[Row, Plan | RequestError]] = deque()

    def plan(row: Row) -> Plan | RequestError:
        try:
            waiting.append((row, engine.plan(with_room(_request(row, shared, system), engine.card))))
        except RequestError as error:
            waiting.append((row, error))
        return waiting[-1][1]

    for outcome in engine.finish_all(map(plan, rows)):
        row, planned = waiting.popleft()
        if isinstance(outcome, Frame) and isinstance(planned, Plan):
            answer = {
                name: value for name, value in done_line(outcome, planned).items() if name not in ("done", "timing")
            }
            yield _label(row) | answer | {"seed": outcome.seed}
        elif isinstance(outcome, Exception):
            yield _label(row) | Failure.of(outcome).native()


def _request(row: Row, shared: Request, system: list[Message]) -> Request:
    """A row's own fields win over the flags."""
    if isinstance(row.fields, RequestError):
        raise row.fields
    request = validate(Request, shared.model_dump(exclude_unset=True) | row.fields)
    if not system or (request.messages and (request.prompt or request.messages[0].role == "system")):
        return request
    prompt = (request.prompt or "").strip()
    asked = request.messages or ((Message(role="user", content=prompt),) if prompt else ())
    return request.model_copy(update={"prompt": None, "messages": (*system, *asked)}) if asked else request
