"""The loop guard: what sets it off, what does not, and that every mode applies it alike."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lfm2_diffusion import Request
from lfm2_diffusion.decoding.loop_guard import LoopGuard, Source
from tests.decoding.scripted import play

SENTENCE = "The old dog walked slowly down the long road to town."
OTHER = "Nobody there had seen him since the winter, when the river froze."
DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
FUNCTION = (
    'def {0}(a, b):\n    """Takes two numbers of any size and gives back a single new one."""\n    return a {1} b\n\n'
)


def guards(answer, prompt="Tell me something."):
    """After each token, where a token is a word, a digit, a sign or an indent."""
    prompt_pieces, pieces = (re.findall(r'\n? {3,}|": ?| ?[A-Za-z]+|(?s:.)', text) for text in (prompt, answer))
    ids = {piece: token for token, piece in enumerate(dict.fromkeys(prompt_pieces + pieces))}
    guard = LoopGuard(Source.of(1.0, dict(enumerate(ids)), [ids[piece] for piece in prompt_pieces]))
    return [guard := guard.after(ids[piece]) for piece in pieces]


def penalty(guard):
    [bias] = guard.biases([()])
    return -min((change for _, change in bias), default=0)


@pytest.mark.parametrize(
    "answer",
    [
        f"{SENTENCE} {OTHER} {SENTENCE}",
        f"{SENTENCE}\n{SENTENCE.upper()}",
        "1. Go for a walk\n2. Read a book\n3. Go for a walk\n4.",
        "".join(f"Step {step}: Check the oven.\n" for step in (9, 10, 11)),
        "".join(f"{number}. Cake\n" for number in range(1, 12)),
        "- 1 cup of rice\n" * 2,
        "very " * 18,
        "[" + '"a", ' * 40,
    ],
)
def test_a_loop_sets_it_off(answer):
    assert penalty(guards(answer)[-1]) >= 1.5


@pytest.mark.parametrize(
    ("answer", "prompt"),
    [
        (f"{SENTENCE} {OTHER}", f"{SENTENCE} {OTHER}"),
        (
            f"{SENTENCE}\n{OTHER}\n{SENTENCE}\n" * 2,
            "Fix this:\n" + f"{SENTENCE}\n{OTHER}\n{SENTENCE}\n" * 2 + OTHER * 3,
        ),
        ("I will not talk in class. " * 5, "Write 'I will not talk in class.' five times."),
        (json.dumps({day: {"opens": "08:00", "closes": "17:00", "open": True} for day in DAYS}, indent=4), "Hours?"),
        ("".join(f"| {day} | yes | yes | no | no | yes | no | no | no |\n" for day in DAYS), "A table."),
        ("".join(f"{number}. {('Even', 'Odd')[number % 2]}\n" for number in range(1, 41)), "Which are odd or even?"),
        ("".join(f"The square of {number} is {number**2}.\n" for number in range(1, 30)), "List squares."),
        ("".join(map(FUNCTION.format, ("add", "subtract", "multiply"), "+-*")), "Write a calculator."),
        (f"Chorus:\n{SENTENCE}\n\nVerse 2:\n{OTHER}\n\nChorus:\n{SENTENCE}\n", "Write a song."),
    ],
)
def test_edits_data_code_and_refrains_do_not(answer, prompt):
    assert not any(map(penalty, guards(answer, prompt)))


def test_it_grows_with_the_loop_and_fades_after_it():
    loop, novel = (
        f"{SENTENCE} " * 4,
        " ".join(a + b for a in "abcdefghijklmnopqrstuvwxyz" for b in "zyxwvutsrqponmlkjih"),
    )
    twice, thrice, often, later = (penalty(guards(text)[-1]) for text in (loop[:108], loop[:162], loop, loop + novel))
    assert 0 == later < twice < thrice < often


def looping(engine):
    """A model that wants one sentence over and over, and would end if that were 4 nats less likely."""
    ids, end = engine.tokenizer.encode(f" {SENTENCE}"), engine.config.eos_token_ids[0]
    return len(ids), [{token: 20.0, end: 16.0} for token in ids * 12]


@pytest.mark.parametrize("mode", ["ar", "speculative", "diffusion", "bidirectional"])
def test_a_loop_ends_unless_the_caller_asks_for_greedy_text(toy_engine, causal_engine, mode):
    engine, fields = (toy_engine, {}) if mode == "bidirectional" else (causal_engine, {"mode": mode})
    length, script = looping(engine)

    def written(**more):
        return play(engine, script, **fields, **more)[0][-1].completion_tokens

    assert length + 8 <= written() == written(temperature=0, loop_penalty=1) < 4 * length
    assert written(temperature=0) == written(loop_penalty=0) == 12 * length


@settings(max_examples=12)
@given(st.integers(0, 99), st.sampled_from([0.0, 0.5]))
def test_speculation_writes_the_text_of_ar_while_the_guard_is_at_work(causal_engine, seed, temperature):
    fields = {"prompt": "Hi", "max_tokens": 160, "seed": seed, "temperature": temperature, "ignore_eos": True}
    fields |= {"logit_bias": {causal_engine.tokenizer.encode(" the")[0]: 9}}
    free, plain = (causal_engine.answer(Request(**fields, mode="ar", loop_penalty=one)) for one in (0, 1))
    assert free.ids != plain.ids
    for prediction in (free.text, plain.text):
        drafted = causal_engine.answer(Request(**fields, mode="speculative", loop_penalty=1, prediction=prediction))
        assert (drafted.ids, drafted.confidence) == (plain.ids, plain.confidence)


def test_a_list_that_loops_under_new_numbers_ends_at_the_models_marker(toy_engine):
    """Each line starts with a token that the answer has not used, which the model likes 3 nats more than its marker."""
    encode, fresh = toy_engine.tokenizer.encode, iter(range(300, 400))
    line, marker = encode(f" {SENTENCE}\n"), encode("[/Answer]")
    starts = [{next(fresh): 20.0, marker[0]: 17.0} for _ in range(10)]
    script = [slot for start in starts for slot in (start, *({token: 60.0} for token in line))]
    guarded, free = (play(toy_engine, script, loop_penalty=one)[0] for one in (1, 0))
    assert any(marker[0] in frame.ids for frame in guarded) and not any(marker[0] in frame.ids for frame in free)
