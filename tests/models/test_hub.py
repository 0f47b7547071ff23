"""The real Hub client against a stand-in Hub on loopback."""

import hashlib
import os
import threading
from collections import defaultdict
from dataclasses import dataclass, field

import pytest
from flask import Flask, request, send_file
from huggingface_hub import constants
from werkzeug.serving import make_server

from lfm2_diffusion import LoadError, load
from lfm2_diffusion.cli import main
from lfm2_diffusion.engine.loading import load_engine
from lfm2_diffusion.models import presets
from lfm2_diffusion.settings import Settings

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
    assert presets.open_model("test/nemotron", lambda _: None).files[-1].name == "adapter_model.safetensors"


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
    path = presets.open_model("test/nemotron", lambda _: None).files[0].parent / lost
    left, growing = (path.resolve().with_suffix(f".{name}.incomplete") for name in ("left", "growing"))
    os.utime(path.resolve().rename(left), (0, 0))
    growing.touch()
    path.unlink()
    presets.open_model("test/nemotron", lambda _: None)
    assert (path.exists(), left.exists(), growing.exists()) == (True, False, True)
