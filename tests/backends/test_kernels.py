"""Each int8 kernel that this CPU can run, against integer arithmetic and the float backend."""

import sys
import threading
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.random_checkpoint import random_tensors
from lfm2_diffusion import LoadError, load
from lfm2_diffusion.backends import choosing, int8
from lfm2_diffusion.backends.int8.kernels import int8_backend, usable_kernels
from lfm2_diffusion.backends.int8.quantize import PANEL, ZERO, Int8Matrix, rotate
from lfm2_diffusion.backends.operations import Attention, Linear, Norm, Rotary, ShortConv
from lfm2_diffusion.backends.passes import Pass, Sampling
from lfm2_diffusion.backends.torch_backend import TorchBackend
from lfm2_diffusion.engine.calibration import calibrate
from tests.checkpoints import read, small_lfm2, small_nemotron
from tests.passes import both_ways, causal, float_backend, quantized_backend, run, some_ids

SHAPES = {
    "lfm2": small_lfm2,
    "nemotron": small_nemotron,
    "heads of 6": lambda folder: small_nemotron(folder, head_dim=6, num_attention_heads=7, num_key_value_heads=1),
    "heads of 130": lambda folder: small_nemotron(folder, head_dim=130, num_attention_heads=2),
}


@pytest.fixture(scope="module", params=["avx512_vnni", "avx512", "avx2"])
def kernel(request):
    if request.param not in usable_kernels():
        pytest.skip(f"this CPU cannot run {request.param}")
    return request.param


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    blueprints = {name: read(write(tmp_path_factory.mktemp("model"))) for name, write in SHAPES.items()}
    return {name: (one, calibrate(one, 2, lambda _: None).weights) for name, one in blueprints.items()}


def product(kernel, x, weights):
    """`x @ weights.T` on a kernel, for integers from -127 to 127 that reach it as they are."""
    linear = Linear({"weights": len(weights)}, x.shape[1])

    def forward(operations, rows):
        return operations.head(operations.narrow(rows, operations.norm_linear(rows, linear), 0)[0], linear)

    graph = SimpleNamespace(embedding="x", rotary=Rotary((1.0,)), forward=forward)
    stored = (weights + ZERO).byte().view(-1, PANEL, x.shape[1] // 4, 4).transpose(1, 2).contiguous()
    matrix = Int8Matrix(stored, torch.ones(len(weights)), torch.ones(x.shape[1]))
    table = SimpleNamespace(tensor=lambda _: rotate(x.float()))  # the kernel's rotation undoes this one
    return run(int8_backend(graph, table, (), {("weights", False): matrix}, kernel, 2), causal(range(len(x))))


@pytest.mark.parametrize("rows", [1, 5, 13, 600])
def test_a_product_equals_integer_arithmetic_at_the_full_8_bits(kernel, rows):
    chance = torch.Generator().manual_seed(rows)
    x, weights = (torch.randint(-127, 128, (count, 1024), generator=chance) for count in (rows, 64))
    edges = torch.tensor([[127, 127], [-127, -127], [127, 1], [127, 2], [-65, -64], [-64, -64], [127, -127]])
    for matrix in (x, weights):
        matrix[:7] = edges.repeat(1, 512)[: len(matrix)]
    x[:, 0] = 127  # so that each row's scale is 1
    assert torch.equal(product(kernel, x, weights).long(), x @ weights.T)


def mixed_passes():
    """A prompt past one block of keys, a block with the adapter, a cut back, and outputs on only some rows."""
    return [
        causal(some_ids(70)),
        both_ways(some_ids(13, 1), 70, adapter=True),
        causal(some_ids(3, 2), 60),
        replace(both_ways(some_ids(40, 3)), outputs=[17, 18, 26]),
        Pass(some_ids(9, 4), 18, [30] * 9, [0, 8]),
    ]


@pytest.mark.parametrize(
    ("mixer", "width"),
    [
        (ShortConv("taps", 75), 225),
        (Attention(4, 2, 64, Norm("query", 1e-5), Norm("key", 1e-5)), 512),
        (Attention(7, 1, 6), 54),
        (Attention(2, 2, 130), 780),
    ],
)
def test_the_float_operations_equal_the_float_backend(kernel, mixer, width):
    def forward(operations, rows):
        mix = operations.attention if isinstance(mixer, Attention) else operations.short_conv
        return operations.narrow(rows, mix(rows, mixer), 0)[1]

    pairs = getattr(mixer, "head_dim", 2) // 2
    rotary = Rotary(tuple(0.8**pair for pair in range(pairs)), 1.1, 0.1, 8)
    tensors = random_tensors({"taps": (75, 1, 3), "query": (64,), "key": (64,)})
    graph = SimpleNamespace(embedding="x", rotary=rotary, forward=forward, mixers=[mixer], linears=[], vectors=tensors)
    table = torch.randn(600, width, generator=torch.Generator().manual_seed(0))
    weights = SimpleNamespace(tensor=(tensors | {"x": table}).get)
    found = run(int8_backend(graph, weights, (), {}, kernel, 2), *mixed_passes())
    torch.testing.assert_close(found, run(TorchBackend(graph, weights, ()), *mixed_passes()), atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_whole_network_strays_from_float_only_by_rounding(models, shape, kernel):
    """The torch path rounds the weights. A kernel rounds the inputs too, for sqrt(2) times the error."""
    expected = run(float_backend(models[shape][0]), *mixed_passes())
    ours, torchs = (
        (run(quantized_backend(*models[shape], path), *mixed_passes()) - expected).norm(dim=1) / expected.norm(dim=1)
        for path in (kernel, "torch")
    )
    assert torchs.max() < 0.1
    assert ours.mean() < 1.7 * torchs.mean() and ours.max() < 3 * torchs.max()


def test_a_block_after_a_pass_that_skipped_rows_has_the_same_bits(models, kernel):
    ids = some_ids(60)
    whole, block = replace(both_ways(ids), outputs=[20, 27, 35]), Pass(ids[20:36], 20, [60] * 16, [0, 7, 15])
    assert torch.equal(*run(quantized_backend(*models["lfm2"], kernel), whole, block).chunk(2))


@settings(max_examples=12)
@given(st.sampled_from(list(SHAPES)), st.sets(st.integers(1, 89), max_size=6), st.integers(1, 4))
def test_a_causal_row_has_the_same_bits_however_it_is_run(models, kernel, shape, cuts, threads):
    ids, (blueprint, weights) = some_ids(90), models[shape]
    whole = run(quantized_backend(blueprint, weights, kernel, 1), causal(ids))
    backend = quantized_backend(blueprint, weights, kernel, threads)
    cache, parts = backend.new_cache(300), []
    for start, stop in pairwise([0, *sorted(cuts), 90]):
        backend.logits(cache, both_ways(some_ids(16, start), start, adapter=True))  # a draft, then cut back
        parts.append(backend.logits(cache, causal(ids[start:stop], start)))
    assert torch.equal(torch.cat(parts), whole)


@pytest.mark.parametrize(("temperature", "top_p"), [(0, 1), (1, 1), (0.3, 0.8), (2, 0.5), (1, 0), (1e-30, 1)])
def test_the_fused_head_chooses_as_torch_does(models, kernel, temperature, top_p):
    blueprint, weights = models["lfm2"]
    backend = int8_backend(blueprint.network, blueprint.weights, range(100), weights, kernel, 2)
    cache, pass_ = backend.new_cache(40), both_ways(some_ids(40))
    sampling = Sampling(temperature, top_p, [row / 40 for row in range(40)], alternatives=5)
    expected = choosing.choose(backend.logits(cache, pass_), sampling)
    for found, wanted in zip(backend.choose(cache, pass_, sampling), expected, strict=True):
        assert found.id == wanted.id >= 100
        assert found.logprob == pytest.approx(wanted.logprob, abs=1e-5)
        assert dict(found.alternatives) == pytest.approx(dict(wanted.alternatives), abs=1e-5)


def test_draws_follow_the_tempered_nucleus():
    logits = torch.tensor([0.1, 0.5, 0.3, 0.1]).log().mul(0.5).expand(800, -1)
    choices = choosing.choose(logits, Sampling(0.5, 0.75, [(row + 0.5) / 800 for row in range(800)]))
    assert [choice.id for choice in choices] == [1] * 500 + [2] * 300


@pytest.mark.parametrize(
    "changes",
    [
        {"ids": [5, 1000]},
        {"ids": [-1, 5]},
        {"start": 63},
        {"start": -1},
        {"sees": [1, 65]},
        {"sees": [1]},
        {"outputs": [2]},
    ],
)
def test_a_pass_out_of_bounds_is_refused(models, kernel, changes):
    backend = quantized_backend(*models["nemotron"], kernel)
    with pytest.raises(ValueError, match=r"must|outside"):
        backend.logits(backend.new_cache(64), replace(causal([5, 6]), **changes))


def test_a_pass_releases_the_gil(models, kernel):
    backend = quantized_backend(*models["nemotron"], kernel)
    cache, pass_, woken, ran = backend.new_cache(512), causal(some_ids(512)), threading.Event(), []
    other = threading.Thread(target=lambda: woken.wait() and ran.append(True))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # now another thread runs only if this one lets go
    try:
        other.start()
        woken.set()
        assert any(backend.choose(cache, pass_, Sampling()) and ran for _ in range(100))
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_without_the_extension_torch_takes_over(toy_folder, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "lfm2_diffusion.backends.int8._native", None)
    monkeypatch.delattr(int8, "_native", raising=False)
    assert load(toy_folder).describe()["kernel"] == "torch"
    assert "slower" in caplog.text
    monkeypatch.setenv("LFM2_KERNEL", "avx2")
    with pytest.raises(LoadError, match="avx2 cannot run here"):
        load(toy_folder)


def test_the_kernels_are_built_where_the_cpu_has_them():
    capability = torch.backends.cpu.get_cpu_capability()
    if not capability.startswith("AVX"):
        pytest.skip("this CPU has no AVX2")
    assert capability.lower() in usable_kernels()
