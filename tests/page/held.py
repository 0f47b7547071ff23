"""The real app, which a test can hold up. At each point it waits while the folder `HOLDS` has a file of that name."""

import os
import time
from dataclasses import replace
from pathlib import Path

from lfm2_diffusion.engine.progress import Progress
from lfm2_diffusion.engine.service import load_engine
from lfm2_diffusion.web import create_app

APP = "tests.page.held:app()"
NOTICE = "The default model could not be fetched, so another is served."


def wait_at(point):
    while Path(os.environ["HOLDS"], point).exists():
        time.sleep(0.02)


def held_after_a_frame(step):
    """An answer's first frame is sent, and the next waits."""
    writing = False

    def held_step():
        nonlocal writing
        if writing:
            wait_at("writing")
        outcomes = step()
        writing = not all(frame.finish_reason for _, frame in outcomes)
        return outcomes

    return held_step


def load(settings, report):
    for progress in (Progress("downloading", 0.42, NOTICE), Progress("calibrating")):
        report(progress)
        wait_at(progress.stage)
    engine = replace(load_engine(settings, report), notice=NOTICE)
    engine.batcher.step = held_after_a_frame(engine.batcher.step)
    return engine


def app():
    return create_app(load=load)
