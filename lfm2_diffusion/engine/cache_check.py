"""Measures how closely passes on an approximate KV cache follow exact ones, while the model writes its own answers.

Another model's text would overstate the cost: a token that surprises a model changes the cached states most.
"""

from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from itertools import islice

from torch import Tensor

from lfm2_diffusion.backends.backend import Backend
from lfm2_diffusion.backends.passes import Pass
from lfm2_diffusion.decoding.plan import Plan
from lfm2_diffusion.decoding.sequence import DecodeState
from lfm2_diffusion.errors import RequestError
from lfm2_diffusion.quantization.comparison import compare, logits_of, sum_up
from lfm2_diffusion.quantization.fidelity import CACHE_LEEWAY, Agreement
from lfm2_diffusion.quantization.samples import read_chats
from lfm2_diffusion.request.request import Request
from lfm2_diffusion.tasks.planner import Planner

SLOTS = 64  # of an answer
STRIDE = 5  # one pass in so many is compared
ROUND_PASSES, MOST_ROUNDS = 12, 3  # compared ones; a round is about two answers


def check_cache(planner: Planner, backend: Backend) -> Agreement | None:
    """None if no answer leans on the cache. A round is a small sample, so a close call gets more of them."""
    compared: list[Tensor] = []
    with closing(_cached_passes(planner, backend)) as passes:
        chosen = islice(passes, 0, None, STRIDE)
        for _ in range(MOST_ROUNDS):
            compared += [_compare(backend, *one) for one in islice(chosen, ROUND_PASSES)]
            if not (agreement := sum_up(compared)) or _is_clear(agreement):
                break
    return agreement


def _is_clear(agreement: Agreement) -> bool:
    return agreement.is_harmed(2 * CACHE_LEEWAY) or not agreement.is_harmed(CACHE_LEEWAY / 2)


def _compare(backend: Backend, cache: object, pass_: Pass, text: list[int]) -> Tensor:
    exact = Pass(text, 0, [len(text)] * len(text), [pass_.start + row for row in pass_.outputs])
    empty = backend.new_cache(len(text))
    expected = logits_of(backend, empty, exact)
    backend.drop_cache(empty)
    return compare(expected, logits_of(backend, cache, pass_))


def _cached_passes(planner: Planner, backend: Backend) -> Generator[tuple[object, Pass, list[int]], None, None]:
    """Answers the held-out chats. Gives each pass after an answer's first, just before it runs: refreshes count too."""
    scheme, denoiser = planner.config.scheme, planner.config.scheme.denoiser
    assert denoiser
    for plan in _plans(planner):
        state, cache = DecodeState(scheme, planner.tokenizer, backend.traits, plan), backend.new_cache(plan.positions)
        try:
            while pass_ := state.waiting:
                state.record(*backend.run([(cache, pass_)]))
                if state.waiting:
                    yield cache, state.waiting, denoiser.ids_of(state.canvas.sequence())
        finally:
            backend.drop_cache(cache)


def _plans(planner: Planner) -> Generator[Plan, None, None]:
    """Whatever the settings ask of visitors. A chat that this model's template or context refuses is left out."""
    unlimited = replace(
        planner, max_prompt_tokens=planner.config.max_model_len, max_model_len=planner.config.max_model_len
    )
    for chat in read_chats().held_out:
        request = Request(messages=tuple(chat.messages), max_tokens=SLOTS, mode="diffusion", cache="block")
        try:
            yield unlimited.plan(request)
        except RequestError:
            continue
