"""Folders with a diffusion_config.json: a denoiser on a base that stays as it is. All weights are random."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from lfm2_diffusion import LoadError, Request, load
from lfm2_diffusion.decoding.denoiser import Denoiser
from lfm2_diffusion.engine.loading import load_engine
from lfm2_diffusion.settings import Settings
from tests.causal_checkpoints import TYPES, write, write_denoiser, write_lora
from tests.checkpoints import read
from tests.passes import causal, float_backend, run, some_ids

FROZEN = Path(__file__).parent.parent / "data/converted-v1"
IDS = some_ids(20)


@pytest.fixture
def base(tmp_path):
    write(tmp_path / "base", "llama")
    return tmp_path / "base"


@pytest.fixture
def converted(base, tmp_path):
    return write_denoiser(tmp_path / "converted", base)


def restate(folder, **changes):
    path = folder / "diffusion_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def logits(model, use_lora=False):
    return run(float_backend(read(model)), replace(causal(IDS), use_lora=[use_lora] * len(IDS)))


def assert_same(found, stock):
    torch.testing.assert_close(found, stock(torch.tensor([IDS])).logits[0, :, : found.shape[1]], atol=5e-4, rtol=0)


@pytest.mark.parametrize("name", TYPES)
def test_it_denoises_and_ar_is_the_bases(tmp_path, name):
    write(base := tmp_path / "base", name)
    plain, taught = (load(one, backend="float") for one in (base, write_denoiser(tmp_path / "out", base)))
    assert (taught.config.name, taught.describe()["modes"]) == ("out", ("diffusion", "ar", "speculative"))
    ask = {"prompt": "Tell me of the sea.", "max_tokens": 16, "repetition_penalty": 9}
    expected = plain.answer(Request(**ask, mode="ar")).ids
    for fields in ({"mode": "ar"}, {"mode": "speculative"}, {"mode": "diffusion", "tolerance": 1}):
        assert taught.answer(Request(**ask, **fields)).ids == expected
    assert taught.answer(Request(**ask, tolerance=0)).ids != expected


@pytest.mark.parametrize("beside", [False, True], ids=["alone", "beside the weights"])
def test_its_lora_is_never_merged(base, tmp_path, beside):
    expected, tuned = logits(base), write_lora(tmp_path / "same", base)
    folder = write_denoiser(tmp_path / "out", base)
    if beside:
        shutil.copytree(base, folder, dirs_exist_ok=True)
    assert torch.equal(logits(folder), expected)
    assert_same(logits(folder, use_lora=True), tuned)


def test_its_base_may_be_a_peft_fine_tune_and_it_may_be_the_base_of_one(base, converted, tmp_path):
    tuned = write_lora(tmp_path / "tuned", base, seed=1)
    assert_same(logits(write_denoiser(tmp_path / "out", base, base=str(tmp_path / "tuned"))), tuned)

    path = tmp_path / "tuned/adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": str(converted)}))
    assert_same(logits(tmp_path / "tuned"), tuned)
    assert read(tmp_path / "tuned").source.conversion == converted


def test_it_takes_the_place_of_its_bases_denoiser(base, converted, tmp_path):
    again = write_denoiser(tmp_path / "again", base, seed=1, base=str(converted))
    assert_same(logits(again, use_lora=True), write_lora(tmp_path / "same", base, seed=1))


def test_a_folder_of_format_1_still_opens(base, tmp_path):
    """Never change the sample: it stands for what users have kept. It names its base as the folder beside it."""
    checkpoint = read(folder := shutil.copytree(FROZEN, tmp_path / "kept"))
    config = checkpoint.config
    assert config.scheme.denoiser == Denoiser(645, 1, use_lora=True) and config.suppress_tokens == (645, 646)
    assert (config.block_size, config.threshold, config.tolerance) == (6, 0.3, 0.2)
    assert (config.examples, config.fill_examples[0].text) == (("Why?",), "It is ___.")
    assert "Be brief." in checkpoint.tokenizer.decode(checkpoint.chat.encode([("user", "Hi")], {}))
    assert not torch.equal(logits(folder, use_lora=True), logits(folder))
    assert load(folder, backend="float").answer(Request(prompt="Hi", max_tokens=6, mode="diffusion")).finish_reason


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"format": 2, "mask_id": "auto"}, "format 2, which a later release wrote"),
        ({"mask_id": None}, "diffusion_config.json .*mask_id"),
        ({"mask_id": 5000}, "ids in diffusion_config.json do not suit"),
        ({"mask_id": 644}, "ids in diffusion_config.json do not suit"),  # the end
        ({"base": "converted"}, "leads back to converted"),
    ],
)
def test_a_wrong_value_is_named(converted, changes, cause):
    restate(converted, **changes)
    with pytest.raises(LoadError, match=cause):
        read(converted)


@pytest.mark.parametrize("file", ["diffusion_config.json", "adapter_config.json", "adapter_model.safetensors"])
def test_a_damaged_file_is_named(converted, file):
    (converted / file).write_bytes((converted / file).read_bytes()[:30])
    with pytest.raises(LoadError, match=f"{file} is cut short"):
        read(converted)


def test_a_moved_base_is_named_with_the_mend(base, converted):
    base.rename(base.with_name("moved"))
    with pytest.raises(LoadError, match=r'base, cannot be used.* correct "base" in its diffusion_config\.json'):
        read(converted)
    restate(converted, base="moved")
    assert read(converted).source.origin == str(base.with_name("moved"))


def test_a_circle_of_adapters_is_named(base, converted, tmp_path):
    restate(converted, base=str(write_denoiser(tmp_path / "other", base, base=str(converted))))
    with pytest.raises(LoadError, match="leads back to converted"):
        read(converted)


def test_a_base_that_takes_no_denoiser_is_named(converted, toy_folder, causal_folder):
    for folder, kind in ((toy_folder, "lfm2"), (causal_folder, "nemotron_labs_diffusion")):
        restate(converted, base=str(folder))
        with pytest.raises(LoadError, match=f"cannot be used. A model of type '{kind}' cannot be converted"):
            read(converted)


def test_adapters_share_the_int8_weights_of_their_base(base, tmp_path):
    folders = [write_denoiser(tmp_path / f"run{run}/adapter", base, seed=run) for run in (1, 2)]

    def calibrates(folder):
        reports = []
        load_engine(Settings.read({"model": str(folder), "backend": "int8", "threads": 1}), reports.append)
        return any(report.stage == "calibrating" for report in reports)

    assert list(map(calibrates, folders * 2)) == [True, False, False, False]
    restate(folders[0], mask_id=646)
    assert not calibrates(folders[0])
