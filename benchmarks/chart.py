"""Draws the figures that `python -m benchmarks MODEL passes` left.

python -m benchmarks.chart build/benchmarks/passes.json docs/media/performance.svg
"""

import argparse
import json
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.passes import BASELINE, OURS, floors
from lfm2_diffusion.engine.timing import Figures

COLOURS = ("#c3c7cd", "#a6c3e0", "#6f9cc9", "#3f6f9f")  # the baseline, then the peers
OUR_COLOUR = "#d9541e"


def draw(figures: Figures, path: Path) -> None:
    ms, groups = figures["ms"], range(len(figures["rows"]))
    others = [name for name in figures["errors"] if name != OURS]
    colours = dict(zip(others, COLOURS, strict=False)) | {OURS: OUR_COLOUR}
    width = 0.84 / len(colours)

    def speeds(times: list[float]) -> list[float]:
        return [baseline / time for baseline, time in zip(ms[BASELINE], times, strict=True)]

    figure = Figure(figsize=(9, 3.8), layout="constrained")
    axes = figure.subplots()
    for place, (name, colour) in enumerate(colours.items()):
        middles = [group + (place + 0.5) * width - 0.42 for group in groups]
        bars = axes.bar(middles, speeds(ms[name]), width, color=colour, label=name)
        axes.bar_label(bars, fmt="%.1f", fontsize=7.5, padding=1, fontweight="bold" if name == OURS else None)
    starts, stops = ([group + side for group in groups] for side in (-0.42, 0.42))
    axes.hlines(speeds(floors(figures)), starts, stops, "black", "dotted", label="the floor")
    axes.set_xticks(groups, map(str, figures["rows"]))
    axes.set(xlabel="Rows in the pass", ylabel="Speed against the baseline")
    axes.set_title(figures["subject"], fontsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(colours) + 1, frameon=False, fontsize=8.5)
    with matplotlib.rc_context({"svg.hashsalt": "same ids every time"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path)
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    draw(json.loads(arguments.figures.read_bytes()), arguments.picture)


if __name__ == "__main__":
    main()
