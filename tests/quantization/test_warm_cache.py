import shutil
from types import SimpleNamespace

import pytest
from filelock import FileLock
from safetensors.torch import load_file, save_file

from lfm2_diffusion import Request
from lfm2_diffusion.backends.int8.kernels import usable_kernels
from lfm2_diffusion.engine import loading, timing
from lfm2_diffusion.engine.loading import load_engine
from lfm2_diffusion.quantization import fidelity, warm_cache
from lfm2_diffusion.quantization.samples import chats_for
from lfm2_diffusion.settings import Settings


@pytest.fixture
def folder(toy_folder, tmp_path):
    return shutil.copytree(toy_folder, tmp_path / "toy")


@pytest.fixture
def calibrates(folder, tmp_path):
    """Starts the toy, checks an answer, and tells whether it was calibrated."""

    def start(**flags):
        reports = []
        settings = Settings.read({"model": str(folder), "cache_dir": tmp_path / "cache", "threads": 1} | flags)
        engine = load_engine(settings, reports.append)
        assert [*engine.generate("Where is Rome?")][-1].text == "Rome is in Italy."
        assert engine.fidelity.denoising.positions
        return any(report.stage == "calibrating" for report in reports)

    return start


def test_a_second_start_maps_the_weights_on_any_kernel(calibrates, tmp_path):
    assert calibrates()
    assert not any(calibrates(kernel=kernel) for kernel in usable_kernels())
    (file,) = (tmp_path / "cache").glob("*.safetensors")
    assert all(tensor.data_ptr() % 64 == 0 for tensor in load_file(file).values())


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:-9000] + bytes(4096) + data[-4904:],
        lambda data: data.replace(b"layers.1.", b"layers.9."),
    ],
    ids=["empty", "cut short", "a page of zeros", "a wrong name"],
)
def test_a_damaged_file_is_made_again(calibrates, tmp_path, damage):
    calibrates()
    (file,) = (tmp_path / "cache").glob("*.safetensors")
    damaged = damage(file.read_bytes())
    file.unlink()
    file.write_bytes(damaged)
    assert calibrates() and not calibrates()


def test_changed_weights_or_a_new_format_replace_the_file(calibrates, folder, tmp_path, monkeypatch):
    calibrates()
    tensors = {name: tensor * 1.001 for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(tensors, folder / "model.safetensors")
    assert calibrates()
    monkeypatch.setattr(warm_cache, "FORMAT", warm_cache.FORMAT + 1)
    assert calibrates()
    assert sorted(path.suffix or path.name for path in (tmp_path / "cache").iterdir()) == [
        ".json",
        ".lock",
        ".safetensors",
    ]


def test_a_changed_adapter_replaces_the_file(causal_folder, tmp_path):
    folder = shutil.copytree(causal_folder, tmp_path / "model")
    settings, reports = Settings.read({"model": str(folder), "cache_dir": tmp_path / "cache"}), []
    load_engine(settings)
    (folder / "linear_spec_lora/adapter_config.json").write_text(
        '{"r": 4, "lora_alpha": 1, "target_modules": ["o_proj"]}'
    )
    load_engine(settings, reports.append)
    assert any(report.stage == "calibrating" for report in reports)


def test_more_cpu_calibrates_again_and_less_does_not(calibrates):
    assert 0 < chats_for(0.5) < chats_for(1) < chats_for(2) == chats_for(64)
    assert [calibrates(threads=threads) for threads in (1, 2, 1)] == [True, True, False]


def test_an_unwritable_cache_is_only_a_warning(calibrates, folder, caplog):
    assert calibrates(cache_dir=folder / "config.json" / "cache")
    assert "cannot be kept" in caplog.text


def test_what_a_killed_start_left_is_cleared(calibrates, tmp_path):
    calibrates()
    left = tmp_path / "cache/killed.partial/weights"
    left.parent.mkdir(parents=True)
    left.write_bytes(b"half")
    with FileLock(tmp_path / "cache" / warm_cache.LOCK):  # as while another start writes
        assert not calibrates() and left.exists()
    assert not calibrates() and not left.parent.exists()


def test_a_model_that_int8_hurts_runs_in_float_unless_int8_is_named_or_alone_fits(
    folder, tmp_path, caplog, monkeypatch
):
    def start(**flags):
        caplog.clear()
        return load_engine(Settings.read({"model": str(folder), "cache_dir": tmp_path / "cache"} | flags)).describe()

    assert start().items() >= {"backend": "int8", "warning": None, "notice": None}.items()
    monkeypatch.setattr(fidelity, "HARMFUL_KL", -1)
    ready = start()
    assert (ready["backend"], ready["warning"]) == ("float", None) and "int8 hurts it" in ready["notice"] in caplog.text
    assert "LFM2_BACKEND" not in caplog.text

    ready = start(backend="int8")
    assert ready["backend"] == "int8" and "int8 has hurt this model" in ready["warning"] in caplog.text
    monkeypatch.setattr("lfm2_diffusion.engine.loading.memory_budget", lambda: 400_000_000)
    ready = start()
    assert ready["backend"] == "int8" and ready["warning"] in caplog.text and "In float32 it needs" in caplog.text


@pytest.mark.skipif(usable_kernels() == ["torch"], reason="needs a native kernel")
def test_the_ridge_is_measured_once_for_each_machine_and_changes_no_text(causal_folder, tmp_path, monkeypatch):
    ridges = iter([2.0, 48.0, 2.5])
    monkeypatch.setattr(loading, "ridge_rows", lambda _: next(ridges))

    def start(node, threads):
        monkeypatch.setattr("platform.node", lambda: node)
        engine = load_engine(Settings.read({"model": str(causal_folder), "cache_dir": tmp_path, "threads": threads}))
        return engine.backend.traits.ridge_rows, engine.answer(Request(prompt="Hi", max_tokens=24)).text

    usual, text = start("a", 2)  # so small a model is not measured
    monkeypatch.setattr(loading, "CPU_CACHE_BYTES", 0)
    measured, texts = zip(start("a", 2), start("a", 2), start("b", 2), start("b", 1), strict=True)
    assert measured == (2.0, 2.0, usual, 2.5) and 2.5 < usual < 48 and {*texts} == {text}


@pytest.mark.parametrize(("reading", "ridge"), [(4, 6), (16, 24), (0.1, 2), (500, 48)])
def test_the_ridge_is_where_arithmetic_meets_the_rest_of_a_step(monkeypatch, reading, ridge):
    backend = SimpleNamespace(new_cache=lambda _: None, run=lambda batch: max(reading, len(batch[0][1].ids)))
    monkeypatch.setattr("timeit.repeat", lambda call, **_: [call(), 1e6])
    assert timing.ridge_rows(backend) == pytest.approx(ridge)
