"""The real Hub client against a stand-in Hub on loopback."""

import hashlib
import json
import os
import shutil
import socket
import threading
from collections import defaultdict
from dataclasses import dataclass, field

import pytest
from flask import Flask, request, send_file
from huggingface_hub import constants
from safetensors.torch import load_file, save_file
from werkzeug.serving import make_server

from lfm2_diffusion import LoadError, load
from lfm2_diffusion.cli import main
from lfm2_diffusion.engine.loading import Loader, load_engine
from lfm2_diffusion.models import presets
from lfm2_diffusion.models.opening import open_model
from lfm2_diffusion.quantization.fidelity import Fidelity
from lfm2_diffusion.settings import Settings
from tests import open_checkpoints
from tests.checkpoints import small_lfm2

COMMIT = "a" * 40
DEFAULT_REPO = presets.PRESETS["lfm2"].repo


@dataclass
class Hub:
    repos: dict = field(default_factory=lambda: defaultdict(lambda: 404))  # a folder, or the status to answer with
    paths: list = field(default_factory=list)

    def app(self):
        app = Flask(__name__)

        @app.before_request
        def refuse():
            self.paths.append(request.path)
            found = self.repos["{owner}/{name}".format(**request.view_args)]
            return ({"error": "no"}, found) if isinstance(found, int) else None

        def files(owner, name):
            folder = self.repos[f"{owner}/{name}"]
            return {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}

        def digest(path):
            return hashlib.sha1(path.read_bytes()).hexdigest()

        @app.get("/api/models/<owner>/<name>/revision/<revision>")
        def info(owner, name, revision):
            return {
                "id": f"{owner}/{name}",
                "sha": COMMIT,
                "siblings": [{"rfilename": at} for at in files(owner, name)],
            }

        @app.get("/api/models/<owner>/<name>/tree/<revision>")
        def tree(owner, name, revision):
            listed = files(owner, name).items()
            return [
                {"type": "file", "path": at, "size": path.stat().st_size, "oid": digest(path)} for at, path in listed
            ]

        @app.get("/<owner>/<name>/resolve/<revision>/<path:at>")
        def file(owner, name, revision, at):
            response = send_file(path := files(owner, name)[at], etag=digest(path))
            response.headers["X-Repo-Commit"] = COMMIT
            return response

        return app


@pytest.fixture
def hub(monkeypatch, tmp_path, toy_folder):
    hub = Hub()
    server = make_server("127.0.0.1", 0, hub.app(), threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    endpoint = f"http://127.0.0.1:{server.port}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setitem(presets.PRESETS, "smol", presets.Preset("test/fallback"))
    hub.repos["test/fallback"] = toy_folder
    yield hub
    server.shutdown()


def test_the_default_model_is_fetched_with_progress_and_then_needs_no_hub(hub, toy_folder, monkeypatch):
    monkeypatch.setattr("lfm2_diffusion.models.hub.LEAST_TOTAL_BYTES", 1 << 20)
    hub.repos[DEFAULT_REPO] = toy_folder
    reports = []
    engine = load_engine(Settings.read(), reports.append)
    assert (engine.card.name, engine.notice) == (DEFAULT_REPO, None)
    assert max(report.fraction for report in reports if report.stage == "downloading") == 1
    assert not any(path.endswith("pairs.json") for path in hub.paths)
    hub.paths.clear()
    assert [*load().generate("Where is Rome?")][-1].text == "Rome is in Italy."
    assert hub.paths == []


def test_a_model_with_an_adapter_is_fetched_by_its_id(hub, causal_folder):
    hub.repos["test/nemotron"] = causal_folder
    assert open_model("test/nemotron", lambda _: None).files[-1].name == "adapter_model.safetensors"


def test_a_refused_default_falls_back_and_says_why(hub, caplog):
    hub.repos[DEFAULT_REPO] = 403
    description = load().describe()
    assert description["model"] == "test/fallback"
    assert f"refuses {DEFAULT_REPO} (403)" in description["notice"] in caplog.text


@pytest.mark.parametrize(("status", "mend"), [(403, "accept its licence"), (404, "check the name")])
def test_a_named_model_never_falls_back(hub, status, mend):
    hub.repos[DEFAULT_REPO] = status
    with pytest.raises(LoadError, match=mend):
        load("lfm2")


def test_prepare_never_falls_back(hub, capsys):
    hub.repos[DEFAULT_REPO] = 403
    assert main(["prepare"]) == 1
    assert "refuses" in capsys.readouterr().err


def test_a_foreign_model_is_refused_before_its_weights_are_fetched(hub, tmp_path):
    hub.repos["test/bert"] = folder = tmp_path / "bert"
    folder.mkdir()
    (folder / "config.json").write_text('{"model_type": "bert"}')
    (folder / "model.safetensors").write_text("weights")
    with pytest.raises(LoadError, match="'bert'"):
        load("test/bert")
    assert not any(path.endswith(".safetensors") for path in hub.paths)


@pytest.mark.parametrize(
    "lost", ["model.safetensors", "linear_spec_lora/adapter_model.safetensors", "tokenizer_config.json"]
)
def test_a_download_that_was_cut_off_is_finished(hub, causal_folder, lost):
    hub.repos["test/nemotron"] = causal_folder
    path = open_model("test/nemotron", lambda _: None).files[0].parent / lost
    left, growing = (path.resolve().with_suffix(f".{name}.incomplete") for name in ("left", "growing"))
    os.utime(path.resolve().rename(left), (0, 0))
    growing.touch()
    path.unlink()
    open_model("test/nemotron", lambda _: None)
    assert (path.exists(), left.exists(), growing.exists()) == (True, False, True)


def cut_short(toy_folder, folder):
    shutil.copytree(toy_folder, folder)
    (folder / "model.safetensors").write_bytes(b"cut")
    return folder


@pytest.mark.parametrize(
    ("make", "cause"),
    [(cut_short, "model.safetensors is cut short"), (lambda _, folder: small_lfm2(folder), "no simple question right")],
)
def test_a_default_that_does_not_load_or_writes_junk_falls_back(hub, toy_folder, tmp_path, make, cause):
    hub.repos[DEFAULT_REPO] = make(toy_folder, tmp_path / "default")
    engine = load()
    assert engine.card.name == "test/fallback" and cause in engine.notice


def test_a_default_that_crashes_falls_back(hub, toy_folder, monkeypatch):
    hub.repos[DEFAULT_REPO] = toy_folder
    monkeypatch.setattr(Loader, "_proven", lambda *_: 1 / 0)
    assert "failed with ZeroDivisionError" in load().notice


def test_a_default_that_int8_hurts_runs_in_float_if_that_fits(hub, toy_folder, monkeypatch):
    hub.repos[DEFAULT_REPO] = toy_folder
    monkeypatch.setattr(Fidelity, "warning", "It hurts.")
    engine = load()
    assert (engine.card.name, engine.backend_name) == (DEFAULT_REPO, "float") and "int8 hurts it" in engine.notice
    assert load(backend="int8").backend_name == "float"  # as the image sets it
    open_model("smol", lambda _: None)
    monkeypatch.setattr("lfm2_diffusion.engine.loading.memory_budget", lambda: 400_000_000)
    assert "In float32 it needs at least" in load().notice


def test_a_silent_hub_is_given_up(hub, monkeypatch):
    monkeypatch.setattr("lfm2_diffusion.models.hub.SILENT_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        with pytest.raises(LoadError, match="cannot be reached"):
            load("lfm2")


@pytest.mark.parametrize("error", [OSError(28, os.strerror(28)), RuntimeError(f"I/O: {os.strerror(28)} (os error 28)")])
def test_a_full_disk_is_no_fault_of_the_network(hub, toy_folder, monkeypatch, error):
    def fail(*_, **__):
        raise error

    hub.repos[DEFAULT_REPO] = toy_folder
    monkeypatch.setattr("huggingface_hub.file_download.http_get", fail)
    with pytest.raises(LoadError, match=r"cannot be saved \(No space left"):
        load("lfm2")


def test_a_model_too_large_is_refused_before_its_weights_are_fetched(hub, toy_folder, monkeypatch):
    hub.repos[DEFAULT_REPO] = toy_folder
    monkeypatch.setattr("lfm2_diffusion.engine.loading.memory_budget", lambda: 400_000_000)
    with pytest.raises(LoadError, match=r"needs at least 0\.5 GB .* there are 0\.4 GB"):
        load("lfm2")
    assert not any(path.endswith(".safetensors") for path in hub.paths)


def test_a_preset_brings_its_tokenizers_parts_and_then_needs_no_hub(hub, tmp_path):
    open_checkpoints.write(folder := tmp_path / "dream", "dream")
    hub.repos[presets.PRESETS["dream"].repo] = folder
    assert open_model("dream", lambda _: None).revision == COMMIT
    hub.paths.clear()
    assert open_model("Dream", lambda _: None).card.order == "entropy" and hub.paths == []


def test_an_adapter_alone_has_its_base_fetched(hub, toy_folder, tmp_path):
    hub.repos["test/tuned"] = folder = tmp_path / "tuned"
    folder.mkdir()
    name = "lfm2.layers.0.feed_forward.w2"
    weight = load_file(toy_folder / "model.safetensors")[f"{name}.weight"].float()
    factors = {"A": weight[:1].clone(), "B": weight[:, :1].clone()}
    save_file(
        {f"base_model.model.{name}.lora_{key}.weight": one for key, one in factors.items()},
        folder / "adapter_model.safetensors",
    )
    (folder / "adapter_config.json").write_text(
        json.dumps({"base_model_name_or_path": "test/fallback", "lora_alpha": 2})
    )
    model = open_model("test/tuned", lambda _: None)
    found = model.weights.matrix(model.network.layers[0].down, weight.dtype)
    assert model.card.name == "test/tuned" and found.allclose(weight + 2 * factors["B"] @ factors["A"], atol=1e-6)
