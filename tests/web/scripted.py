"""A stand-in for the network, to test the server at a chosen pace and with chosen faults. It needs no torch.

It answers with its prompt, a byte a token and a token a pass, revealing each pair of slots from the right.
Words ahead of a `|` direct it: `pace=0.05` seconds a pass, `endless`, and `fail=3`, `hang=3` or `die=3` at that pass.
"""

import math
import os
import time
from itertools import cycle, islice
from pathlib import Path
from types import SimpleNamespace

from lfm2_diffusion.backends.passes import Choice
from lfm2_diffusion.decoding.frame import Frame
from lfm2_diffusion.decoding.plan import Planner
from lfm2_diffusion.decoding.request import Extras
from lfm2_diffusion.engine.progress import Progress
from lfm2_diffusion.errors import LoadError
from lfm2_diffusion.models.card import Card
from lfm2_diffusion.text.answer import AnswerReader
from lfm2_diffusion.web import create_app

APP = "tests.web.scripted:app()"
MASK, END = 256, 257
HANG_SECONDS = 3
CARD = Card(
    name="scripted",
    scheme="causal_prefix",
    modes=("diffusion", "ar"),
    vocabulary=258,
    mask_id=MASK,
    end_ids=(END,),
    banned_ids=(MASK,),
    open_ended_tokens=96,
    block_size=16,
    steps_per_token=0.5,
    max_canvas=512,
    context=4200,
)


class Bytes:
    def encode(self, text, start_token=False):
        return list(text.encode())

    def token_bytes(self, token):
        return bytes([token]) if token < MASK else b""

    def decode(self, ids):
        return b"".join(map(self.token_bytes, ids)).decode(errors="ignore")

    def piece(self, token):
        return self.token_bytes(token).decode(errors="backslashreplace")


class JoinedTurns:
    def encode(self, turns, options):
        return list("\n".join(content for _, content in turns).encode())


class Engine:
    backend, kernel, threads = "scripted", "none", 1

    def __init__(self, max_prompt_tokens=4096):
        self.model = SimpleNamespace(card=CARD, tokenizer=Bytes())
        self.planner = Planner(CARD, Bytes(), JoinedTurns(), "diffusion", max_prompt_tokens)

    def describe(self):
        return {"model": CARD.name}

    def plan(self, request, extras=None):
        return self.planner.plan(request, extras or Extras())

    def first_frame(self, plan):
        return self._frame(plan, 0, plan.canvas, ())

    def run(self, plan):
        directions, _, text = Bytes().decode(plan.prompt_ids).rpartition("|")
        script = {name: float(value or 1) for name, _, value in (word.partition("=") for word in directions.split())}
        slots = len(plan.canvas)
        answer = list(islice(cycle(text.encode()), slots)) if "endless" in script else [*text.encode(), *[END] * slots]
        ids = list(plan.canvas)
        for step, slot in enumerate(sorted(range(slots), key=lambda slot: slot ^ 1), start=1):
            time.sleep(HANG_SECONDS if step == script.get("hang") else script.get("pace", 0))
            if step == script.get("fail"):
                raise KeyError(text)
            if step == script.get("die"):
                raise SystemExit
            ids[slot] = answer[slot] if ids[slot] is None else ids[slot]
            yield (frame := self._frame(plan, step, ids, (slot,)))
            if frame.finish_reason:
                return

    def _frame(self, plan, step, ids, revealed):
        answer = AnswerReader(Bytes(), plan.end_ids, (), plan.stop, plan.trim).read(ids)
        block = min(revealed, default=0) // plan.block_size * plan.block_size
        return Frame(
            step=step,
            tokens=answer.tokens,
            revealed=revealed,
            block=(block, min(block + plan.block_size, len(ids))),
            ms=float(step),
            ids=tuple(ids),
            guesses=(None,) * len(ids),
            choices=tuple(token and Choice(token, -0.5, ((token, -0.5), (0, -math.inf))) for token in ids),
            text=answer.text,
            completion_tokens=answer.completion_tokens,
            finish_reason=answer.finish_reason if step else None,
        )


def load(settings, report):
    """If SCRIPTED_LOAD names a file, loading waits for it, and fails as it says."""
    if name := os.environ.get("SCRIPTED_LOAD"):
        report(Progress("calibrating", 0.25, "A notice."))
        while not Path(name).exists():
            time.sleep(0.02)
        match Path(name).read_text():
            case "refuse":
                raise LoadError("The folder is empty: fill it.")
            case "crash":
                raise KeyError("secret detail")
    return Engine(settings.max_prompt_tokens)


def app():
    return create_app(load=load)
