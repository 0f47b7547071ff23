"""`lfm2-diffusion check`: all that a bug report about a model needs."""

import json
import platform
import sys
from argparse import Namespace
from importlib.metadata import version

from rich import box
from rich.console import Console
from rich.table import Column, Table

from lfm2_diffusion.cli.status import showing_progress
from lfm2_diffusion.engine.loading import Loader
from lfm2_diffusion.engine.progress import Progress
from lfm2_diffusion.engine.proof import trials
from lfm2_diffusion.quantization.fidelity import Fidelity
from lfm2_diffusion.settings import Settings


def run(settings: Settings, arguments: Namespace) -> None:
    with showing_progress() as report:
        loader = Loader(settings, report)
        loader.start_torch()
        from lfm2_diffusion.quantization.calibration import full_check

        blueprint = loader.blueprint("check")
        engine = loader.engine(blueprint)
        fidelity = full_check(blueprint, engine.backend, lambda share: report(Progress("checking", share)))
        tried = list(trials(engine))
    subject = {"model": engine.card.name, "revision": blueprint.revision, "notice": engine.notice}
    subject |= {"backend": engine.backend_name, "kernel": engine.kernel, "version": version("lfm2-diffusion")}
    subject |= {"torch": version("torch"), "python": platform.python_version(), "system": platform.platform()}
    if arguments.json:
        answers = [trial._asdict() for trial in tried]
        print(json.dumps(subject | fidelity.model_dump() | {"warning": fidelity.warning, "answers": answers}))
    else:
        for name, value in subject.items():
            if value:
                print(f"{name + ':':10}{value}")
        print(f"\nKnown answers: {sum(trial.right for trial in tried)} of {len(tried)} right")
        for question, answer, right in tried:
            print(f"  {'right' if right else 'WRONG'}  {question} {answer!r}")
        print("\nAgainst float32, on held-out chats")
        Console().print(_table(fidelity))
    if fidelity.warning:
        sys.exit(fidelity.warning)


def _table(fidelity: Fidelity) -> Table:
    headings = ("Positions", "Same top token", "Mean KL", "Same where float is sure")
    table = Table(
        "Pass", *(Column(heading, justify="right") for heading in headings), box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1)
    )
    for kind, part in fidelity:
        if part:
            sure = f"{part.same_when_sure:.1%} of {part.sure_positions}" if part.sure_positions else "never sure"
            table.add_row(kind, str(part.positions), f"{part.same_top_token:.1%}", f"{part.mean_kl:.4f}", sure)
    return table
