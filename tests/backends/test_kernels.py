"""Each int8 kernel that this CPU can run, against integer arithmetic and the float backend."""

import sys
import threading
from dataclasses import replace
from functools import partial
from itertools import pairwise
from types import SimpleNamespace
from typing import get_args

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from benchmarks.random_checkpoint import random_tensors
from lfm2_diffusion import LoadError, load
from lfm2_diffusion.backends import int8, sampler
from lfm2_diffusion.backends.int8.kernels import int8_backend, usable_kernels
from lfm2_diffusion.backends.int8.layout import PANEL, ZERO, Int8Matrix, Int8Weights
from lfm2_diffusion.backends.int8.portable import PortableProduct
from lfm2_diffusion.backends.int8.rotation import rotate
from lfm2_diffusion.backends.network import Attention, Linear, Network, Norm, Rotary, ShortConv
from lfm2_diffusion.backends.passes import Pass, Penalties, Sampling
from lfm2_diffusion.backends.torch_backend import TorchBackend
from lfm2_diffusion.decoding.branches import Branches
from lfm2_diffusion.quantization.calibration import calibrate
from lfm2_diffusion.quantization.quantize import quantize, quantize_adapter
from lfm2_diffusion.settings import Kernel
from tests.checkpoints import read, small_lfm2, small_nemotron
from tests.encoder_checkpoint import small_modernbert
from tests.passes import both_ways, causal, float_backend, logits_of, quantized_backend, relative_error, run, some_ids

SHAPES = {
    "lfm2": small_lfm2,
    "nemotron": small_nemotron,
    "modernbert": small_modernbert,
    "heads of 6": lambda folder: small_nemotron(folder, head_dim=6, num_attention_heads=7, num_key_value_heads=1),
    "heads of 130": lambda folder: small_nemotron(folder, head_dim=130, num_attention_heads=2),
}


@pytest.fixture(scope="module", params=get_args(Kernel)[1:-1])
def kernel(request):
    if request.param not in usable_kernels():
        pytest.skip(f"this CPU cannot run {request.param}")
    return request.param


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    blueprints = {name: read(write(tmp_path_factory.mktemp("model"))) for name, write in SHAPES.items()}
    return {name: (one, calibrate(one, 2, lambda _: None).weights) for name, one in blueprints.items()}


def network_of(forward, rotary, **rest):
    rotaries = (rotary, replace(rotary, frequencies=rotary.frequencies[::-1]))
    graph = SimpleNamespace(embedding="x", rotaries=rotaries, forward=forward, attention_share=0, **rest)
    graph.cached_per_position, graph.rotary_tables = 0, partial(Network.rotary_tables, graph)
    return graph


def head_alone(linear):
    def forward(operations, rows):
        return operations.lm_head(operations.narrow(rows, operations.norm_linear(rows, linear), 0)[0], linear)

    return network_of(forward, Rotary((1.0,)), linears=[linear])


def weights_of(tensors):
    return SimpleNamespace(tensor=tensors.get, array=lambda name: tensors[name].numpy(), adapts=None)


def product(kernel, x, weights):
    """`x @ weights.T` on a kernel, for integers from -127 to 127 that reach it as they are."""
    linear = Linear({"weights": len(weights)}, x.shape[1])
    stored = (weights + ZERO).byte().view(-1, PANEL, x.shape[1] // 4, 4).transpose(1, 2).contiguous()
    floats = (torch.ones(shape).numpy() for shape in (len(weights), x.shape[1], (0, len(weights))))
    matrix = Int8Matrix(stored.numpy(), *floats)
    table = weights_of({"x": rotate(x.float())})  # the kernel's rotation undoes this one
    backend = int8_backend(head_alone(linear), table, (), Int8Weights({"weights": matrix}, {}), kernel, 2)
    return run(backend, causal(range(len(x))))


@pytest.mark.parametrize("rows", [1, 5, 8, 9, 13, 600])
def test_a_product_equals_integer_arithmetic_at_the_full_8_bits(kernel, rows):
    rng = torch.Generator().manual_seed(rows)
    x, weights = (torch.randint(-127, 128, (count, 1024), generator=rng) for count in (rows, 64))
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


def mixed(kernel, mixer, table, passes):
    """The mixer alone, on rows of `table`. Without a kernel, by the float backend."""

    def forward(operations, rows):
        mix = operations.attention if isinstance(mixer, Attention) else operations.short_conv
        return operations.narrow(rows, mix(rows, mixer), 0)[1]

    pairs = getattr(mixer, "head_dim", 2) // 2
    rotary = Rotary(tuple(0.8**pair for pair in range(pairs)), 1.1, 0.1, 8)
    tensors = random_tensors({"taps": (75, 1, 3), "query": (64,), "key": (64,)})
    graph = network_of(forward, rotary, mixers=[mixer], linears=[], vectors=tensors)
    parts = (graph, weights_of(tensors | {"x": table}), ())
    return run(int8_backend(*parts, Int8Weights({}, {}), kernel, 2) if kernel else TorchBackend(*parts), *passes)


def random_rows(width):
    return torch.randn(600, width, generator=torch.Generator().manual_seed(0))


def test_the_short_convolution_equals_the_float_backends(kernel):
    found, expected = (mixed(one, ShortConv("taps", 75), random_rows(225), mixed_passes()) for one in (kernel, None))
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize(
    "attention",
    [Attention(4, 2, 64, Norm("query", 1e-5), Norm("key", 1e-5)), Attention(7, 1, 6), Attention(2, 2, 130)]
    + [Attention(2, 2, 64, rotary=1, window=window) for window in (9, 64)],
)
def test_attention_is_closer_to_float32_than_with_keys_and_values_in_float16(kernel, attention):
    queries, cached = attention.heads * attention.head_dim, 2 * attention.kv_heads * attention.head_dim
    table = random_rows(queries + cached)
    halved = torch.cat([table[:, :queries], table[:, queries:].half().float()], dim=1)
    expected = mixed(None, attention, table, mixed_passes())
    ours, float16 = (
        mixed(*one, mixed_passes()) - expected for one in ((kernel, attention, table), (None, attention, halved))
    )
    assert ours.abs().max() < float16.abs().max() and ours.norm() < float16.norm()


@pytest.mark.parametrize("size", [0, 1e-12, 1, 1e12])
@pytest.mark.parametrize("length", [9, 5000])
def test_attention_that_is_spread_evenly_over_equal_values_gives_them_back(kernel, length, size):
    """Here the 32-bit sums are largest, and every weight is rounded the same way."""
    table = torch.cat([torch.zeros(600, 128), torch.full((600, 64), -float(size))], dim=1)
    pass_ = replace(causal(some_ids(length)), outputs=[0, length // 2, length - 1])
    found = mixed(kernel, Attention(1, 1, 64), table, [pass_])
    torch.testing.assert_close(found, table[:3, 128:], atol=1e-20, rtol=0.5 * length / 2**18 + 1e-4)


def test_a_key_far_larger_than_the_rest_does_not_blur_them(kernel):
    """As a text's first token has. Every position has scales of its own."""
    table, passes = random_rows(192), [causal([0, *some_ids(200)])]
    table[0, 64:] *= torch.tensor([300.0, 0.001]).repeat_interleave(64)
    found, expected = (mixed(one, Attention(1, 1, 64), table, passes) for one in (kernel, None))
    assert relative_error(found, expected) < 0.01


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
    ids, (checkpoint, weights) = some_ids(90), models[shape]
    whole = run(quantized_backend(checkpoint, weights, kernel, 1), causal(ids))
    backend = quantized_backend(checkpoint, weights, kernel, threads)
    cache, parts = backend.new_cache(300), []
    for start, stop in pairwise([0, *sorted(cuts), 90]):
        logits_of(backend, cache, both_ways(some_ids(16, start), start, adapter=True))  # a draft, then cut back
        parts.append(logits_of(backend, cache, causal(ids[start:stop], start)))
    assert torch.equal(torch.cat(parts), whole)


@pytest.fixture(scope="module", params=["float", "torch", "avx512_vnni", "avx512", "avx2"])
def backend_of(request, models):
    """A shape's backend, and how to compare its results: only a native kernel keeps every bit."""
    if request.param == "float":
        return lambda shape: (float_backend(models[shape][0]), partial(torch.testing.assert_close, atol=1e-4, rtol=0))
    if request.param not in usable_kernels():
        pytest.skip(f"this CPU cannot run {request.param}")
    same = partial(torch.testing.assert_close, atol=1e-4 if request.param == "torch" else 0, rtol=0)
    return lambda shape: (quantized_backend(*models[shape], request.param), same)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_pass_gives_the_same_in_any_batch(backend_of, shape):
    backend, same = backend_of(shape)
    scripts = [mixed_passes(), [causal(some_ids(70, 5)), *mixed_passes()[:0:-1]]]
    scripts.append([replace(causal(some_ids(5, step), 5 * step), outputs=[4] * (step % 2)) for step in range(5)])
    caches = [backend.new_cache(100) for _ in scripts]
    batches = zip(*([replace(pass_, sampling=None) for pass_ in script] for script in scripts), strict=True)
    together = zip(*(backend.run(list(zip(caches, batch, strict=True))) for batch in batches), strict=True)
    for script, logits in zip(scripts, together, strict=True):
        same(torch.cat([*map(torch.as_tensor, logits)]), run(backend, *script))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("length", [1, 64, 70])
def test_a_copied_prefix_is_the_prefix(backend_of, shape, length):
    backend, same = backend_of(shape)
    ids, source, target = some_ids(90), backend.new_cache(200), backend.new_cache(100)
    logits_of(backend, source, causal(ids[:length] + some_ids(30, 1)))
    backend.copy_cache(source, target, length)
    same(logits_of(backend, target, causal(ids[length:], length)), run(backend, causal(ids))[length:])


@pytest.mark.parametrize("shape", list(SHAPES)[1:])
@pytest.mark.parametrize("prompt", [9, 58])
def test_a_branch_is_as_if_it_stood_where_it_forks(backend_of, shape, prompt):
    """One pass holds a text, another ending of it, and a block with the adapter that forks a token later."""
    backend, same = backend_of(shape)
    text, other, block = some_ids(prompt + 4), some_ids(3, 1), some_ids(5, 2)
    end = len(text)
    tree = Pass(
        text + other + block,
        0,
        [*range(1, end + 4), *[end + 8] * 5],
        range(end + 8),
        use_lora=[False] * (end + 3) + [True] * 5,
        kv_skip=[(0, 0)] * end + [(prompt, end)] * 3 + [(prompt + 1, end + 3)] * 5,
    )
    apart = [causal(text), both_ways(block, prompt + 1, adapter=True), causal(other, prompt)]
    of_text, of_block, of_other = run(backend, *apart).split([end, 5, 3])
    same(run(backend, tree), torch.cat([of_text, of_other, of_block]))


@pytest.mark.parametrize("shape", ["lfm2", "modernbert"])
@pytest.mark.parametrize("fork", [0, 9, 58])
def test_a_branch_under_full_attention_has_its_own_neighbours(backend_of, shape, fork):
    """A convolution's left one is from before the skip, and its right one is never the next branch's."""
    backend, same = backend_of(shape)
    stem, one, other = both_ways(some_ids(64)), some_ids(5, 1), some_ids(3, 2)
    branches = Branches(stem)
    for ids in (one, other):
        branches.fork(fork).add(ids, range(len(ids)), both_ways=True)
    same(run(backend, branches.pass_(None)), run(backend, stem, both_ways(one, fork), both_ways(other, fork)))


def test_the_adapter_beside_a_stacked_matrix_is_the_float_one(kernel):
    """The parts' edges fall inside half panels, and one part has no adapter."""
    linear, rng = Linear({"q": 40, "k": 24, "v": 26}, 100), torch.Generator().manual_seed(0)
    x, matrix, down = (torch.randn(rows, 100, generator=rng) for rows in (20, 90, 10))
    up = torch.block_diag(torch.randn(40, 5, generator=rng), torch.zeros(24, 0), torch.randn(26, 5, generator=rng))
    rounded = quantize(matrix, x, x, linear)
    quantized = Int8Weights({"q": rounded}, {"q": quantize_adapter(up, down, rounded, linear)})
    table = weights_of({"x": x})
    backend = int8_backend(head_alone(linear), table, (), quantized, kernel, 2)
    added = run(backend, replace(causal(range(20)), use_lora=[False, True] * 10)) - run(backend, causal(range(20)))
    assert not added[::2].any()
    assert relative_error(added[1::2], x[1::2] @ down.T @ up.T) < 0.03


@pytest.mark.parametrize("norm", [None, Norm("gain", 1e-5)])
def test_huge_inputs_of_a_first_token_do_not_drown_the_rest(kernel, norm):
    """Two of them cancel each other, as a model's do in its last layer, so they could only add rounding errors."""
    linear, rng = Linear({"q": 90}, 100, norm=norm), torch.Generator().manual_seed(0)
    x, matrix, down = (torch.randn(rows, 100, generator=rng) for rows in (20, 90, 4))
    up, gain = torch.randn(90, 4, generator=rng), torch.linspace(0.5, 2, 100) if norm else torch.ones(100)
    x[0, [7, 99]] = 3000 / gain[[7, 99]]
    for weights in (matrix, down):
        weights[:, 7] = -weights[:, 99]
    seen = functional.rms_norm(x, [100], gain, norm.eps) if norm else x
    rounded = quantize(matrix, seen[1:], x[:1] * gain, linear)
    assert rounded.outliers(100).tolist() == [7, 99]
    quantized = Int8Weights({"q": rounded}, {"q": quantize_adapter(up, down, rounded, linear)})
    graph = head_alone(linear)
    backend = int8_backend(graph, weights_of({"x": x, "gain": gain}), (), quantized, kernel, 2)
    for found, expected in [
        (run(backend, replace(causal(range(20)), use_lora=[True] * 20)), seen @ (matrix + up @ down).T),
        (PortableProduct(graph, quantized)(seen, linear), seen @ matrix.T),
    ]:
        assert ((found - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.03


def test_two_passes_on_one_cache_are_refused(models, kernel):
    backend = quantized_backend(*models["nemotron"], kernel)
    with pytest.raises(ValueError, match="cache of its own"):
        backend.run([(backend.new_cache(64), causal([5]))] * 2)


def test_every_kernel_can_be_asked_for():
    assert set(usable_kernels()) <= set(get_args(Kernel))


@pytest.mark.parametrize(("temperature", "top_p"), [(0, 1), (1, 1), (0.3, 0.8), (2, 0.5), (1, 0), (1e-30, 1)])
@pytest.mark.parametrize("tolerance", [None, 0, 0.01])
def test_the_fused_head_chooses_as_torch_does(models, kernel, temperature, top_p, tolerance):
    checkpoint, weights = models["lfm2"]
    backend = int8_backend(checkpoint.network, checkpoint.weights, range(100), weights, kernel, 2)
    cache, pass_ = backend.new_cache(40), both_ways(some_ids(40))
    sampling = Sampling(temperature, top_p, [row / 40 for row in range(40)], top_logprobs=5)
    if tolerance is not None:
        ids = [None, *range(200, 239)]
        sampling = (
            replace(sampling, draft_ids=ids, tolerance=tolerance) if tolerance else replace(sampling, scored_ids=ids)
        )
    logits = logits_of(backend, cache, pass_)
    if sampling.scored_ids:  # a row that scores a token bans none
        logits[1:] = run(quantized_backend(checkpoint, weights, kernel), pass_)[1:]
    expected = sampler.sample_tokens(logits, sampling)
    for found, wanted in zip(backend.run([(cache, replace(pass_, sampling=sampling))])[0], expected, strict=True):
        assert found.id == wanted.id >= 100
        assert found.logprob == pytest.approx(wanted.logprob, abs=1e-5)
        assert dict(found.alternatives) == pytest.approx(dict(wanted.alternatives), abs=1e-5)


@pytest.mark.parametrize(
    "steering",
    [
        {"top_k": 1},
        {"logprob_token_ids": [9, 0, 300], "top_logprobs": 2},
        {"logprob_token_ids": [9, 0, 300], "constrained": True},
        {"top_k": 7, "top_p": 0.7},
        {"min_p": 0.4, "top_k": 10**6},
        {"biases": [[(300 + row, 9.0), (5, -3.0)] * (row % 3) for row in range(40)], "top_logprobs": 2},
        {"top_k": 3, "draft_ids": range(200, 240), "tolerance": 1e-6},
        {
            "penalties": Penalties(
                [(5, 9.0)], 1.7, 0.6, -0.4, range(300), [5, 5, 400], [[5] * (row % 3) for row in range(40)]
            )
        },
    ],
)
def test_the_native_sampler_processes_logits_and_finds_the_entropy_as_torch_does(models, kernel, steering):
    checkpoint, weights = models["lfm2"]
    backend = int8_backend(checkpoint.network, checkpoint.weights, [0], weights, kernel, 2)
    cache, pass_ = backend.new_cache(40), both_ways(some_ids(40))
    sampling = replace(Sampling(1.3, 1.0, [row / 40 for row in range(40)], entropy=True), **steering)
    expected = sampler.sample_tokens(logits_of(backend, cache, pass_), sampling)
    [found] = backend.run([(cache, replace(pass_, sampling=sampling))])
    assert [one.id for one in found] == [one.id for one in expected]
    for one, other in zip(found, expected, strict=True):
        assert (one.logprob, one.entropy) == pytest.approx((other.logprob, other.entropy), abs=1e-4)
        assert dict(one.alternatives) == pytest.approx(dict(other.alternatives), abs=1e-4)


@pytest.mark.parametrize("temperature", [0, 2])
def test_the_fused_head_keeps_to_the_allowed_ids_as_torch_does(models, kernel, temperature):
    checkpoint, weights = models["lfm2"]
    backend = int8_backend(checkpoint.network, checkpoint.weights, (), weights, kernel, 2)
    cache, pass_, size = backend.new_cache(4), both_ways(some_ids(4)), checkpoint.config.vocab_size
    possible = [{7}, None, {0, 9, size - 1}, set(range(3, size, 2))]
    bitmasks = [ids and sum(1 << token for token in ids).to_bytes(size // 8 + 1, "little") for ids in possible]
    sampling = Sampling(temperature, 1.0, [0.1, 0.4, 0.7, 0.9], bitmasks=bitmasks)
    expected = sampler.sample_tokens(logits_of(backend, cache, pass_), sampling)
    [found] = backend.run([(cache, replace(pass_, sampling=sampling))])
    assert dict(one[:2] for one in found) == pytest.approx(dict(one[:2] for one in expected), abs=1e-5)
    assert all(ids is None or one.id in ids for one, ids in zip(found, possible, strict=True))
    with pytest.raises(ValueError, match="cover the vocabulary"):
        backend.run([(cache, replace(pass_, sampling=replace(sampling, bitmasks=[b"1"] * 4)))])


def test_a_draft_stands_if_it_has_the_tolerated_share_of_the_best():
    logits = torch.tensor([0.5, 0.3, 0.2]).log().expand(3, -1)
    assert [one.id for one in sampler.sample_tokens(logits, Sampling(draft_ids=[1, 2, None], tolerance=0.5))] == [
        1,
        0,
        0,
    ]
    assert [one.id for one in sampler.sample_tokens(logits, Sampling(scored_ids=[1, 2, None]))] == [1, 2, 0]


def test_draws_follow_the_tempered_nucleus():
    logits = torch.tensor([0.1, 0.5, 0.3, 0.1]).log().mul(0.5).expand(800, -1)
    choices = sampler.sample_tokens(logits, Sampling(0.5, 0.75, [(row + 0.5) / 800 for row in range(800)]))
    assert [choice.id for choice in choices] == [1] * 500 + [2] * 300


@pytest.mark.parametrize(
    "changes",
    [
        {"ids": [5, 1000]},
        {"ids": [-1, 5]},
        {"start": 63},
        {"start": -1},
        {"kv_end": [1, 65]},
        {"kv_end": [1]},
        {"outputs": [2]},
        {"use_lora": [True]},
        {"kv_skip": [(0, 0), (0, 2)]},
        {"kv_skip": [(0, 0), (1, 0)]},
        {"kv_skip": [(0, 0), (-1, 0)]},
    ],
)
def test_a_pass_out_of_bounds_is_refused(models, kernel, changes):
    backend = quantized_backend(*models["nemotron"], kernel)
    with pytest.raises(ValueError, match=r"must|outside"):
        logits_of(backend, backend.new_cache(64), replace(causal([5, 6]), **changes))


def test_a_pass_releases_the_gil(models, kernel):
    backend = quantized_backend(*models["nemotron"], kernel)
    cache, pass_, woken, ran = backend.new_cache(512), causal(some_ids(512)), threading.Event(), []
    other = threading.Thread(target=lambda: woken.wait() and ran.append(True))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # now another thread runs only if this one lets go
    try:
        other.start()
        woken.set()
        assert any(backend.run([(cache, pass_)]) and ran for _ in range(100))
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
