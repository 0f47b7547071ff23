"""`lfm2-diffusion check`: all that a bug report about a model needs."""

import json
import platform
import sys
from argparse import Namespace
from collections.abc import Mapping
from importlib.metadata import version

from rich import box
from rich.console import Console
from rich.table import Column, Table

from lfm2_diffusion.cli.status import showing_progress
from lfm2_diffusion.engine.loading import Loader
from lfm2_diffusion.engine.progress import Progress
from lfm2_diffusion.engine.proof import trials
from lfm2_diffusion.quantization.fidelity import Agreement
from lfm2_diffusion.settings import Settings


def run(settings: Settings, arguments: Namespace) -> None:
    with showing_progress() as report:
        loader = Loader(settings, report)
        loader.start_torch()
        from lfm2_diffusion.quantization.calibration import full_check

        checkpoint = loader.checkpoint("check")
        engine = loader.engine(checkpoint)
        fidelity = full_check(checkpoint, engine.backend, lambda share: report(Progress("checking", share)))
        fidelity.cache = engine.fidelity.cache if engine.fidelity else None  # the figure that chose the default
        tried = list(trials(engine))
    subject = {"model": engine.config.name, "revision": checkpoint.revision, "notice": engine.notice}
    subject |= {"backend": engine.backend_name, "kernel": engine.kernel, "version": version("lfm2-diffusion")}
    subject |= {"torch": version("torch"), "python": platform.python_version(), "system": platform.platform()}
    if arguments.json:
        answers = [trial._asdict() for trial in tried]
        verdicts = {"default_cache": engine.config.cache, "warning": fidelity.warning, "answers": answers}
        print(json.dumps(subject | fidelity.model_dump() | verdicts))
    else:
        for name, value in subject.items():
            if value:
                print(f"{name + ':':10}{value}")
        print(f"\nKnown answers: {sum(trial.right for trial in tried)} of {len(tried)} right")
        for question, answer, right in tried:
            print(f"  {'right' if right else 'WRONG'}  {question} {answer!r}")
        print("\nAgainst float32, on held-out chats")
        Console().print(_table({"causal": fidelity.causal, "denoising": fidelity.denoising}, "float"))
        if fidelity.cache:
            print("The approximate cache against the exact pass, on the model's own answers")
            Console().print(_table({"cached": fidelity.cache}, "exact"))
            verdict = "over" if engine.config.cache == "none" else "within"
            print(f"That is {verdict} the limits, so the default is cache: {engine.config.cache}")
    if fidelity.warning:
        sys.exit(fidelity.warning)
    if not any(trial.right for trial in tried):
        sys.exit("The model got no simple question right: check that its files are whole, and that it is a chat model.")


def _table(parts: Mapping[str, Agreement | None], reference: str) -> Table:
    headings = ("Positions", "Same top token", "Mean KL", f"Same where {reference} is sure")
    table = Table(
        "Pass", *(Column(heading, justify="right") for heading in headings), box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1)
    )
    for kind, part in parts.items():
        if part:
            sure = f"{part.same_when_sure:.1%} of {part.sure_positions}" if part.sure_positions else "never sure"
            table.add_row(kind, str(part.positions), f"{part.same_top_token:.1%}", f"{part.mean_kl:.4f}", sure)
    return table
