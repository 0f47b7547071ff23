from dataclasses import replace

import pytest

from lfm2_diffusion.backends.torch_backend import TorchBackend
from lfm2_diffusion.quantization.calibration import calibrate, full_check
from tests.checkpoints import read
from tests.passes import float_backend


@pytest.mark.parametrize("folder", ["toy_folder", "causal_folder"])
def test_the_sweep_that_int8_is_measured_against_is_the_float_backend(request, folder):
    checkpoint = read(request.getfixturevalue(folder))
    backend = TorchBackend(checkpoint.network, checkpoint.weights, checkpoint.config.suppress_tokens)
    fidelity = full_check(checkpoint, backend, lambda _: None)
    assert (fidelity.causal is None) == (folder == "toy_folder")
    assert {(part.same_top_token, part.mean_kl) for _, part in fidelity if part} == {(1, 0)}


def test_a_backend_that_strays_gets_a_warning(causal_folder):
    checkpoint = read(causal_folder)
    network = replace(checkpoint.network, layers=checkpoint.network.layers[:-1])
    warning = (
        calibrate(checkpoint, 2, lambda _: None).check(float_backend(replace(checkpoint, network=network))).warning
    )
    assert "LFM2_BACKEND=float" in warning
