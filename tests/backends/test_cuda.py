"""The backend's logic on the CPU, with a stand-in for CUDA graphs, and the real thing where there is a GPU."""

from dataclasses import replace

import pytest
import torch

from lfm2_diffusion import LoadError, Request, load
from lfm2_diffusion.backends import cuda
from lfm2_diffusion.backends.passes import Pass
from tests.checkpoints import read, small_lfm2
from tests.passes import both_ways, causal, float_backend, logits_of, relative_error, run, some_ids

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")


class Recorder:
    """Like a graph, a replay reads the tensors that it was recorded with, and writes to the same output each time."""

    def __init__(self):
        self.recordings = self.replays = 0

    def __call__(self, forward):
        self.recordings += 1
        output = forward().clone()

        def replay():
            self.replays += 1
            return output.copy_(forward())

        return replay


def passes():
    """Blocks that move on, with other outputs each time, across a step in the number of keys."""
    yield causal(some_ids(220))
    for turn, start in enumerate([220, 220, 236, 236, 252, 252, 268]):
        yield Pass(some_ids(16, turn), start, [start + 16] * 16, range(turn, 16, 3))


@pytest.fixture(scope="module", params=["lfm2", "nemotron"])
def checkpoint(request, causal_folder, tmp_path_factory):
    return read(causal_folder if request.param == "nemotron" else small_lfm2(tmp_path_factory.mktemp("lfm2")))


def on_cpu(checkpoint, recorder):
    return cuda.CudaBackend(checkpoint.network, checkpoint.weights, (), torch.float32, "cpu", lambda: recorder)


def test_replays_equal_the_float_backend(checkpoint):
    recorder, all_passes = Recorder(), [*passes(), both_ways(some_ids(16), 268, adapter=True)]
    expected = run(float_backend(checkpoint), *all_passes)
    torch.testing.assert_close(run(on_cpu(checkpoint, recorder), *all_passes), expected, atol=1e-4, rtol=0)
    assert (recorder.recordings, recorder.replays) == (2, 5)


@pytest.mark.parametrize("error", [RuntimeError, torch.OutOfMemoryError])
def test_where_a_graph_cannot_be_recorded_passes_run_without_and_the_log_says_so_once(checkpoint, caplog, error):
    def fail(forward):
        forward()
        raise error("the capture was invalidated")

    found = run(on_cpu(checkpoint, fail), *passes())
    torch.testing.assert_close(found, run(float_backend(checkpoint), *passes()), atol=1e-4, rtol=0)
    assert caplog.text.count("cannot be recorded") == caplog.text.count("the capture was invalidated") == 1


def test_a_pass_that_fails_without_a_graph_too_does_not_turn_graphs_off(checkpoint, monkeypatch):
    def run_out(*_):
        raise torch.OutOfMemoryError

    backend, pass_ = on_cpu(checkpoint, recorder := Recorder()), causal(some_ids(4))
    logits_of(backend, cache := backend.new_cache(16), pass_)
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(backend, "_forward", run_out)
        logits_of(backend, cache, pass_)
    logits_of(backend, cache, pass_)
    assert recorder.replays == 1


def recorded_by(checkpoint, rows, between=lambda backend, cache: None):
    """How many graphs there have been after each of some passes on one cache."""
    recorder = Recorder()
    backend, counts = on_cpu(checkpoint, recorder), []
    cache = backend.new_cache(16)
    for count in rows:
        logits_of(backend, cache, causal(some_ids(count)))
        counts.append(recorder.recordings)
        between(backend, cache)
    return counts


def test_only_the_latest_shapes_are_kept(checkpoint, monkeypatch):
    monkeypatch.setattr(cuda, "MAX_SHAPES", 3)
    assert recorded_by(checkpoint, (1, 1, 2, 3, 1, 4, 1, 2, 2)) == [0, 1, 1, 1, 1, 1, 1, 1, 2]


def test_passes_of_nearly_the_same_size_share_a_graph(checkpoint):
    recorder = Recorder()
    all_passes = [causal(some_ids(20)), *(both_ways(some_ids(rows, rows), 20) for rows in (9, 16, 5, 12))]
    expected = run(float_backend(checkpoint), *all_passes)
    torch.testing.assert_close(run(on_cpu(checkpoint, recorder), *all_passes), expected, atol=1e-4, rtol=0)
    assert (recorder.recordings, recorder.replays) == (1, 3)


def test_graphs_go_with_their_cache(checkpoint):
    assert recorded_by(checkpoint, (1, 1, 1), lambda backend, cache: backend.drop_cache(cache)) == [0, 0, 0]


def test_a_batch_is_one_graph_whose_rows_may_change_their_adapter_and_skips(causal_folder):
    checkpoint, recorder = read(causal_folder), Recorder()
    backend = on_cpu(checkpoint, recorder)
    caches = [backend.new_cache(64) for _ in range(2)]

    def branching(step):
        kv_skip, use_lora = [(0, 0)] * 4 + [(step + 1, 4)] * 2, [row > step for row in range(6)]
        return Pass(some_ids(6, step), 0, [1, 2, 3, 4, 6, 6], range(step, 6), None, use_lora, kv_skip)

    scripts = [
        [branching(step) for step in range(4)],
        [replace(causal([30 + at], at), sampling=None) for at in range(4)],
    ]
    together = [backend.run(list(zip(caches, batch, strict=True))) for batch in zip(*scripts, strict=True)]
    for script, logits in zip(scripts, zip(*together, strict=True), strict=True):
        torch.testing.assert_close(torch.cat(logits), run(float_backend(checkpoint), *script), atol=1e-4, rtol=0)
    assert (recorder.recordings, recorder.replays) == (1, 3)


def test_a_later_answer_replays_the_graphs_of_an_earlier_one(toy_folder, toy_engine):
    recorder = Recorder()
    engine = replace(toy_engine, backend=on_cpu(read(toy_folder), recorder))
    for _ in range(3):  # the second records the shapes that came only once in the first
        recorder.recordings = recorder.replays = 0
        *_, last = engine.generate("Where is Rome?")
        assert last.text == "Rome is in Italy."
    assert (recorder.recordings, recorder.replays) == (0, last.step)


@pytest.mark.parametrize(("build", "cause"), [(None, "CUDA build of torch"), ("13.0", "found no GPU")])
def test_without_a_gpu_the_start_stops(toy_folder, monkeypatch, build, cause):
    monkeypatch.setattr(torch.version, "cuda", build)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(LoadError, match=cause):
        load(toy_folder, backend="cuda")


@needs_gpu
def test_graphs_in_bfloat16_follow_the_float_backend(checkpoint):
    found = run(cuda.CudaBackend(checkpoint.network, checkpoint.weights, ()), *passes()).cpu()
    assert relative_error(found, run(float_backend(checkpoint), *passes())) < 0.1


@needs_gpu
def test_answers_on_a_gpu(toy_folder, causal_folder):
    toy, random = (load(folder, backend="cuda") for folder in (toy_folder, causal_folder))
    for _ in range(3):  # eagerly, recording, and replayed
        assert [*toy.generate("Where is Rome?")][-1].text == "Rome is in Italy."
    for mode in random.config.scheme.modes:
        request = Request(prompt="Hi", mode=mode, temperature=0.7, top_p=0.9, seed=1, details=True)
        assert [*random.generate(request)][-1].completion_tokens > 0


@pytest.mark.parametrize("backend", ["float", pytest.param("cuda", marks=needs_gpu)])
def test_grammars_hold_and_running_out_of_memory_ends_one_answer(toy_folder, monkeypatch, backend):
    def run_out(_):
        raise torch.OutOfMemoryError

    toy = load(toy_folder, backend=backend)
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(toy.backend, "run", run_out)
        toy.answer("Where is Rome?")
    shaped = Request(prompt="Where is Rome?", structured_outputs={"regex": "Rome is in (France|Italy)"})
    gap = Request(prompt="What is the capital of France?", template="The capital of France is ___.")
    assert [one.text for one in toy.answer_all([shaped, gap])] == [
        "Rome is in Italy",
        "The capital of France is Paris.",
    ]
