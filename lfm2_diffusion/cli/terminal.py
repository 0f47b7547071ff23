"""An answer's frames in a terminal or a pipe."""

import math
import re
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.live import Live
from rich.text import Text

from lfm2_diffusion.decoding.frame import Frame

MASK = " ░░"
MASKS_AHEAD = 16  # shown past the block; a long canvas would fill the screen with them

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def print_plain(frames: Iterable[Frame]) -> Frame:
    """Returns the last, as `animate` does."""
    printed = 0
    for frame in frames:
        print(_inert(frame.text[printed:]), end="\n" if frame.finish_reason else "", flush=True)
        printed = len(frame.text)
    return frame


def animate(frames: Iterable[Frame]) -> Frame:
    console = Console(highlight=False)
    with Live(console=console, auto_refresh=False, transient=True) as live:
        for frame in frames:
            lines = _canvas(frame).wrap(console, console.width)
            live.update(Text("\n").join(lines[-max(console.height - 2, 1) :]), refresh=True)
    console.print(Text(_inert(frame.text)))
    rate = frame.completion_tokens / frame.ms * 1000 if frame.ms else 0
    console.print(f"{frame.completion_tokens} tokens, {frame.step} passes, {rate:.0f} tokens a second\n", style="dim")
    return frame


def still_pictures(frames: Sequence[Frame], most: int) -> list[str]:
    """A line for each of some frames, evenly spread, and last the whole answer."""
    lines = []
    for frame in (*frames[1 : -1 : math.ceil(len(frames) / (most - 1))], frames[-1]):
        shown = frame.tokens if frame.finish_reason else frame.tokens[: frame.block[1]]
        text = "".join(MASK if token is None else token for token in shown)
        lines.append(f"{frame.step:>3}  {_inert(' '.join(text.split()))}")
    return lines


def _canvas(frame: Frame) -> Text:
    text = Text()
    for slot, token in enumerate(frame.tokens[: frame.block[1] + MASKS_AHEAD]):
        if token is not None:
            text.append(_inert(token), "bold cyan" if slot in frame.revealed else "")
        else:
            guess = frame.guesses[slot] or ""
            text.append(_inert(guess.replace("\n", " ")) if guess.strip() else MASK, "dim")
    return text


def _inert(text: str) -> str:
    """Spells out the control characters that a terminal would obey."""
    return _CONTROLS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)
