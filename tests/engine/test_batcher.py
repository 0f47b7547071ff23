"""`step()` and the pool, driven by hand on small networks."""

from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lfm2_diffusion import LoadError, Request, load
from lfm2_diffusion.backends.int8.kernels import usable_kernels
from lfm2_diffusion.engine import batcher as module
from lfm2_diffusion.request.prompt import Raw
from lfm2_diffusion.tasks.dispatch import lay_out_request
from lfm2_diffusion.tasks.read import ReadRequest

pytestmark = pytest.mark.skipif(usable_kernels() == ["torch"], reason="only the native kernels keep every bit")

TEXT = tuple(300 + at * 7 % 500 for at in range(1500))


class Noting:
    """A backend that keeps the passes of each batch."""

    def __init__(self, backend):
        self.backend, self.batches = backend, []

    def __getattr__(self, name):
        return getattr(self.backend, name)

    def run(self, batch):
        self.batches.append([pass_ for _, pass_ in batch])
        return self.backend.run(batch)


def fresh(engine, **changes):
    return replace(engine, backend=Noting(getattr(engine.backend, "backend", engine.backend)), **changes)


def plan_of(engine, prompt, lay_out=lay_out_request, spans=(), **fields):
    return engine.plan(
        Request(**{"max_tokens": 12, "seed": 1} | fields), Raw(prompt, bidirectional_spans=spans), lay_out
    )


def write(engine, *plans, gaps=()):
    """The last frame of each plan, or its error. Each opens `gaps[i]` steps after the last, or when there is room."""
    batcher, answers, last = engine.batcher, [], {}

    def step():
        last.update(batcher.step())
        assert batcher.kv_cache.bytes <= batcher.kv_cache.limit_bytes or len(batcher.sequences) == 1

    for index, plan in enumerate(plans):
        for _ in range(gaps[index] if gaps else 0):
            step()
        while not (answer := batcher.open(plan)):
            step()
        answers.append(answer)
    while batcher.sequences:
        step()
    return [last[answer] for answer in answers]


def alone(engine, plan):
    return write(fresh(engine), plan)[0]


def content(frame):
    return frame.text, frame.ids, frame.samples


ASKS = st.tuples(
    st.sampled_from([1, 30, 64, 65, 300]),  # tokens of the common text
    st.lists(st.integers(400, 402), max_size=2),  # and of its own
    st.sampled_from(["diffusion", "ar", "speculative", "gap", "read", "spans"]),
    st.sampled_from([0, 0.9]),
    st.integers(0, 6),  # steps before it arrives
)


@settings(max_examples=40)
@given(st.lists(ASKS, min_size=2, max_size=7), st.sampled_from([1, 1, 0]), st.sampled_from([200, 900, 10_000]))
def test_an_answer_is_the_same_in_any_batch(toy_engine, causal_engine, asks, causal, pool_positions):
    engine = causal_engine if causal else toy_engine
    plans = []
    for seed, (common, own, kind, temperature, _) in enumerate(asks):
        fields = {"temperature": temperature, "seed": seed, "details": True}
        fields |= {"mode": kind} if kind in engine.config.scheme.modes else {}
        fields |= {"canvas": [None, 450, None, None, 451]} if kind == "gap" else {}
        fields |= {"lay_out": ReadRequest(read_only=True, max_steps=2).lay_out} if kind == "read" else {}
        fields |= (
            {"lay_out": ReadRequest().lay_out, "spans": ((max(common - 256, 0), common),)} if kind == "spans" else {}
        )
        plans.append(plan_of(engine, (*TEXT[:common], *own), **fields))
    crowded = fresh(engine, max_answers=4, pool_bytes=pool_positions * engine.backend.traits.bytes_per_position)
    together = write(crowded, *plans, gaps=[gap for *_, gap in asks])
    assert list(map(content, together)) == [content(alone(engine, plan)) for plan in plans]


def test_open_answers_share_each_run_of_the_network(toy_engine, causal_engine):
    for engine, mode in ((fresh(causal_engine), "ar"), (fresh(toy_engine), "diffusion")):
        frames = write(engine, *(plan_of(engine, (500 + index,), mode=mode, max_tokens=6) for index in range(8)))
        assert len(engine.backend.batches[0]) == 8
        assert len(engine.backend.batches) < sum(frame.step for frame in frames) / 3


def test_a_long_prompt_is_read_in_pieces_between_the_tokens_of_a_short_answer(causal_engine):
    engine = fresh(causal_engine)
    long, short = plan_of(engine, TEXT, mode="ar"), plan_of(engine, (900, 901), mode="ar")
    frames = write(engine, long, short, gaps=[0, 2])
    before, beside = engine.backend.batches[:2], engine.backend.batches[2 : 2 + frames[1].step]
    share = module.SHARE * engine.backend.traits.ridge_rows
    assert all(share < len(pass_.ids) <= module.LONE_ROWS for [pass_] in before)
    assert all(len(batch) == 2 and max(len(pass_.ids) for pass_ in batch) <= share for batch in beside)
    assert frames[0].step == alone(engine, long).step


def test_a_short_answer_is_written_between_two_passes_that_cannot_be_cut(toy_engine):
    engine = fresh(toy_engine)
    long = plan_of(engine, TEXT, cache="none", threshold=1, canvas=[*[None] * 5, 450])
    _, short = write(engine, long, engine.plan(Request(prompt="Where is Rome?")), gaps=[0, 1])
    large = [index for index, batch in enumerate(engine.backend.batches) if len(batch[0].ids) > len(TEXT)]
    assert short.text == "Rome is in Italy."
    assert large[:2] == [0, short.step + 1]


def test_a_large_pass_is_not_put_off_for_ever(toy_engine):
    engine = fresh(toy_engine)
    batcher, large = engine.batcher, engine.batcher.open(plan_of(engine, TEXT))
    for _ in range(len(TEXT)):
        while batcher.open(plan_of(engine, (500,))):
            pass
        if any(answer is large for answer, _ in batcher.step()):
            return
    pytest.fail("It never ran.")


@pytest.mark.parametrize("length", [40, 700])
@pytest.mark.parametrize("mode", ["ar", "speculative", "diffusion"])
def test_a_chats_next_turn_reuses_it_after_other_chats_and_keeps_its_bits(causal_engine, length, mode):
    engine = fresh(causal_engine)
    [first] = write(engine, plan_of(engine, TEXT[:length], mode=mode))
    write(engine, *(plan_of(engine, (*TEXT[:11], 900 + other, *TEXT[:length]), mode=mode) for other in range(5)))
    second = plan_of(engine, (*TEXT[:length], *first.ids, *TEXT[:80]), mode=mode)
    engine.backend.batches.clear()
    [frame] = write(engine, second)
    assert first.cached_tokens == 0
    assert frame.cached_tokens == engine.backend.batches[0][0].start >= length
    assert content(frame) == content(alone(engine, second))


def test_turns_of_one_chat_do_not_pile_up_in_the_pool(causal_engine):
    engine = fresh(causal_engine)
    for length in range(50, 500, 50):
        write(engine, last := plan_of(engine, TEXT[:length], mode="ar"))
    assert engine.batcher.kv_cache.bytes < 2 * last.positions * engine.backend.traits.bytes_per_position


@pytest.mark.parametrize(
    "ask",
    [
        lambda engine, text: engine.classify("Where?", ["north", "south"], [text]),
        lambda engine, text: engine.extract(["city"], [text]),
    ],
    ids=["labels", "fields"],
)
def test_texts_of_one_question_neither_pile_up_nor_push_a_chat_out(causal_engine, ask):
    engine = fresh(causal_engine)
    write(engine, chat := plan_of(engine, TEXT[:50], mode="ar"))
    first = ask(engine, "Rome is 1")
    held = engine.batcher.kv_cache.bytes
    for number in range(2, 9):
        ask(engine, f"Oslo is {number}")
    assert engine.batcher.kv_cache.bytes < 2 * held
    assert ask(engine, "Rome is 1") == first and write(engine, chat)[0].cached_tokens == 49


def test_a_prefill_has_no_tiny_chunk(causal_engine):
    for length in range(100, 256, 7):
        engine = fresh(causal_engine)
        write(engine, plan_of(engine, TEXT[:length], mode="ar", max_tokens=1))
        sizes = [len(pass_.ids) for [pass_] in engine.backend.batches]
        assert sum(sizes) == length and min(sizes) >= 16


def test_only_the_same_salt_shares_a_prefix(causal_engine):
    engine = fresh(causal_engine)
    plans = [plan_of(engine, TEXT[:50], mode="ar", cache_salt=salt) for salt in ("a", "b", "", "a")]
    assert [write(engine, plan)[0].cached_tokens for plan in plans] == [0, 0, 0, 49]
    assert [frame.cached_tokens for frame in write(fresh(engine), *plans)] == [0, 0, 0, 49]


def test_choices_that_arrive_together_read_their_prompt_once(causal_engine):
    engine = fresh(causal_engine)
    frames = write(engine, *(plan_of(engine, TEXT[:600], mode="ar", temperature=1, seed=seed) for seed in range(4)))
    assert [frame.cached_tokens for frame in frames] == [0, 599, 599, 599]
    assert sum(len(pass_.ids) for batch in engine.backend.batches for pass_ in batch) == 599 + 4 * 12
    assert max(map(len, engine.backend.batches)) == 4


def test_an_answer_goes_on_when_the_one_that_read_for_it_leaves(causal_engine):
    engine = fresh(causal_engine)
    plan = plan_of(engine, TEXT[:600], mode="ar")
    leader = engine.batcher.open(plan)
    engine.batcher.step()
    follower = engine.batcher.open(plan)
    engine.batcher.step()
    leader.abandoned = True
    frames = [frame for _ in range(80) for answer, frame in engine.batcher.step() if answer is follower]
    assert content(frames[-1]) == content(alone(engine, plan))
    assert frames[-1].cached_tokens == leader.num_computed_tokens


def test_a_backend_whose_bits_depend_on_the_split_reuses_only_whole_passes(causal_folder):
    engine = load(causal_folder, backend="float", threads=1)
    plans = [plan_of(engine, TEXT[:length], mode="ar") for length in (300, 600, 600, 520)]
    frames = [write(engine, plan)[0] for plan in plans]
    assert [frame.cached_tokens for frame in frames] == [0, 256, 512, 512]
    assert list(map(content, frames)) == [content(alone(engine, plan)) for plan in plans]


def test_the_pool_forgets_what_was_unused_longest(causal_engine):
    engine = fresh(causal_engine, pool_bytes=3 * 64 * causal_engine.backend.traits.bytes_per_position)
    plans = [plan_of(engine, (first, *TEXT[:30]), mode="ar") for first in (1, 2, 3, 1, 4, 1, 2)]
    assert [write(engine, plan)[0].cached_tokens for plan in plans] == [0, 0, 0, 30, 0, 30, 0]


def test_an_answer_larger_than_the_default_pool_runs_alone_and_is_not_kept(causal_engine):
    engine = fresh(causal_engine, pool_bytes=128 * causal_engine.backend.traits.bytes_per_position)
    small, large = plan_of(engine, (900,), mode="ar"), plan_of(engine, TEXT[:200], mode="ar")
    assert all(frame.finish_reason for frame in write(engine, small, large))
    assert {len(batch) for batch in engine.backend.batches} == {1}
    assert engine.batcher.kv_cache.bytes == 0


def test_a_lone_answer_drafts_widely_and_a_crowd_hardly_at_all(causal_engine):
    def usual_rows(answers):
        engine = fresh(causal_engine, max_answers=answers)
        engine.backend.traits = replace(engine.backend.traits, ridge_rows=14)
        engine = replace(engine)  # a new batcher, which reads the traits
        fields = {"mode": "speculative", "max_tokens": 24, "logit_bias": {450: 100}}  # so that every draft is right
        plans = [plan_of(engine, (500 + answer,), temperature=0, **fields) for answer in range(answers)]
        assert {frame.ids for frame in write(engine, *plans)} == {(450,) * 24}
        return len(engine.backend.batches[2][0].ids)

    assert usual_rows(1) > usual_rows(4) > usual_rows(32)


def test_a_limit_that_was_set_refuses_what_could_never_fit(causal_folder, monkeypatch):
    monkeypatch.setenv("LFM2_POOL_MEGABYTES", "1")
    engine = load(causal_folder, threads=1)
    with pytest.raises(ValueError, match=f"the limit is {engine.planner.max_model_len}"):
        plan_of(engine, TEXT)
    largest = plan_of(engine, TEXT[: engine.planner.max_model_len - 12])
    assert write(engine, largest)[0].finish_reason
    assert 0.7 * 2**20 < engine.batcher.kv_cache.bytes <= 2**20

    monkeypatch.setattr("lfm2_diffusion.engine.loading.SHORT_PROMPT_TOKENS", 2000)
    with pytest.raises(LoadError, match="set LFM2_POOL_MEGABYTES to 3 or more"):
        load(causal_folder, threads=1)


def test_a_fault_in_one_pass_ends_that_answer_alone(causal_engine):
    engine = fresh(causal_engine)
    sound = [plan_of(engine, (token,), mode="ar") for token in (500, 501)]
    before, broken, after = write(
        engine, sound[0], replace(sound[0], prompt=replace(sound[0].prompt, ids=(10**6,))), sound[1]
    )
    assert "outside the embedding table" in str(broken)
    assert [content(before), content(after)] == [content(alone(engine, plan)) for plan in sound]


def test_more_generators_than_places_can_be_read_in_turn(causal_engine):
    engine = fresh(causal_engine, max_answers=2)
    requests = [Request(prompt=f"{number}", mode="ar", max_tokens=6) for number in range(5)]
    for frames in zip(*zip(*map(engine.generate, requests), strict=True), strict=True):
        assert all(after.step == before.step + 1 for before, after in pairwise(frames)) and frames[-1].finish_reason


def test_closing_a_generator_stops_its_work(causal_engine):
    engine = fresh(causal_engine)
    frames = engine.generate(Request(prompt="Left", mode="ar"))
    next(frames), next(frames)
    frames.close()
    assert [*engine.generate("Kept")][-1].finish_reason
    assert {len(batch) for batch in engine.backend.batches} == {1}


def test_after_ctrl_c_inside_a_step_the_engine_still_answers(causal_engine, monkeypatch):
    engine, request = fresh(causal_engine), Request(prompt="Hi", mode="ar")

    def interrupted(batch):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(engine.backend, "run", interrupted)
        list(engine.generate(request))
    assert content([*engine.generate(request)][-1]) == content([*fresh(causal_engine).generate(request)][-1])


def roomy(engine, count):
    """Answers that use 300 slots of their room."""
    config = replace(engine.config, open_ended_tokens=300)
    planner = replace(engine.planner, config=config)
    return [
        planner.plan(Request(ignore_eos=True, seed=at, temperature=1), Raw(TEXT[at : at + 20])) for at in range(count)
    ]


@pytest.mark.parametrize("name", ["toy_engine", "causal_engine"])
def test_a_cache_that_grows_changes_no_bit(request, name):
    engine = request.getfixturevalue(name)
    [plan] = roomy(engine, 1)
    grown, reserved = (alone(engine, one) for one in (plan, replace(plan, room=0)))
    assert plan.room > 200 and grown.completion_tokens == 300 and grown.samples == reserved.samples


def test_room_takes_no_place_from_others_and_a_full_pool_ends_every_answer(causal_engine):
    plans, position = roomy(causal_engine, 8), causal_engine.backend.traits.bytes_per_position
    batcher = fresh(causal_engine, pool_bytes=8 * 128 * position).batcher
    sequences, last = [batcher.open(plan) for plan in plans], {}
    assert all(sequences)
    while batcher.sequences:
        last.update(batcher.step())
        assert batcher.kv_cache.bytes <= (8 * 128 + 256) * position  # one answer's growth more
    assert [last[one].ids for one in sequences] == [alone(causal_engine, plan).ids for plan in plans]
