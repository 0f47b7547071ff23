"""`lfm2-diffusion batch`: answers a file of prompts, and goes on where an earlier run ended."""

import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

from filelock import FileLock, Timeout
from tqdm import tqdm

from lfm2_diffusion.cli.batch.answers import answer_rows, check, planner_of_rows
from lfm2_diffusion.cli.batch.defaults import Defaults, read_defaults
from lfm2_diffusion.cli.batch.flags import answering_flags, model_flags, refuse_other_flags
from lfm2_diffusion.cli.batch.output import encoded, has_failed, read_progress
from lfm2_diffusion.cli.batch.rows import read_rows
from lfm2_diffusion.cli.status import showing_progress
from lfm2_diffusion.engine.loading import load_engine
from lfm2_diffusion.errors import RequestError
from lfm2_diffusion.settings import Settings


def run(settings: Settings, arguments: Namespace) -> None:
    source, target = arguments.source, arguments.target
    try:
        defaults = read_defaults(arguments)
        if not source.is_file():
            raise RequestError("", f"{source} is no file: a batch reads its input more than once.")
        if target.exists() and not target.is_file():
            raise RequestError("", f"{target} is no ordinary file: a batch reads its output to go on from it.")
        if not (total := sum(1 for _ in read_rows(source, arguments.column))):
            raise RequestError("", f"{source.name} has no prompts.")
        with _locked(target):
            new, failed = _finish(settings, defaults, source, arguments.column, target, total)
    except Timeout:
        raise RequestError("", f"Another batch is writing {target.name}.") from None
    except OSError as error:
        raise RequestError("", f"{error.filename or target} cannot be used: {error.strerror}.") from None
    summary = f"{target.name} has {total} rows, {new} of them new."
    if failed:
        raise RequestError("", f"{summary} {failed} have an error in place of an answer.")
    print(summary, file=sys.stderr)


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
    settings: Settings, defaults: Defaults, source: Path, column: str | None, target: Path, total: int
) -> tuple[int, int]:
    """How many rows it answered, and how many of all have an error. Every refusal comes before the first change."""
    progress = read_progress(target, read_rows(source, column))
    if progress.has_flagless_lines:  # they were written when this was the default of every model
        settings = settings.model_copy(update={"mode": settings.mode or "diffusion"})
    flags = answering_flags(settings, defaults)
    refuse_other_flags(target, progress.flags, flags)
    if not progress.has_flagless_lines:  # such a file was begun in spite of its unreadable rows, which get error lines
        for row in islice(read_rows(source, column), progress.rows, None):
            try:
                check(row, defaults)
            except RequestError as error:
                raise RequestError("", f"{source.name}, line {row.line}: {error}") from None
    failed = progress.failed
    if progress.rows == total and not progress.flags:
        return 0, failed

    with target.open("ab") as output:
        with showing_progress() as report:
            engine = load_engine(settings, report)
        flags = model_flags(settings, engine) | flags
        refuse_other_flags(target, progress.flags, flags)
        plan_row = planner_of_rows(engine, defaults)
        output.truncate(progress.whole_bytes)
        answered = answer_rows(engine, islice(read_rows(source, column), progress.rows, None), plan_row)
        for row, answer in tqdm(answered, total=total, initial=progress.rows, unit="row", disable=None):
            output.write(encoded(row, answer, flags))
            output.flush()
            failed += has_failed(answer)
    return total - progress.rows, failed
