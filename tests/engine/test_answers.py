"""The toy model's right answers, through the Python API."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from lfm2_diffusion import Request, load
from lfm2_diffusion.backends.int8.kernels import usable_kernels
from tests.checkpoints import TOY

PAIRS = [pair for pair in json.loads((TOY / "pairs.json").read_text()) if not pair.get("several")]


def answer(engine, **fields):
    return [*engine.generate(Request(**fields))][-1].text


@pytest.mark.parametrize("kernel", ["float", *usable_kernels()])
def test_every_backend_knows_every_answer(kernel, monkeypatch, tmp_path):
    monkeypatch.setenv("LFM2_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv(*(("LFM2_BACKEND", "float") if kernel == "float" else ("LFM2_KERNEL", kernel)))
    engine = load(TOY, threads=1)
    assert engine.kernel == kernel.replace("float", "torch")
    assert [answer(engine, messages=pair["messages"]) for pair in PAIRS] == [pair["answer"] for pair in PAIRS]


@pytest.mark.parametrize(
    "options", [{"cache": "none"}, {"order": "left_to_right"}, {"block_size": 5, "max_tokens": 50}]
)
def test_other_ways_to_decode_know_them_too(toy_engine, options):
    assert [answer(toy_engine, messages=pair["messages"], **options) for pair in PAIRS] == [
        pair["answer"] for pair in PAIRS
    ]


def test_a_seed_repeats_and_seeds_differ(toy_engine):
    def colours():
        return [answer(toy_engine, prompt="Pick a colour.", temperature=1, seed=seed) for seed in range(12)]

    assert colours() == colours() and len(set(colours())) > 1


def test_a_gap_is_filled(toy_engine):
    assert answer(toy_engine, prompt="Where is Rome?", canvas=["Rome is", None, " Italy."]) == "Rome is in Italy."


def test_answers_written_at_the_same_time_do_not_touch_each_other(toy_engine):
    with ThreadPoolExecutor(4) as pool:
        texts = list(pool.map(lambda pair: answer(toy_engine, messages=pair["messages"]), PAIRS[:40]))
    assert texts == [pair["answer"] for pair in PAIRS[:40]]


def test_importing_starts_nothing():
    code = "import sys, lfm2_diffusion.cli.serve, threading; print('torch' in sys.modules, threading.active_count())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False 1\n"
