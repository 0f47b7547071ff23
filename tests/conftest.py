import os
from contextlib import ExitStack

import openai
import pytest
from hypothesis import HealthCheck, settings

from lfm2_diffusion import load
from lfm2_diffusion.settings import Settings, variable_name
from tests.checkpoints import TOY, small_nemotron
from tests.encoder_checkpoint import small_modernbert
from tests.serving import serve

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def own_settings(tmp_path_factory):
    """The tests neither read the developer's settings nor touch their int8 weights."""
    with pytest.MonkeyPatch.context() as patch:
        for name in os.environ.keys() & map(variable_name, Settings.model_fields):
            patch.delenv(name)
        patch.setenv("LFM2_CACHE_DIR", str(tmp_path_factory.mktemp("int8")))
        yield


@pytest.fixture(scope="session")
def toy_folder():
    return TOY


@pytest.fixture(scope="session")
def causal_folder(tmp_path_factory):
    return small_nemotron(tmp_path_factory.mktemp("models") / "random-nemotron")


@pytest.fixture(scope="session")
def encoder_folder(tmp_path_factory):
    return small_modernbert(tmp_path_factory.mktemp("models") / "random-modernbert")


@pytest.fixture(scope="session")
def toy_engine(toy_folder):
    return load(toy_folder, threads=1)


@pytest.fixture(scope="session")
def causal_engine(causal_folder):
    return load(causal_folder, threads=1)


@pytest.fixture(scope="session")
def toy_server(toy_folder):
    with serve(toy_folder, threads=1) as server:
        yield server


@pytest.fixture(scope="session")
def causal_server(causal_folder):
    with serve(causal_folder, threads=1) as server:
        yield server


@pytest.fixture
def client_of():
    """Clients end with their test. Left to the garbage collector, a socket fails whichever test is running then."""
    with ExitStack() as clients:

        def open_client(server, key="none"):
            client = openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0)  # noqa: TID251
            return clients.enter_context(client)

        yield open_client
