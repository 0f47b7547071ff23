"""What a converted folder shares with its base, and what it must not pass over in silence."""

import math
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from lfm2_diffusion import LoadError, Request, load
from lfm2_diffusion.engine.loading import load_engine
from lfm2_diffusion.settings import Settings
from lfm2_diffusion.training.resources import Resources
from tests import causal_checkpoints


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    causal_checkpoints.write(folder := tmp_path_factory.mktemp("models") / "base", "llama")
    return folder


@pytest.fixture
def converted(base, tmp_path):
    return causal_checkpoints.write_denoiser(tmp_path / "converted", base, treshold=0.5)


def test_it_has_the_int8_weights_of_its_base_and_so_its_text(base, converted):
    plain, reports = load(base, threads=1), []
    engine = load_engine(Settings.read({"model": str(converted), "threads": 1}), reports.append)
    assert "calibrating" not in {report.stage for report in reports}
    request = Request(prompt="Hi", mode="ar", max_tokens=24, ignore_eos=True)
    [mask_id] = engine.config.suppress_tokens
    plan = plain.plan(request)
    *_, its = plain.run(replace(plan, sampling=replace(plan.sampling, logprob_token_ids=(mask_id,))))
    ours = engine.answer(request)
    assert ours.ids == its.ids
    # Only the base can write the mask, whose probability the other tokens share here.
    expected = [one.logprob - math.log1p(-math.exp(dict(one.alternatives)[mask_id])) for one in its.samples]
    assert [one.logprob for one in ours.samples] == pytest.approx(expected, abs=1e-5)


def test_an_unknown_key_is_named(converted, caplog):
    load(converted, backend="float", threads=1)
    assert caplog.text.count("'treshold', which is none of") == 1


@pytest.mark.parametrize("backend", ["int8", "float"])
def test_an_adapter_that_is_not_finite_is_refused(converted, backend):
    tensors = load_file(path := converted / "adapter_model.safetensors")
    save_file({name: tensor * torch.nan for name, tensor in tensors.items()}, path)
    with pytest.raises(LoadError, match="not finite"):
        load(converted, backend=backend, threads=1)


@pytest.mark.parametrize("tolerance", [None, 0])
def test_a_callers_order_decides_on_the_first_mask_too(converted, tolerance):
    engine = load(converted, threads=1)
    request = Request(prompt="Hi", max_tokens=8, order=lambda guess: guess.slot, tolerance=tolerance)
    assert next(frame.revealed for frame in engine.generate(request) if frame.revealed)[0] > 0
    usual, ordered = (engine.answer(Request(prompt="Hi", max_tokens=2, order=one)) for one in ("confidence", "entropy"))
    assert usual.samples[0].entropy is None and ordered.samples[0].entropy > 0


def test_a_small_model_is_converted_on_a_small_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (7 << 30, 8 << 30))
    resources = Resources.of("cuda")
    resources.check("small", 135e6, activations_per_row=2 << 20)
    assert resources.kv_bytes < 1 << 30
    with pytest.raises(LoadError, match="needs about"):
        resources.check("large", 7e9)
