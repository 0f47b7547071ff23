from dataclasses import replace

import pytest

from lfm2_diffusion.backends.torch_backend import TorchBackend
from lfm2_diffusion.quantization.calibration import calibrate, full_check
from tests.checkpoints import read
from tests.passes import float_backend


@pytest.mark.parametrize("folder", ["toy_folder", "causal_folder"])
def test_the_sweep_that_int8_is_measured_against_is_the_float_backend(request, folder):
    blueprint = read(request.getfixturevalue(folder))
    backend = TorchBackend(blueprint.network, blueprint.weights, blueprint.card.banned_ids)
    fidelity = full_check(blueprint, backend, lambda _: None)
    assert (fidelity.causal is None) == (folder == "toy_folder")
    assert {(part.same_top_token, part.mean_kl) for _, part in fidelity if part} == {(1, 0)}


def test_a_backend_that_strays_gets_a_warning(causal_folder):
    blueprint = read(causal_folder)
    network = replace(blueprint.network, layers=blueprint.network.layers[:-1])
    warning = calibrate(blueprint, 2, lambda _: None).check(float_backend(replace(blueprint, network=network))).warning
    assert "LFM2_BACKEND=float" in warning
