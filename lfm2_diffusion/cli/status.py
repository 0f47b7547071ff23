"""Loading's progress on standard error, where that is a terminal."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console

from lfm2_diffusion.engine.progress import Progress, Report


@contextmanager
def showing_progress() -> Iterator[Report]:
    with Console(stderr=True).status("Starting") as status:

        def report(progress: Progress) -> None:
            share = "" if progress.fraction is None else f" {progress.fraction:.0%}"
            status.update(progress.stage.capitalize() + share)

        yield report
