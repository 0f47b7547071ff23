"""The benchmarks run, and compare like with like. No test looks at how long anything took."""

import json
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
import torch

from benchmarks import chart, prompts
from benchmarks.__main__ import main, markdown
from benchmarks.accuracy import bidirectional, fidelity, shapes
from benchmarks.peers import runtimes
from benchmarks.peers.baseline import Baseline
from benchmarks.peers.eager import BlockCache
from benchmarks.speed import batching, footprint, modes, passes, serving
from benchmarks.speed.floor import Arithmetic, Floor
from benchmarks.subject import Subject
from lfm2_diffusion.backends.int8.kernels import usable_kernels
from lfm2_diffusion.backends.passes import Pass
from lfm2_diffusion.backends.torch_backend import TorchBackend
from lfm2_diffusion.engine.timing import random_pass
from lfm2_diffusion.settings import Settings
from tests import causal_checkpoints
from tests.checkpoints import TOY
from tests.passes import logits_of
from tests.serving import eventually

NATIVE = [kernel for kernel in usable_kernels() if kernel != "torch"]
pytestmark = pytest.mark.skipif(not NATIVE, reason="the floor is that of a native kernel")


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return Subject(Settings.read({"model": str(TOY), "threads": 1}), tmp_path_factory.mktemp("work"), rounds=1)


def test_the_eager_model_is_the_float_network_with_the_same_block_cache(toy):
    checkpoint = toy.checkpoint
    ours = TorchBackend(checkpoint.network, checkpoint.weights, checkpoint.config.suppress_tokens)
    eager = Baseline(checkpoint, quantized=False)
    our_cache, eager_cache = ours.new_cache(40), eager.new_cache(40)
    blocks = [Pass(range(100 + start, 108 + start), start, [40] * 8, [0, 3, 7]) for start in (20, 24, 32)]
    for pass_ in [random_pass(40, 800), *blocks, random_pass(30, 800)]:
        torch.testing.assert_close(
            eager.logits(eager_cache, pass_), logits_of(ours, our_cache, pass_), atol=1e-3, rtol=0
        )


def test_a_contender_that_computes_something_else_is_refused(toy):
    def reversed_rows(pass_):
        return toy.baseline.logits(toy.baseline.new_cache(0), pass_).flip(1)

    with pytest.raises(ValueError, match="cheat"):
        passes.errors_against_float(toy.checkpoint, {"cheat": reversed_rows})


@pytest.mark.parametrize("kernel", NATIVE)
def test_the_floor_does_all_its_work(toy, kernel):
    floor = Floor(toy.checkpoint.network, kernel, threads=2)
    assert floor.multiply(1_280_000) == 1_280_000
    assert 64 * floor.read() == pytest.approx(floor.weight_bytes, rel=0.001)


def test_the_floor_counts_only_the_rows_that_reach_an_output(toy):
    network = toy.checkpoint.network
    size = {linear: linear.inputs * linear.outputs for linear in network.linears}
    *_, attention, conv = network.layers
    near = size[attention.out_proj] + size[attention.gate_up] + size[attention.down] + size[conv.in_proj]
    alone = size[conv.out_proj] + size[conv.gate_up] + size[conv.down] + size[network.lm_head]
    everywhere = sum(size.values()) - near - alone
    assert Arithmetic(network, Pass([5] * 10, 0, [10] * 10, [4])).int8 == 10 * everywhere + 3 * near + alone


def test_the_request_is_the_one_that_the_docs_name(toy):
    request = toy.request(32)
    assert len(toy.engine.plan(request).prompt.ids) == 32
    assert len(serving.arithmetic_of(toy, request)) == 32


def test_every_measure_of_lfm2_runs(tmp_path, capsys):
    names = ["cores", "passes", "request", "overhead", "pollers", "start", "prompts"]
    main([str(TOY), *names, "--threads", "1", "--rounds", "1", "--rows", "8", "--work", str(tmp_path)])
    figures = {name: json.loads((tmp_path / f"{name}.json").read_text()) for name in names}

    assert capsys.readouterr().out.count("|---") == len(names)
    assert figures["passes"]["errors"][passes.OURS] < figures["passes"]["errors"][passes.BASELINE] < 0.2
    assert figures["request"]["work"][passes.OURS]["prompt_tokens"] == 32
    assert figures["pollers"]["fewest_polls_per_second"] > 0
    assert figures["start"]["second"]["serving_bytes"] > 0


def test_every_poller_polls_and_the_rate_counts_each_poll():
    polls, rates = [], []

    class Ready(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            polls.append((self.client_address, self.path))
            self.wfile.write(b'HTTP/1.1 200 OK\r\nContent-Length: 15\r\n\r\n{"ready": true}')

    with ThreadingHTTPServer(("127.0.0.1", 0), Ready) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        before = time.perf_counter()
        with serving._polling(SimpleNamespace(port=server.server_port), rates):
            entered = time.perf_counter()
            eventually(lambda: len(set(polls)) == serving.POLLERS)
            inside = time.perf_counter() - entered
        outside = time.perf_counter() - before
        server.shutdown()
    assert {path for _, path in polls} == {"/api/ready"}
    assert len(polls) / outside <= rates[0] <= len(polls) / inside  # at any speed


def test_a_servers_memory_is_in_bytes_and_includes_its_worker():
    worker = "held = b'x' * 100_000_000; print(flush=True); input()"
    command = ["sh", "-c", '"$0" -c "$1"; exit', sys.executable, worker]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as master:
        master.stdout.readline()
        resident = footprint._bytes(footprint._processes(SimpleNamespace(process=master)), "VmRSS")
        master.communicate(b"\n")
    assert 100e6 < resident < 150e6


def test_every_measure_of_a_causal_model_runs(causal_folder, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(prompts, "MAX_TOKENS", 8)
    monkeypatch.setattr(batching, "LONG_PROMPT_TOKENS", 600)
    monkeypatch.setattr(footprint, "PROMPTS", (100, 200))
    names = [
        "prompts",
        "modes",
        "denoising",
        "levers",
        "fairness",
        "reuse",
        "company",
        "forms",
        "grammar",
        "gaps",
    ]
    main([str(causal_folder), *names, "--threads", "1", "--rounds", "1", "--prompts", "2", "--work", str(tmp_path)])
    figures = {name: json.loads((tmp_path / f"{name}.json").read_text()) for name in names}

    assert capsys.readouterr().out.count("|---") == len(names)
    texts = {
        name: [one["text"] for one in answers] for name, answers in figures["modes"]["answers"]["8 clients"].items()
    }
    assert texts["ar"] == texts["speculative"] and len(texts["ar"][0]) == 16
    assert (
        sum(one["ahead"] + one["early"] + one["taken_back"] + one["slips"] for one in figures["denoising"]["ar"]) == 0
    )
    assert all(second["cached_tokens"] >= 0.9 * first["prompt_tokens"] for first, second in figures["reuse"]["turns"])
    assert figures["reuse"]["turns"][-1][0]["prompt_tokens"] > 512
    assert all(map(all, figures["company"].values()))


def test_a_form_is_marked_by_its_fields():
    fields = {"name": "Ada", "age": 36, "known": True}
    assert shapes.marks('{"name": "ADA", "age": 35, "known": true}', fields) == {"valid": True, "right": 2, "fields": 3}
    assert shapes.marks('{"name": "Ada", "age": 3', fields) == {"valid": False, "right": 0, "fields": 3}


def answers(*seconds, tokens_a_pass=1):
    counts = zip((10, 90), seconds, strict=True)
    return [{"tokens": n, "passes": n // tokens_a_pass, "seconds": time, "text": str(time)} for n, time in counts]


RACED = {"Q8_0": answers(1, 3), "Q4_0": answers(0.5, 1.5)}
RACED |= {"ar": answers(0.1, 0.9), "speculative": answers(0.125, 0.375, tokens_a_pass=2)}


def test_the_modes_table_weighs_prompts_by_their_tokens():
    shown = markdown(modes.table({"answers": {"Edits": RACED}}))
    assert "| Edits | speculative | 100 | 2.00 | 200.0 | 2.00x | 0.80x | 4.00x | 0 of 2 |" in shown


def test_the_chart_has_every_rate_and_compares_with_the_best_peer():
    assert chart.rate_labels(RACED) == ["25", "50", "100", "200 (4.0x)"]
    accuracy = {fidelity.OURS: {"mean_kl": 0.00161}, "Q4_0": {"mean_kl": 0.123}}
    assert chart.contender_label("Q4_0 with n-grams", accuracy) == "llama.cpp, Q4_0 with n-grams  (KL 0.12)"
    assert chart.contender_label("ar", accuracy) == "lfm2-diffusion, ar  (KL 0.0016)"


def test_spec_bench_is_sorted_into_kinds(tmp_path):
    rows = [["Hi", "And?"], ["Short"], ["word " * 500], ["word " * 900]]
    (tmp_path / "spec_bench").mkdir()
    (tmp_path / "spec_bench/question.jsonl").write_text("".join(json.dumps({"turns": one}) + "\n" for one in rows))
    kinds = [kind(tmp_path) for kind in (prompts.chats, prompts.short_prompts, prompts.long_prompts)]
    assert kinds == [["Hi"], ["Hi", "Short"], ["word " * 500]]
    assert (prompts.spread([*"abcdef"], 3), prompts.spread([*"ab"], 3)) == ([*"ace"], [*"ab"])


def test_the_model_that_the_peers_convert_is_the_float_network(toy):
    """Their own packages are too large to install here. The benchmark checks each peer's logits when it runs."""
    model = runtimes.exportable(toy.checkpoint)

    def logits(pass_):
        return model(*map(torch.from_numpy, runtimes._inputs(toy.checkpoint, pass_).values())).detach()

    assert not any(isinstance(module, torch.nn.Linear) for module in model.modules())
    assert passes.errors_against_float(toy.checkpoint, {"exported": logits})["exported"] < 1e-4


def test_a_model_without_diffusion_is_measured(tmp_path, monkeypatch):
    monkeypatch.setattr(prompts, "MAX_TOKENS", 16)
    causal_checkpoints.write(tmp_path / "llama", "llama")
    settings = Settings.read({"model": str(tmp_path / "llama"), "threads": 1})
    subject = Subject(settings, tmp_path, rounds=1, prompts=1)
    with subject.servers:
        assert [row[-1] for row in modes.table(modes.measure(subject))[1:]] == ["1 of 1"] * 10
        assert footprint.measure_prompts(subject)["tokens"] == [400, 4000]
        assert fidelity.measure(subject)[fidelity.OURS]["mean_kl"] < 0.03


def test_a_listing_agrees_with_its_own_logits_and_not_with_others():
    logits = 4 * torch.randn(8, 500, generator=torch.Generator().manual_seed(0))
    logprobs, ids = logits.log_softmax(-1).topk(fidelity.LISTED)
    same, other = (fidelity.agreement(reference, ids, logprobs) for reference in (logits, logits.flip(1)))
    assert (same["same_top_token"], same["mean_kl"]) == (1, pytest.approx(0, abs=1e-5))
    assert other["same_top_token"] == 0 and other["mean_kl"] > 1


def test_the_eager_model_and_transformers_are_the_float_network_of_an_encoder(encoder_folder, tmp_path):
    subject = Subject(Settings.read({"model": str(encoder_folder), "threads": 1}), tmp_path, rounds=1)
    contenders = {
        "eager": lambda pass_: Baseline(subject.checkpoint, quantized=False).logits(BlockCache(), pass_),
        "transformers": bidirectional.in_transformers(subject),
    }
    assert max(passes.errors_against_float(subject.checkpoint, contenders).values()) < 1e-4
