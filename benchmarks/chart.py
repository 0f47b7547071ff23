"""Draws the figures that `python -m benchmarks smol modes` left.

python -m benchmarks.chart build/benchmarks/modes.json docs/media/modes.svg
"""

import argparse
import json
from pathlib import Path

from benchmarks import llama_cpp
from benchmarks.modes import rate
from lfm2_diffusion.engine.timing import Figures

COLOURS = {llama_cpp.NAME: "#b4b8bf", "ar": "#b9bef5", "speculative": "#414bcb"}
LABELS = {llama_cpp.NAME: "llama.cpp, Q8_0", "ar": "left to right (ar)"}


def rate_labels(by_name: Figures) -> list[str]:
    """Each contender's tokens a second, and their ratio to the first's."""
    rates = [rate(*answers) for answers in by_name.values()]
    return [f"{value:.0f}  ({value / rates[0]:.1f}x)" for value in rates]


def draw(figures: Figures, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    kinds = figures["answers"]
    figure = Figure(figsize=(8, 2.6), layout="constrained")
    panels = figure.subplots(1, len(kinds), sharex=True, sharey=True, squeeze=False)[0]
    for axes, (kind, by_name) in zip(panels, kinds.items(), strict=True):
        rates = [rate(*answers) for answers in by_name.values()]
        bars = axes.barh([LABELS.get(name, name) for name in by_name], rates, color=list(map(COLOURS.get, by_name)))
        axes.bar_label(bars, rate_labels(by_name), padding=3)
        axes.set(title=f"{kind} ({len(by_name['ar'])})", xlabel="Tokens a second, prompt included", xticks=[])
        axes.margins(x=0.3)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.suptitle(figures["subject"], fontsize=8.5)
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
