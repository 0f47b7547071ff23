"""`lfm2-diffusion batch`: answers a file of prompts, and goes on where an earlier run ended."""

import sys
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path

from filelock import FileLock, Timeout
from tqdm import tqdm

from lfm2_diffusion.cli.batch.answers import answer_rows, check, planner_of_rows
from lfm2_diffusion.cli.batch.defaults import Defaults, naming_lines, read_defaults
from lfm2_diffusion.cli.batch.flags import answering_flags, model_flags, refuse_other_flags
from lfm2_diffusion.cli.batch.output import JsonLines, Output, has_failed
from lfm2_diffusion.cli.batch.rows import TABLES, Row, is_openai, read_rows
from lfm2_diffusion.cli.batch.sheet import Sheet
from lfm2_diffusion.cli.batch.tables import Column
from lfm2_diffusion.cli.batch.truth import report, truth_columns
from lfm2_diffusion.cli.status import showing_progress
from lfm2_diffusion.engine.loading import load_engine
from lfm2_diffusion.errors import RequestError
from lfm2_diffusion.settings import Settings

Rows = Callable[[], Iterator[Row]]  # reads them from the start


def run(settings: Settings, arguments: Namespace) -> None:
    source, target = arguments.source, arguments.target
    rows = partial(read_rows, source, arguments.column)
    try:
        with naming_lines(arguments.examples):
            defaults = read_defaults(arguments)
            if not source.is_file():
                raise RequestError("", f"{source} is no file: a batch reads its input more than once.")
            if target.exists() and not target.is_file():
                raise RequestError("", f"{target} is no ordinary file: a batch reads its output to go on from it.")
            if not (total := sum(1 for _ in rows())):
                raise RequestError("", f"{source.name} has no prompts.")
            columns = [*dict.fromkeys(column for row in rows() for column in row.cells)]
            truths, output = truth_columns(columns, defaults, arguments.truth), _output(target, rows, columns, defaults)
            with _locked(target):
                new, failed = _finish(settings, defaults, source, rows, target, output, total)
        answered = ((row, line) for row, line, _ in output.answers(target, rows()))
        for text in report(answered, truths, defaults) if truths else ():
            print(text)
    except Timeout:
        raise RequestError("", f"Another batch is writing {target.name}.") from None
    except OSError as error:
        raise RequestError("", f"{error.filename or target} cannot be used: {error.strerror}.") from None
    summary = f"{target.name} has {total} rows, {new} of them new."
    if failed:
        raise RequestError("", f"{summary} {failed} have an error in place of an answer.")
    print(summary, file=sys.stderr)


def _output(target: Path, rows: Rows, columns: Sequence[Column], defaults: Defaults) -> Output:
    """By the file's name. One that was begun as JSONL stays so."""
    if (kind := target.suffix.lower()) not in TABLES:
        return JsonLines()
    with suppress(FileNotFoundError), target.open("rb") as file:
        if file.read(1) == b"{":
            return JsonLines()
    if any(is_openai(row.fields) for row in rows()):
        raise RequestError("", f"OpenAI's batch format is answered in JSONL: name a file such as {target.stem}.jsonl.")
    return Sheet(columns, defaults, "\t" if kind == ".tsv" else ";" if next(rows()).delimiter == ";" else ",")


@contextmanager
def _locked(target: Path) -> Iterator[None]:
    lock = Path(f"{target}.lock")
    with FileLock(lock, timeout=0):
        try:
            yield
        finally:
            with suppress(OSError):  # on Windows it is open, and `FileLock` removes it
                lock.unlink()


def _finish(
    settings: Settings, defaults: Defaults, source: Path, rows: Rows, target: Path, output: Output, total: int
) -> tuple[int, int]:
    """How many rows it answered, and how many of all have an error. Every refusal comes before the first change."""
    progress = output.progress(target, rows())
    if progress.has_flagless_lines:  # they were written when this was the default of every model
        settings = settings.model_copy(update={"mode": settings.mode or "diffusion"})
    flags = answering_flags(settings, defaults)
    refuse_other_flags(target, progress.flags, flags)
    if not progress.has_flagless_lines:  # such a file was begun in spite of its unreadable rows, which get error lines
        for row in islice(rows(), progress.rows, None):
            try:
                check(row, defaults)
            except RequestError as error:
                raise RequestError("", f"{source.name}, line {row.line}: {error}") from None
    failed = progress.failed
    if progress.rows == total and not progress.flags:
        return 0, failed

    with target.open("ab") as file:
        with showing_progress() as show:
            engine = load_engine(settings, show)
        flags = model_flags(settings, engine) | flags
        refuse_other_flags(target, progress.flags, flags)
        plan_row = planner_of_rows(engine, defaults)
        if defaults.fields:
            print("Fields:", ", ".join(f"{one.name!r} ({one.type})" for one in defaults.fields), file=sys.stderr)
        file.truncate(progress.whole_bytes)
        file.write(b"" if progress.rows else output.heading)
        answered = answer_rows(engine, islice(rows(), progress.rows, None), plan_row)
        counted = tqdm(answered, total=total, initial=progress.rows, unit="row", disable=None)
        for done, (row, answer) in enumerate(counted, progress.rows):
            file.write(output.encoded(row, answer, flags, is_first=not done))
            file.flush()
            failed += has_failed(answer)
    return total - progress.rows, failed
