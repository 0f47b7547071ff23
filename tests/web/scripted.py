"""A stand-in for the network, to test the server at a chosen pace and with chosen faults. It needs no torch.

It answers with its prompt, a byte a token and a token a pass, revealing each pair of slots from the right.
Words ahead of a `|` direct it: `pace=0.05` seconds a pass, `endless`, and `fail=3`, `hang=3` or `die=3` at that pass.
"""

import gc
import math
import os
import resource
import time
from itertools import cycle, islice
from pathlib import Path

from lfm2_diffusion.backends.passes import Pass, SampledToken, Traits
from lfm2_diffusion.decoding.scheme import Scheme
from lfm2_diffusion.engine.engine import Engine
from lfm2_diffusion.engine.progress import Progress
from lfm2_diffusion.errors import LoadError
from lfm2_diffusion.models.config import ModelConfig
from lfm2_diffusion.tasks.planner import Planner
from lfm2_diffusion.text.tokenizer import WholeTexts
from lfm2_diffusion.web import create_app, worker

APP = "tests.web.scripted:app()"
MASK, END = 256, 257
HANG_SECONDS = 3
SHORT_SILENCE_SECONDS = 4


class Echo(Scheme):
    """A pass's id tells the backend for how many milliseconds to sleep."""

    modes = ("diffusion", "ar")

    def generate(self, canvas, traits):
        plan, slots = canvas.params, len(canvas.ids)
        directions, _, text = Bytes().decode(plan.prompt.ids).rpartition("|")
        script = {name: float(value or 1) for name, _, value in (word.partition("=") for word in directions.split())}
        answer = list(islice(cycle(text.encode()), slots)) if "endless" in script else [*text.encode(), *[END] * slots]
        for step, slot in enumerate(sorted(range(slots), key=lambda slot: slot ^ 1), start=1):
            start = slot // plan.denoising.block_size * plan.denoising.block_size
            canvas.block = range(start, min(start + plan.denoising.block_size, slots))
            yield Pass(
                [int(1000 * (HANG_SECONDS if step == script.get("hang") else script.get("pace", 0)))], 0, [1], ()
            )
            if step == script.get("fail"):
                raise KeyError(text)
            if step == script.get("die"):
                raise SystemExit
            token = answer[slot] if canvas.ids[slot] is None else canvas.ids[slot]
            canvas.reveal(slot, SampledToken(token, -0.5, ((token, -0.5), (0, -math.inf))))


class Sleeper:
    kernel, traits = "none", Traits(ridge_rows=8, bytes_per_position=1024)

    def new_cache(self, positions):
        return None

    def drop_cache(self, cache):
        pass

    def run(self, batch):
        time.sleep(max(pass_.ids[0] for _, pass_ in batch) / 1000)
        return [[] for _ in batch]


CONFIG = ModelConfig(
    name="scripted",
    scheme=Echo(),
    vocab_size=258,
    blank_id=MASK,
    eos_token_ids=(END,),
    suppress_tokens=(MASK,),
    open_ended_tokens=96,
    block_size=16,
    steps_per_token=0.5,
    space_steps=32,
    max_canvas=512,
    max_model_len=4200,
)


class Bytes:
    thought_ids = None

    def __init__(self):
        self.whole_texts = WholeTexts(self.token_bytes)

    def encode(self, text):
        return list(text.encode())

    def encode_raw(self, text, add_special_tokens):
        return self.encode(text)

    def spell_out(self, ids):
        return list(map(self.token_bytes, ids))

    def longer_tokens(self, start):
        return []

    def token_bytes(self, token):
        return bytes([token]) if token < MASK else b""

    def decode(self, ids):
        return b"".join(map(self.token_bytes, ids)).decode(errors="ignore")

    def piece(self, token):
        return self.token_bytes(token).decode(errors="backslashreplace")


class JoinedTurns:
    call_form, takes_system = None, True

    def encode(self, turns, options):
        return list("\n".join(content for _, content in turns).encode())


def engine_for(settings):
    return Engine(
        planner=Planner(CONFIG, Bytes(), JoinedTurns(), "diffusion", settings.max_prompt_tokens, CONFIG.max_model_len),
        backend=Sleeper(),
        backend_name="scripted",
        threads=1,
        max_answers=settings.max_answers,
        pool_bytes=(settings.pool_megabytes or 1024) << 20,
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
    return engine_for(settings)


def app():
    return create_app(load=load)


def app_that_tells_of_its_heap():
    (told := app()).add_url_rule("/frozen", "frozen", lambda: str(gc.get_freeze_count()))
    return told


def app_with_few_files():
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    return app()


def impatient_app():
    worker.SILENCE_SECONDS = SHORT_SILENCE_SECONDS
    return app()
