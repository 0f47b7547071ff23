import random

import pytest

from lfm2_diffusion import Request
from lfm2_diffusion.decoding.speculative import DraftSizer
from tests.decoding.scripted import play


@pytest.mark.parametrize("seed", range(5))
def test_sampled_speculation_writes_the_tokens_of_ar(causal_engine, seed):
    def ids(mode):
        request = Request(prompt="Hi", mode=mode, temperature=0.4, top_p=0.9, seed=seed, max_tokens=40)
        return [*causal_engine.generate(request)][-1].ids

    assert ids("speculative") == ids("ar")


def test_drafts_show_as_guesses_and_only_they_use_the_adapter(causal_engine):
    frames, passes = play(causal_engine, range(400, 464), mode="speculative")
    assert len(passes) < 20
    for frame, pass_ in zip(frames[1:], passes, strict=True):
        assert any(pass_.adapted) == any(frame.guesses) == (not frame.revealed)


@pytest.mark.parametrize("free_rows", [5, 14, 200])
@pytest.mark.parametrize("rate", [0, 0.3, 0.6, 0.95])
def test_drafting_loses_little_and_gains_when_drafts_are_good(free_rows, rate):
    sizer, chance, tokens, cost = DraftSizer(free_rows, 15), random.Random(0), 0, 0
    while tokens < 200:
        size = sizer.size(100)
        kept = next((kept for kept in range(size) if chance.random() >= rate), size)
        sizer.record(size, kept)
        tokens, cost = tokens + kept + 1, cost + sizer.cost(size)
    assert tokens / cost > (1.3 if rate > 0.9 else 0.93)
