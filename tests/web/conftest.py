import json
from dataclasses import replace

import pytest

from lfm2_diffusion.settings import Settings
from lfm2_diffusion.web import create_app
from tests.serving import eventually, serve
from tests.web.scripted import APP


@pytest.fixture(scope="package")
def scripted_server():
    with serve(app=APP, max_answers=1) as server:
        yield server


@pytest.fixture
def scripted(scripted_server):
    """The shared scripted server, which writes one answer at a time. A test that leaves one stuck in it fails."""
    yield scripted_server
    eventually(lambda: scripted_server.metric("lfm2_open_requests") + scripted_server.metric("lfm2_busy") == 0, 15)


@pytest.fixture
def app_of():
    """The app in this process, on an engine's backend and with a batcher of its own."""
    apps = []

    def make(engine, **settings):
        apps.append(create_app(Settings(**settings), wait=True, load=lambda *_: replace(engine)))
        return apps[-1]

    yield make
    for app in apps:
        app.extensions["service"].scheduler.drain(0)


@pytest.fixture
def toy(toy_server, client_of):
    return client_of(toy_server)


@pytest.fixture
def causal(causal_server, client_of):
    return client_of(causal_server)


@pytest.fixture(scope="package")
def toy_answers(toy_folder):
    """What the toy was taught to answer, by prompt."""
    pairs = json.loads((toy_folder / "pairs.json").read_text())
    single = (pair for pair in pairs if len(pair["messages"]) == 1 and not pair.get("several"))
    return {pair["messages"][0]["content"]: pair["answer"] for pair in single}
