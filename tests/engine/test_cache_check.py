"""What becomes of the approximate cache's figure. tests/models/test_open_diffusion.py has its oracle."""

import shutil
import subprocess
import sys

import pytest

from lfm2_diffusion import Request
from lfm2_diffusion.backends.int8.kernels import pick_kernel
from lfm2_diffusion.engine import cache_check
from lfm2_diffusion.engine.loading import load_engine
from lfm2_diffusion.quantization.fidelity import Agreement
from lfm2_diffusion.settings import Settings
from tests import open_checkpoints
from tests.checkpoints import edit_config, edit_tensors
from tests.serving import serve


@pytest.fixture(scope="module")
def hurt_folder(tmp_path_factory):
    """These random weights lean on the states that the cache lets go stale."""
    open_checkpoints.write(folder := tmp_path_factory.mktemp("hurt") / "llada", "llada")
    return folder


@pytest.fixture
def start(tmp_path):
    def engine_of(folder, **flags):
        return load_engine(Settings.read({"model": str(folder), "cache_dir": tmp_path / "cache", "threads": 1} | flags))

    return engine_of


@pytest.mark.parametrize("backend", ["int8", "float"])
def test_a_cache_that_hurts_is_off_unless_a_request_asks_for_it(start, hurt_folder, backend):
    engine = start(hurt_folder, backend=backend)
    usual, exact, cached = (
        engine.answer(Request(prompt="Hi", max_tokens=32, ignore_eos=True, **options)).ids
        for options in ({}, {"cache": "none"}, {"cache": "block"})
    )
    assert usual == exact != cached
    assert engine.fidelity.cache.mean_kl > 0.1 and engine.fidelity.warning is None


def test_a_harmless_cache_stays_on(toy_engine):
    ready = toy_engine.describe()
    assert ready["defaults"]["cache"] == "block" and 0 < ready["fidelity"]["cache"]["mean_kl"] < 0.03


def test_a_server_tells_the_figure_and_keeps_to_it_under_v1(hurt_folder, client_of):
    with serve(hurt_folder, threads=1) as server:
        ready, completions = server.get("/api/ready").json(), client_of(server).completions
        usual, exact, cached = (
            completions.create(model="m", prompt="Hi", max_tokens=32, temperature=0, extra_body=body).choices[0].text
            for body in ({}, {"cache": "none"}, {"cache": "block"})
        )
    assert ready["defaults"]["cache"] == "none" and ready["fidelity"]["cache"]["mean_kl"] > 0.1
    assert usual == exact != cached


def test_it_is_measured_once_for_each_backend_and_again_when_the_model_changes(
    start, hurt_folder, tmp_path, monkeypatch
):
    folder, measured, check = shutil.copytree(hurt_folder, tmp_path / "llada"), [], cache_check.check_cache
    monkeypatch.setattr(cache_check, "check_cache", lambda *given: measured.append(check(*given)) or measured[-1])
    figures = [start(folder, backend=backend).fidelity.cache for backend in ("int8", "float") * 2]
    assert figures == measured * 2

    for path in (tmp_path / "cache").glob("*.json"):
        path.write_text("{")
    assert start(folder, backend="float").fidelity.cache == measured[2] == measured[1]

    # Without values, no position reads another.
    edit_tensors(folder, lambda tensors: {name: one * ("v_proj" not in name) for name, one in tensors.items()})
    engine = start(folder, backend="float")
    assert (engine.config.cache, engine.fidelity.cache.mean_kl) == ("block", 0)


@pytest.mark.skipif(pick_kernel("auto") == "torch", reason="there is no native kernel")
def test_a_warm_start_knows_the_figure_without_torch(start, hurt_folder, tmp_path, monkeypatch):
    start(hurt_folder)
    monkeypatch.setenv("LFM2_CACHE_DIR", str(tmp_path / "cache"))
    code = "import sys, lfm2_diffusion as l; print(l.load(sys.argv[1], threads=1).config.cache, 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code, hurt_folder], text=True) == "none False\n"


def test_the_limits_on_visitors_do_not_change_the_figure(start, hurt_folder, tmp_path):
    limited = start(hurt_folder, backend="float", max_prompt_tokens=1, cache_dir=tmp_path / "other")
    assert limited.fidelity.cache == start(hurt_folder, backend="float").fidelity.cache


def test_a_model_too_short_for_the_chats_starts_without_a_figure(start, hurt_folder, tmp_path):
    edit_config(folder := shutil.copytree(hurt_folder, tmp_path / "llada"), max_sequence_length=72)
    engine = start(folder, backend="float")
    assert (engine.fidelity, engine.config.cache) == (None, "block")


@pytest.mark.parametrize(("mean_kl", "rounds"), [(0.04, 1), (0.1, 3), (0.2, 3), (0.5, 1)])
def test_only_a_close_call_takes_more_rounds(start, hurt_folder, monkeypatch, mean_kl, rounds):
    def sum_up(compared):
        counts.append(len(compared))
        return Agreement(positions=1, same_top_token=1, mean_kl=mean_kl, sure_positions=0, same_when_sure=None)

    counts = []
    monkeypatch.setattr(cache_check, "sum_up", sum_up)
    start(hurt_folder, backend="float")
    assert counts == [12, 24, 36][:rounds]
