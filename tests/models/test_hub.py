"""The real Hub client against a stand-in Hub on loopback."""

import hashlib
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections import defaultdict
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

import pytest
from flask import Flask, Response, request, send_file
from huggingface_hub import constants, hf_hub_download
from safetensors.torch import load_file, save_file
from werkzeug.serving import make_server

from lfm2_diffusion import LoadError, load
from lfm2_diffusion.cli import main
from lfm2_diffusion.engine.loading import Loader, load_engine
from lfm2_diffusion.models import presets
from lfm2_diffusion.models.conversion import Conversion
from lfm2_diffusion.models.hub import download
from lfm2_diffusion.models.opening import open_model
from lfm2_diffusion.models.tagged_chat import TEMPLATE
from lfm2_diffusion.settings import Settings
from tests import causal_checkpoints, open_checkpoints
from tests.causal_checkpoints import write_denoiser, write_lora
from tests.checkpoints import edit_config, read, small_lfm2, small_nemotron

COMMIT = "a" * 40
DEFAULT_REPO = presets.PRESETS["lfm2"].repo
SMOL = presets.PRESETS["smol"]


@dataclass
class Hub:
    repos: dict = field(default_factory=lambda: defaultdict(lambda: 404))  # a folder, or the status to answer with
    paths: list = field(default_factory=list)
    commit: str = COMMIT  # that main is at
    refusals: list = field(default_factory=list)  # statuses and headers for the next requests
    stall: threading.Event | None = None  # weights stop halfway until it is set

    def app(self):
        app = Flask(__name__)

        @app.before_request
        def refuse():
            self.paths.append(request.path)
            if self.refusals:
                return {"error": "later"}, *self.refusals.pop(0)
            found = self.repos["{owner}/{name}".format(**request.view_args)]
            if isinstance(found, int):
                return {"error": "no"}, found
            if request.view_args["revision"] not in ("main", COMMIT, self.commit):
                return {"error": "no"}, 404, {"X-Error-Code": "RevisionNotFound"}
            return None

        def commit(revision):
            return self.commit if revision == "main" else revision

        def stalled(data):
            yield data[: len(data) // 2]
            self.stall.wait()

        def files(owner, name):
            folder = self.repos[f"{owner}/{name}"]
            return {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}

        def digest(path):
            return hashlib.sha1(path.read_bytes()).hexdigest()

        @app.get("/api/models/<owner>/<name>/revision/<revision>")
        def info(owner, name, revision):
            return {
                "id": f"{owner}/{name}",
                "sha": commit(revision),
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
            response.headers["X-Repo-Commit"] = commit(revision)
            if self.stall and request.method == "GET" and at.endswith(".safetensors"):
                response.close()
                return Response(stalled(path.read_bytes()), headers=response.headers)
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
    monkeypatch.setattr("lfm2_diffusion.models.hub.RETRY_SECONDS", (0.01, 0.02, 0.04))
    hub.repos["test/fallback"] = toy_folder
    yield hub
    server.shutdown()


def test_the_default_model_is_fetched_with_progress_and_then_needs_no_hub(hub, toy_folder, monkeypatch):
    monkeypatch.setattr("lfm2_diffusion.models.hub.LEAST_TOTAL_BYTES", 1 << 20)
    hub.repos[DEFAULT_REPO] = toy_folder
    reports = []
    engine = load_engine(Settings.read(), reports.append)
    assert (engine.config.name, engine.notice) == (DEFAULT_REPO, None)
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


@pytest.mark.parametrize("backend", ["", "cuda"])
@pytest.mark.parametrize(
    ("default", "chosen", "cause"),
    [("sound", DEFAULT_REPO, ""), ("refused", "test/fallback", "refuses"), ("junk", "test/fallback", "no simple")],
)
def test_prepare_chooses_as_a_start_does_which_then_needs_no_hub(
    hub, toy_folder, tmp_path, capsys, caplog, monkeypatch, backend, default, chosen, cause
):
    hub.repos[DEFAULT_REPO] = {"sound": toy_folder, "refused": 403}.get(default) or small_lfm2(tmp_path / "junk")
    monkeypatch.setenv("LFM2_CACHE_DIR", str(tmp_path / "warm"))
    monkeypatch.setenv("LFM2_BACKEND", backend)
    assert main(["prepare", "--threads", "1"]) == 0
    assert capsys.readouterr().out == f"{chosen} is ready in {tmp_path / 'warm'}\n" and cause in caplog.text

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    reports = []
    engine = load_engine(Settings.read({"threads": 1, "backend": "float" if backend else None}), reports.append)
    assert engine.config.name == chosen and not {"calibrating", "checking"} & {report.stage for report in reports}


def test_prepare_fails_for_a_named_model(hub, capsys):
    hub.repos[DEFAULT_REPO] = 403
    assert main(["prepare", "--model", "lfm2"]) == 1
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
    path.resolve().unlink()
    path.unlink()
    open_model("test/nemotron", lambda _: None)
    assert path.exists()


def test_of_the_parts_that_downloads_leave_only_our_own_abandoned_ones_are_removed(hub, toy_folder, tmp_path):
    hub.repos["test/toy"], hub.stall = toy_folder, threading.Event()
    (blobs := tmp_path / "hub/models--test--toy/blobs").mkdir(parents=True)
    digest = hashlib.sha1((toy_folder / "model.safetensors").read_bytes()).hexdigest()
    theirs = {blobs / f"{digest}.incomplete", blobs / f"{digest}.0123abcd.incomplete"}
    for part in theirs:
        part.touch()

    environment = os.environ | {"HF_ENDPOINT": constants.ENDPOINT, "HF_HUB_CACHE": constants.HF_HUB_CACHE}
    code = "import lfm2_diffusion; lfm2_diffusion.load('test/toy')"
    with subprocess.Popen([sys.executable, "-c", code], env=environment | {"HF_HUB_DISABLE_TELEMETRY": "1"}) as killed:
        while killed.poll() is None and not any(blobs.glob(f"{digest}.*.incomplete.*")):
            time.sleep(0.05)
        killed.kill()
    hub.stall.set()
    hub.stall = None
    (ours,) = set(blobs.glob(f"{digest}*.incomplete")) - theirs

    def fetch_again():
        (open_model("test/toy", lambda _: None).files[0].parent / "tokenizer.json").unlink()

    fetch_again()
    assert ours.exists()  # another start of ours may still be writing it
    for part in blobs.glob("*.incomplete"):
        os.utime(part, (0, 0))
    fetch_again()
    assert set(blobs.glob("*.incomplete*")) == theirs


@pytest.fixture
def templated(hub, toy_folder, tmp_path):
    """Another program has fetched all that the model needs to run, but not its template."""
    hub.repos["test/toy"] = folder = shutil.copytree(toy_folder, tmp_path / "toy")
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace("{% for", "Be brief.{% for", 1))
    (folder / "LICENSE").write_text("Free.")
    for name in ("config.json", "tokenizer.json", "model.safetensors"):
        hf_hub_download("test/toy", name)
    return folder


def prompt_of(model):
    return open_model(str(model), lambda _: None).chat.encode([("user", "Hi")], {})


def test_what_another_program_left_out_is_fetched_at_its_commit_and_then_needs_no_hub(hub, templated, toy_folder):
    hub.commit = "b" * 40
    assert prompt_of("test/toy") == prompt_of(templated) != prompt_of(toy_folder)
    hub.paths.clear()
    assert open_model("test/toy", lambda _: None).revision == COMMIT and hub.paths == []


def test_what_another_program_fetched_whole_starts_offline_and_asks_the_hub_only_once(
    hub, templated, monkeypatch, caplog
):
    hf_hub_download("test/toy", "chat_template.jinja")
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert prompt_of("test/toy") == prompt_of(templated) and "may not be all of it" in caplog.text
    prompt_of("test/toy")
    hub.paths.clear()
    assert prompt_of("test/toy") == prompt_of(templated) and hub.paths == []


def test_a_file_that_is_known_to_be_missing_is_named_if_it_cannot_be_fetched(hub, templated, monkeypatch):
    (open_model("test/toy", lambda _: None).files[0].parent / "chat_template.jinja").unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(LoadError, match=r"HF_HUB_OFFLINE.* lacks its chat_template\.jinja"):
        prompt_of("test/toy")


def test_a_shard_that_another_program_left_out_is_fetched_or_the_cause_is_named(hub, tmp_path, monkeypatch):
    hub.repos["test/shards"] = folder = small_nemotron(tmp_path / "shards", shard_bytes=200_000)
    *_, last = shards = sorted(path.name for path in folder.glob("model-*"))
    for name in ("config.json", "tokenizer.json", "model.safetensors.index.json", *shards[:-1]):
        hf_hub_download("test/shards", name)
    with monkeypatch.context() as patch, pytest.raises(LoadError, match="HF_HUB_OFFLINE"):
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        open_model("test/shards", lambda _: None)
    assert last in [path.name for path in open_model("test/shards", lambda _: None).files]


@pytest.mark.parametrize("switch", ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"])
def test_being_offline_by_choice_is_no_fault_of_the_network(hub, monkeypatch, switch):
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    monkeypatch.setenv(switch, "1")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)  # the library reads them on import
    with pytest.raises(LoadError, match=f"^{switch} keeps test/fallback from being fetched: unset it"):
        load("test/fallback")


@pytest.mark.parametrize("revision", ["v9", "c" * 40])
def test_a_revision_that_an_adapters_base_lacks_is_named(hub, tmp_path, revision):
    (folder := tmp_path / "adapter").mkdir()
    config = {"base_model_name_or_path": "test/fallback", "revision": revision}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    with pytest.raises(LoadError, match=f"test/fallback has no revision '{revision}'"):
        load(folder)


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
    assert engine.config.name == "test/fallback" and cause in engine.notice


def test_a_default_that_crashes_falls_back(hub, toy_folder, monkeypatch):
    hub.repos[DEFAULT_REPO] = toy_folder
    monkeypatch.setattr(Loader, "_proven", lambda *_: 1 / 0)
    assert "failed with ZeroDivisionError" in load().notice


def test_a_default_that_int8_hurts_runs_in_float_if_that_fits(hub, toy_folder, monkeypatch):
    hub.repos[DEFAULT_REPO] = toy_folder
    monkeypatch.setattr("lfm2_diffusion.quantization.fidelity.HARMFUL_KL", -1)
    engine = load()
    assert (engine.config.name, engine.backend_name) == (DEFAULT_REPO, "float") and "int8 hurts it" in engine.notice
    assert load(backend="int8").backend_name == "float"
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
    assert open_model("Dream", lambda _: None).config.order == "entropy" and hub.paths == []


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
    assert model.config.name == "test/tuned" and found.allclose(weight + 2 * factors["B"] @ factors["A"], atol=1e-6)


@pytest.fixture
def chat_model(hub, tmp_path):
    causal_checkpoints.write(folder := tmp_path / "chat", "llama")
    hub.repos["test/chat"] = folder
    return folder


def test_a_converted_model_is_fetched_with_its_base_at_its_revision(hub, chat_model, tmp_path):
    folder = write_denoiser(tmp_path / "out", chat_model, base="test/chat", revision=COMMIT)
    hub.repos["test/converted"], hub.commit = folder, "b" * 40
    for name in ("test/converted", folder):
        model = read(name)
        assert (model.source.origin, model.source.revision, model.revision) == ("test/chat", COMMIT, COMMIT)
        assert model.weights.lora and not model.source.merged_lora and "diffusion" in model.config.scheme.modes
    hub.paths.clear()
    assert load("test/converted", backend="float").config.name == "test/converted" and hub.paths == []


def test_a_causal_config_that_cannot_run_is_refused_before_its_weights_are_fetched(hub, chat_model):
    edit_config(chat_model, mlp_bias=True)
    with pytest.raises(LoadError, match="mlp_bias"):
        read("test/chat")
    assert not any(path.endswith(".safetensors") for path in hub.paths)


def test_a_base_that_takes_no_denoiser_is_refused_before_its_weights_are_fetched(hub, chat_model, tmp_path):
    with pytest.raises(LoadError, match="'lfm2' cannot be converted"):
        read(write_denoiser(tmp_path / "out", chat_model, base="test/fallback"))
    assert not any(path.endswith(".safetensors") for path in hub.paths)


def test_smols_denoiser_goes_with_its_base_and_a_lora_for_it_but_not_with_a_full_fine_tune(
    hub, chat_model, tmp_path, monkeypatch
):
    denoiser = write_denoiser(tmp_path / "shipped", chat_model, base=SMOL.repo)
    monkeypatch.setitem(presets.PRESETS, "smol", replace(SMOL, revision=COMMIT, conversion=denoiser))
    hub.repos[SMOL.repo] = chat_model
    for name in ("smol", SMOL.repo):
        assert (read(name).config.name, read(name).source.conversion) == (SMOL.name, denoiser)

    write_lora(tuned := tmp_path / "tuned", chat_model, seed=1)
    path = tuned / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": SMOL.repo}))
    assert (read(tuned).source.merged_lora, read(tuned).source.conversion) == (tuned, denoiser)

    causal_checkpoints.write(full := tmp_path / "full", "llama", seed=1)
    edit_config(full, _name_or_path=SMOL.repo)
    assert load(full, backend="float").describe()["modes"] == ("ar", "speculative")


def test_smols_file_names_the_base_of_its_preset():
    converted = Conversion.of(SMOL.conversion)
    assert (converted.base, converted.revision) == (SMOL.repo, SMOL.revision)


def test_a_passing_refusal_is_tried_again_when_the_hub_says(hub, toy_folder, monkeypatch):
    hub.repos[DEFAULT_REPO], hub.refusals, waits = toy_folder, [(429, {"Retry-After": "7"}), (503, {})], []
    monkeypatch.setattr("lfm2_diffusion.models.hub.time", SimpleNamespace(sleep=waits.append))
    assert (load().config.name, waits) == (DEFAULT_REPO, [7, 0.02])


def test_progress_only_rises_where_two_bars_count_bytes(monkeypatch):
    def two_bars(*_, tqdm_class, **__):
        received, written = (tqdm_class(total=1 << 30, unit="B") for _ in range(2))
        for bar in (received, received, received, written, written, written, written):
            bar.update(1 << 28)
        return "."

    monkeypatch.setattr("lfm2_diffusion.models.hub.snapshot_download", two_bars)
    download("test/any", None, [], (shares := []).append)
    assert shares == sorted(shares) and shares[-1] == 1


def test_quantised_weights_are_refused_with_the_way_out(hub, tmp_path):
    (gguf := tmp_path / "gguf").mkdir()
    (gguf / "model.Q4_0.gguf").write_bytes(b"GGUF")
    causal_checkpoints.write(base := tmp_path / "base", "llama")
    write_lora(adapter := tmp_path / "adapter", base)
    edit_config(base, quantization_config={"quant_method": "bitsandbytes"})
    hub.repos["test/gguf"] = gguf
    for model in ("test/gguf", gguf, gguf / "model.Q4_0.gguf"):
        with pytest.raises(LoadError, match="GGUF files are not read: name the model"):
            load(model)
    with pytest.raises(LoadError, match=r"quantised with bitsandbytes.*name the unquantised model.*base_model_name"):
        load(adapter)
