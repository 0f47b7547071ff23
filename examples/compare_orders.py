"""Plots what each order of revealing trades: tokens a pass, against agreement with left-to-right decoding.

    pip install matplotlib
    python examples/compare_orders.py benchmarks/cases/questions.txt orders.png --model smol

Verification is off, as it would hide the order. Agreement is the share of two answers' tokens that match, in order.
"""

import argparse
from difflib import SequenceMatcher
from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure

from lfm2_diffusion import Frame, Guess, Request, load

LENGTH = 48
THRESHOLDS = (1.0, 0.7, 0.4)


def sure_and_early(guess: Guess) -> float:
    """An order of your own: the highest goes first."""
    return guess.confidence - 0.05 * guess.slot


def agreement(one: Frame, other: Frame) -> float:
    return SequenceMatcher(None, one.ids[: one.completion_tokens], other.ids[: other.completion_tokens]).ratio()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompts", type=Path, help="one a line")
    parser.add_argument("picture", type=Path)
    parser.add_argument("--model", default="smol", help="one with the mode ar")
    parser.add_argument("--count", type=int, default=16, help="of the prompts")
    arguments = parser.parse_args()
    prompts = [line for line in arguments.prompts.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    model = load(arguments.model)

    def answers(**options: object) -> list[Frame]:
        fields = {"max_tokens": LENGTH, "seed": 0, "tolerance": 0} | options
        return list(model.answer_all(Request(prompt=prompt, **fields) for prompt in prompts[: arguments.count]))

    plain, figure = answers(mode="ar"), Figure(layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "Tokens a pass", "ylabel": "Agreement with ar"})
    for order in ("confidence", "left_to_right", "entropy", "margin", "random", sure_and_early):
        name, points = getattr(order, "__name__", order), []
        for threshold in THRESHOLDS:
            found = answers(mode="diffusion", order=order, threshold=threshold)
            speed = sum(one.completion_tokens for one in found) / sum(one.step for one in found)
            points.append((speed, fmean(map(agreement, found, plain))))
            print(f"{name:16} threshold {threshold}: {speed:.2f} tokens a pass, agreement {points[-1][1]:.0%}")
        axes.plot(*zip(*points, strict=True), marker="o", label=name)
    axes.legend()
    figure.savefig(arguments.picture)


if __name__ == "__main__":
    main()
