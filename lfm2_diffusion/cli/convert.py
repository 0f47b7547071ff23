"""`lfm2-diffusion convert`"""

import math
import shlex
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from tqdm import tqdm

from lfm2_diffusion.cli.batch.answers import check, messages_of, prompt_ids
from lfm2_diffusion.cli.batch.defaults import Defaults
from lfm2_diffusion.cli.batch.output import checksum
from lfm2_diffusion.cli.batch.rows import Row, read_rows
from lfm2_diffusion.cli.batch.tables import PROMPT
from lfm2_diffusion.cli.options import checked
from lfm2_diffusion.cli.terminal import still_pictures
from lfm2_diffusion.engine.engine import Engine
from lfm2_diffusion.engine.loading import Loader
from lfm2_diffusion.engine.progress import Progress
from lfm2_diffusion.errors import LoadError, RequestError
from lfm2_diffusion.request.request import Request
from lfm2_diffusion.settings import SettingError, Settings
from lfm2_diffusion.text.chat import Message, clean

if TYPE_CHECKING:
    from lfm2_diffusion.training.schedule import Status

SAMPLE_PICTURES = 8


def run(settings: Settings, arguments: Namespace) -> None:
    out, minutes = arguments.out.expanduser(), arguments.minutes
    if not 0 < minutes < math.inf:
        raise SettingError(f"--minutes: give a number above 0, not {minutes:g}.")
    if (arguments.column or arguments.answers) and not arguments.prompts:
        raise SettingError(f"{'--column' if arguments.column else '--answers'} needs --prompts.")
    if not arguments.base.strip():
        raise SettingError("BASE is empty: name a preset, a Hub id or a folder.")
    settings = settings.model_copy(update={"model": arguments.base.strip()})
    defaults = Defaults(Request(reasoning_effort="none"), checked(arguments.system) if arguments.system else None)
    try:
        path = arguments.prompts
        rows = _rows(path, arguments.column, arguments.answers, defaults) if path else []
        answers = _answers(path, arguments.answers) if arguments.answers else {}
        Loader(settings, lambda _: None).start_torch()
        from lfm2_diffusion.training.convert import Converter, PromptFile

        digest = checksum([*(row.fields for row in rows), *answers.values()])
        encode, chats = partial(_encode, path, rows, defaults), partial(_chats, path, rows, answers, defaults)
        with _Bar(minutes) as bar:
            record, evaluation = Converter(
                settings=settings,
                out=out,
                minutes=minutes,
                system=defaults.system,
                prompt_file=PromptFile(digest, encode, chats, bool(answers)) if rows else None,
                teacher=arguments.teacher,
                report=bar.loading,
                tell=bar.training,
            ).convert()
    except KeyboardInterrupt:
        print(f"Stopped. {out} keeps the best adapter so far, and the same command goes on.", file=sys.stderr)
        raise
    except OSError as error:
        raise LoadError(f"{error.filename or out} cannot be used: {error.strerror}.") from None
    print(f"Trained on {record.slots:,} slots of {record.chats:,} chats, to a held-out loss of {record.best_loss:.2f}.")
    print(evaluation.summary)
    print("\nA run in diffusion:", *still_pictures(evaluation.sample, SAMPLE_PICTURES), sep="\n  ")
    print(f"\nServe it with: lfm2-diffusion serve --model {shlex.quote(str(out))}")


def _rows(path: Path, column: str | None, answers: str | None, defaults: Defaults) -> list[Row]:
    if not (rows := list(read_rows(path, column))):
        raise RequestError("", f"{path.name} has no prompts.")
    for row in rows:
        if answers and answers != PROMPT:
            row.fields.pop(answers, None)
        with _at(path, row):
            check(row, defaults)
    return rows


def _answers(path: Path, column: str) -> dict[int, str]:
    """By line. The teacher writes those that are blank."""
    answers = {}
    for row in read_rows(path, column):
        with _at(path, row):
            if row.fault or not isinstance(answer := row.fields[PROMPT] or "", str):
                raise RequestError("", row.fault or f"Its {column!r} is not text.")
        answers[row.line] = clean(answer).strip()
    return answers


def _chats(path: Path, rows: Sequence[Row], answers: dict[int, str], defaults: Defaults) -> list[tuple[Message, ...]]:
    chats = []
    for row in rows:
        with _at(path, row):
            chat = tuple(Message(role=one.role, content=clean(one.content)) for one in messages_of(row, defaults))
            chat += (Message(role="assistant", content=answers[row.line]),) if answers.get(row.line) else ()
            if not (any(one.role == "user" for one in chat) and chat[-1].content.strip()):
                raise RequestError("", "Its prompt or its last message is empty.")
        chats.append(chat)
    return chats


def _encode(path: Path, rows: Sequence[Row], defaults: Defaults, engine: Engine) -> list[tuple[int, ...]]:
    prompts = []
    for row in rows:
        with _at(path, row):
            prompts += prompt_ids(engine, row, defaults)
    return prompts


@contextmanager
def _at(path: Path, row: Row) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise RequestError("", f"{path.name}, line {row.line}: {error}") from None


class _Bar(tqdm):  # type: ignore[type-arg]
    """On a terminal. Each held-out score is a line of its own, in a log too."""

    def __init__(self, minutes: float) -> None:
        layout = "{desc} {bar} {n:.1f} of {total:g} min{postfix}"
        super().__init__(desc="Starting", total=minutes, bar_format=layout, disable=None, leave=False)
        self._minutes = minutes

    def loading(self, progress: Progress) -> None:
        share = "" if progress.fraction is None else f" {progress.fraction:.0%}"
        self.set_description_str(progress.stage.capitalize() + share)

    def training(self, status: "Status") -> None:
        self.n = min(status.seconds / 60, self._minutes)
        self.set_description_str(status.stage, refresh=False)
        self.set_postfix_str(f"{status.slots:,} slots")
        if score := status.score:
            line = f"{status.seconds / 60:5.1f} min {status.slots:>10,} slots   held-out loss {score.loss:.3f}"
            self.write(f"{line}   first draft right {score.first_right:4.0%}{'   saved' * status.is_best}", sys.stderr)
