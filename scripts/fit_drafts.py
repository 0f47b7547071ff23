"""Fits the drafts of a converted folder anew, as the last stage of `convert` does, but for as long as you like.

python scripts/fit_drafts.py lfm2_diffusion/models/smol_adapter --minutes 15
"""

import argparse
import time
from pathlib import Path

from lfm2_diffusion import load
from lfm2_diffusion.training.counting import Counter
from lfm2_diffusion.training.drafts import fit_drafts
from lfm2_diffusion.training.folder import Folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--minutes", type=float, default=15)
    arguments = parser.parse_args()
    engine, began = load(arguments.folder), time.monotonic()
    statistics = fit_drafts(engine, None, Counter(), 0, lambda: (time.monotonic() - began) / (60 * arguments.minutes))
    if not statistics:
        parser.exit(1, "The answers of this model are too short to fit drafts to.\n")
    Folder(arguments.folder).save_drafts(statistics)


if __name__ == "__main__":
    main()
