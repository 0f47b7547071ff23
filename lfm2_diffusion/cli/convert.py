"""`lfm2-diffusion convert`"""

import math
import shlex
import sys
from argparse import Namespace
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from tqdm import tqdm

from lfm2_diffusion.cli.batch.answers import check, prompt_ids
from lfm2_diffusion.cli.batch.defaults import Defaults
from lfm2_diffusion.cli.batch.output import checksum
from lfm2_diffusion.cli.batch.rows import Row, read_rows
from lfm2_diffusion.cli.options import checked
from lfm2_diffusion.cli.terminal import still_pictures
from lfm2_diffusion.engine.engine import Engine
from lfm2_diffusion.engine.loading import Loader
from lfm2_diffusion.engine.progress import Progress
from lfm2_diffusion.errors import LoadError, RequestError
from lfm2_diffusion.settings import SettingError, Settings
from lfm2_diffusion.tasks.request import Request

if TYPE_CHECKING:
    from lfm2_diffusion.training.schedule import Status

SAMPLE_PICTURES = 8


def run(settings: Settings, arguments: Namespace) -> None:
    out, minutes = arguments.out.expanduser(), arguments.minutes
    if not 0 < minutes < math.inf:
        raise SettingError(f"--minutes: give a number above 0, not {minutes:g}.")
    if arguments.column and not arguments.prompts:
        raise SettingError("--column needs --prompts.")
    if not arguments.base.strip():
        raise SettingError("BASE is empty: name a preset, a Hub id or a folder.")
    settings = settings.model_copy(update={"model": arguments.base.strip()})
    defaults = Defaults(Request(), checked(arguments.system) if arguments.system else None)
    try:
        rows = _rows(arguments.prompts, arguments.column, defaults) if arguments.prompts else None
        Loader(settings, lambda _: None).start_torch()
        from lfm2_diffusion.training.convert import Converter, PromptFile

        encode = partial(_encode, arguments.prompts, rows or (), defaults)
        with _Bar(minutes) as bar:
            record, evaluation = Converter(
                settings=settings,
                out=out,
                minutes=minutes,
                system=defaults.system,
                prompt_file=PromptFile(checksum([row.fields for row in rows]), encode) if rows else None,
                report=bar.loading,
                tell=bar.training,
            ).convert()
    except KeyboardInterrupt:
        print(f"Stopped. {out} keeps the best adapter so far, and the same command goes on.", file=sys.stderr)
        raise
    except OSError as error:
        raise LoadError(f"{error.filename or out} cannot be used: {error.strerror}.") from None
    print(f"Trained on {record.slots:,} slots of {record.chats:,} chats, to a held-out loss of {record.best_loss:.2f}.")
    print(evaluation.summary())
    print("\nA run in diffusion:", *still_pictures(evaluation.sample, SAMPLE_PICTURES), sep="\n  ")
    print(f"\nServe it with: lfm2-diffusion serve --model {shlex.quote(str(out))}")


def _rows(path: Path, column: str | None, defaults: Defaults) -> list[Row]:
    if not (rows := list(read_rows(path, column))):
        raise RequestError("", f"{path.name} has no prompts.")
    for row in rows:
        try:
            check(row, defaults)
        except RequestError as error:
            raise _at(path, row, error) from None
    return rows


def _encode(path: Path, rows: Sequence[Row], defaults: Defaults, engine: Engine) -> list[tuple[int, ...]]:
    prompts = []
    for row in rows:
        try:
            prompts += prompt_ids(engine, row, defaults)
        except RequestError as error:
            raise _at(path, row, error) from None
    return prompts


def _at(path: Path, row: Row, error: RequestError) -> RequestError:
    return RequestError("", f"{path.name}, line {row.line}: {error}")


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
