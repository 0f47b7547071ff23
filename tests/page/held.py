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


class HeldEngine:
    def __init__(self, engine):
        self.engine = engine

    def __getattr__(self, name):
        return getattr(self.engine, name)

    def run(self, plan):
        for frame in self.engine.run(plan):
            yield frame
            wait_at("writing")


def load(settings, report):
    for progress in (Progress("downloading", 0.42, NOTICE), Progress("calibrating")):
        report(progress)
        wait_at(progress.stage)
    return HeldEngine(replace(load_engine(settings, report), notice=NOTICE))


def app():
    return create_app(load=load)
