"""`lfm2-diffusion models`"""

from argparse import Namespace

from rich import box
from rich.console import Console
from rich.table import Table

from lfm2_diffusion.models.presets import PRESETS
from lfm2_diffusion.settings import Settings

WIDTH = 200  # a name must not be cut to fit a terminal


def run(settings: Settings, arguments: Namespace) -> None:
    headings = ("Name", "Size", "Modes", "Real weights have run", "Licence", "Checkpoint")
    table = Table(*headings, box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0), show_edge=False)
    for name, one in PRESETS.items():
        table.add_row(name, one.size, ", ".join(one.modes), "yes" if one.has_run else "no", one.licence, one.repo)
    Console(width=WIDTH).print(table)
