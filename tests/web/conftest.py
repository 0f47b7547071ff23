import json

import pytest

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
