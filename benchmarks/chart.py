"""Draws the figures that `python -m benchmarks smol modes fidelity` left.

python -m benchmarks.chart build/benchmarks docs/media/modes.svg
"""

import argparse
import json
from pathlib import Path

from benchmarks.accuracy import fidelity
from benchmarks.peers import llama_cpp
from benchmarks.speed.modes import CHAT, CLIENTS, EDITS, LONG, OURS, best_peer, rate
from lfm2_diffusion.engine.timing import Figures

PANELS = (CHAT, LONG, EDITS, f"{CLIENTS} clients")
COLOURS, PEER_COLOUR = {"ar": "#b9bef5", "speculative": "#414bcb"}, "#b4b8bf"


def contender_label(name: str, accuracy: Figures) -> str:
    owner, weights = ("lfm2-diffusion", fidelity.OURS) if name in OURS else (llama_cpp.NAME, name.split()[0])
    return f"{owner}, {name}  (KL {accuracy[weights]['mean_kl']:.2g})"


def rate_labels(by_name: Figures) -> list[str]:
    """Each contender's tokens a second, and for `speculative` their ratio to the best llama.cpp's."""
    rates, best = {name: rate(*answers) for name, answers in by_name.items()}, best_peer(by_name)
    return [
        f"{value:.0f}" + (f" ({value / best:.1f}x)" if best and name == "speculative" else "")
        for name, value in rates.items()
    ]


def draw(speeds: Figures, accuracy: Figures, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    kinds = {kind: speeds["answers"][kind] for kind in PANELS if kind in speeds["answers"]}
    names = list(kinds[CHAT])
    figure = Figure(figsize=(10.5, 2.9), layout="constrained")
    panels = figure.subplots(1, len(kinds), sharey=True, squeeze=False)[0]
    for axes, (kind, by_name) in zip(panels, kinds.items(), strict=True):
        rates = [rate(*answers) for answers in by_name.values()]
        colours = [COLOURS.get(name, PEER_COLOUR) for name in by_name]
        axes.bar_label(axes.barh([*map(names.index, by_name)], rates, color=colours), rate_labels(by_name), padding=3)
        axes.set_title(kind, loc="left", fontsize=11)
        axes.set(xticks=[], xlim=(0, 1.75 * max(rates)))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].set_yticks(range(len(names)), [contender_label(name, accuracy) for name in names])
    panels[0].invert_yaxis()
    figure.supxlabel(f"Tokens a second, prompt included. {speeds['subject']}", fontsize=8.5)
    with matplotlib.rc_context({"svg.hashsalt": "same ids every time"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    speeds, accuracy = (json.loads((arguments.work / f"{name}.json").read_bytes()) for name in ("modes", "fidelity"))
    draw(speeds, accuracy, arguments.picture)


if __name__ == "__main__":
    main()
