"""The one trained model at hand. These tests download it (0.7 GB) on their first run."""

from dataclasses import replace

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.accuracy.denoising import watch
from benchmarks.accuracy.judge import doubled_words, judge
from benchmarks.accuracy.whole_answers import loops
from benchmarks.prompts import open_questions
from lfm2_diffusion import Request
from lfm2_diffusion.engine.loading import Loader
from lfm2_diffusion.quantization.calibration import full_check
from lfm2_diffusion.quantization.samples import read_chats
from lfm2_diffusion.request.prompt import Raw
from lfm2_diffusion.settings import Settings
from tests.checkpoints import read
from tests.passes import both_ways, causal, float_backend, run

PROMPTS = ("What is a leap year?", "Explain what DNA is.", "Why do cats purr?", "Tell me a story.")


@pytest.fixture(scope="module")
def checkpoint():
    return read("smol")


@pytest.fixture(scope="module")
def engine(checkpoint):
    return Loader(Settings.read({"threads": 2}), lambda _: None).engine(checkpoint)


def last_frame(engine, **fields):
    *_, frame = engine.generate(Request(**fields))
    return frame


def test_prompt_and_logits_match_transformers_and_peft(checkpoint):
    folder = checkpoint.files[0].parent
    chat = [
        {"role": "system", "content": "Answer the question directly and concisely."},
        {"role": "user", "content": "Why is the sky blue? 🦊"},
    ]
    prompt = AutoTokenizer.from_pretrained(folder).apply_chat_template(chat, add_generation_prompt=True).input_ids
    assert checkpoint.chat.encode([("user", chat[1]["content"])], {}) == prompt

    block = [504, 16, 16, 4461, 16, 16, 16, 16]
    found = run(float_backend(checkpoint), causal(prompt), both_ways(block, len(prompt), adapter=True))
    model = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), checkpoint.source.conversion
    )
    with torch.no_grad():
        with model.disable_adapter():
            prefix = model(torch.tensor([prompt]))
        sees_all = torch.zeros(1, 1, len(block), len(prompt) + len(block))
        denoised = model(torch.tensor([block]), attention_mask=sees_all, cache=prefix.cache)
    torch.testing.assert_close(found, torch.cat([prefix.logits[0], denoised.logits[0]]), atol=1e-3, rtol=0)


def test_int8_follows_float32(checkpoint, engine):
    fidelity = full_check(checkpoint, engine.backend, lambda _: None)
    assert fidelity.causal.positions >= 2000
    assert fidelity.causal.same_top_token >= 0.975
    assert fidelity.causal.mean_kl <= 0.003
    assert fidelity.denoising.same_when_sure >= 0.975
    assert engine.fidelity.warning is None


def test_int8_follows_float32_from_the_first_token_of_a_raw_text(checkpoint, engine):
    """That token's activations are thousands of times the usual, and the last layer cancels them."""
    openings = [causal(checkpoint.tokenizer.encode(word)[:1]) for word in ("The", "A", "Water", "def", "Paris", "1")]
    exact, rounded = (run(backend, *openings) for backend in (float_backend(checkpoint), engine.backend))
    allowed = rounded[0].isfinite()
    expected, found = (logits[:, allowed].log_softmax(-1) for logits in (exact, rounded))
    assert (expected.exp() * (expected - found)).sum(-1).mean() < 0.02


def test_speculation_writes_the_tokens_of_ar(engine):
    saved = 0
    for chat in read_chats().held_out[:20]:
        plain, drafted = (
            last_frame(engine, messages=chat.messages, max_tokens=20, mode=mode) for mode in ("ar", "speculative")
        )
        assert drafted.ids == plain.ids
        saved += plain.step - drafted.step
    assert saved > 0


def short_answers(engine, length=48, **fields):
    return [*engine.answer_all(Request(prompt=prompt, max_tokens=length, **fields) for prompt in PROMPTS)]


def slips(engine, length=48, **fields):
    answers = zip(PROMPTS, short_answers(engine, length, **fields), strict=True)
    return sum(
        judge(engine.backend, engine.plan(Request(prompt=one)).prompt.ids, ids_of(last))[1] for one, last in answers
    )


def ids_of(last):
    """With the end, if it came."""
    return [token for token in last.ids[: last.completion_tokens + 1] if token is not None]


@pytest.mark.parametrize(("ridge_rows", "tokens_a_pass"), [(7, 1.4), (17, 1.7)], ids=["as_on_avx2", "as_with_vnni"])
def test_speculation_takes_fewer_passes(engine, monkeypatch, ridge_rows, tokens_a_pass):
    """Drafts are sized by the kernel's cost of a row, and by the load: so these run one at a time, at a given cost."""
    monkeypatch.setattr(engine.backend, "traits", replace(engine.backend.traits, ridge_rows=ridge_rows))
    engine = replace(engine)  # a new batcher, which reads the traits
    answers = [engine.answer(Request(prompt=prompt, max_tokens=48, mode="speculative")) for prompt in PROMPTS]
    assert sum(len(ids_of(one)) for one in answers) > tokens_a_pass * sum(one.step for one in answers)


def test_diffusion_is_clean_and_out_of_order(engine):
    """On a dozen answers, so that another CPU's rounding does not decide it."""
    prompts = open_questions()[:12]
    watched = [watch(engine.generate(Request(prompt=prompt, max_tokens=48))) for prompt in prompts]
    for prompt, one in zip(prompts, watched, strict=True):
        assert judge(engine.backend, engine.plan(Request(prompt=prompt)).prompt.ids, one["ids"])[1] == 0
        assert doubled_words(one["text"]) == 0
    total = {name: sum(one[name] for one in watched) for name in ("passes", "ahead", "tokens", "early")}
    assert total["ahead"] > total["passes"] / 3 and total["early"] > total["tokens"] / 8


@pytest.mark.parametrize("fields", [{"order": "random", "seed": 0}, {"steps": 6}], ids=["any_order", "few_steps"])
def test_bolder_denoising_has_no_slip_either(engine, fields):
    assert slips(engine, 24, **fields) == 0


def test_the_judge_finds_a_planted_slip_and_no_other(engine):
    request = Request(prompt=PROMPTS[0], mode="ar", max_tokens=12)
    prompt, clean = engine.plan(request).prompt.ids, ids_of(engine.answer(request))
    assert judge(engine.backend, prompt, clean)[1] == 0
    assert judge(engine.backend, prompt, [*clean[:-1], engine.tokenizer.encode(" banana")[0]])[1] == 1


def test_a_right_prediction_is_accepted_in_a_few_passes(engine):
    ask = {"prompt": "Why do cats purr?", "mode": "speculative", "max_tokens": 48}
    plain = last_frame(engine, **ask)
    predicted = last_frame(engine, **ask, prediction=plain.text)
    assert (predicted.text, predicted.predicted_tokens) == (plain.text, plain.completion_tokens)
    assert predicted.step < plain.step / 3


def test_the_sky_is_blue_because_of_scattering(engine):
    assert "scatter" in last_frame(engine, prompt="Why is the sky blue?").text


def test_a_long_canvas_is_not_flooded_with_ends(engine):
    """The answer goes on past its first block, and the base model agrees with each token, its end included."""
    prompt = "How do I start running? Give a detailed plan for each of the first eight weeks."
    last = last_frame(engine, prompt=prompt, max_tokens=192, block_size=64)
    assert last.completion_tokens > 64 and "week" in last.text.lower()
    assert judge(engine.backend, engine.plan(Request(prompt=prompt)).prompt.ids, ids_of(last))[1] == 0


def test_a_gap_is_filled_to_suit_the_text_after_it(engine):
    frame = last_frame(
        engine, prompt="What is the capital of France?", canvas=["The", None, " of France is", None, "."]
    )
    assert frame.text == "The capital of France is Paris."


def test_gaps_find_their_length_and_read_what_follows(engine):
    assert last_frame(engine, template="___ wrote Hamlet.").gaps == ("William Shakespeare",)
    assert last_frame(engine, template="The city of ___ is the capital of Japan, and 2 + 2 = ___.").gaps == (
        "Tokyo",
        "4",
    )
    plan = engine.plan(Request(max_tokens=8), Raw("The city of", suffix=" is the capital of Japan."))
    assert [*engine.run(plan)][-1].text == " Tokyo"


def test_a_gap_may_lie_inside_a_word(engine):
    assert last_frame(engine, template="The cap___al of France is Paris.").gaps == ("it",)
    assert last_frame(engine, template="An el___ant has a long trunk.").gaps == ("eph",)


@pytest.mark.parametrize(
    ("prompt", "middle", "suffix"),
    [
        ("def add(a, b):\n    ", "result = a + b", "\n    return result\n"),
        ("def total(numbers):\n    s = 0\n    for n in numbers:\n", "        s += n\n", "    return s\n"),
        (
            "class Point:\n    def __init__(self, x, y):\n        self.x = x\n        se",
            "lf.y = y",
            "\n\n    def norm(self):\n",
        ),
        ("import ", "math", "\n\nprint(math.sqrt(2))\n"),
    ],
)
def test_a_line_of_code_leads_up_to_its_suffix(engine, prompt, middle, suffix):
    *_, last = engine.run(engine.plan(Request(), Raw(prompt, suffix=suffix)))
    assert (last.text, last.finish_reason) == (middle, "stop") and last.step < 30


def test_a_middle_that_needs_more_room_says_length(engine):
    prompt = Raw('def fib(n):\n    """The nth Fibonacci number, by a loop."""\n', suffix="\n\nprint(fib(10))\n")
    assert [*engine.run(engine.plan(Request(max_tokens=8), prompt))][-1].finish_reason == "length"


def test_a_form_is_filled_in_from_the_text(engine):
    properties = {"name": {"type": "string"}, "age": {"type": "integer"}}
    schema = {"type": "object", "properties": properties, "required": ["name", "age"], "additionalProperties": False}
    last = last_frame(engine, prompt="Maria Gomez, 34, is a nurse.", structured_outputs={"json": schema})
    assert last.text == '{"name": "Maria Gomez", "age": 34}' and last.step < last.completion_tokens / 2


def test_texts_get_their_labels(engine):
    texts = {"I was charged twice.": "billing", "I cannot connect to the wifi.": "technical support"}
    results = engine.classify("Which team should handle this ticket?", [*texts.values(), "shipping"], list(texts))
    assert [result["label"] for result in results] == list(texts.values())


@pytest.mark.parametrize("mode", ["diffusion", "speculative"])
def test_answers_that_would_loop_end_by_themselves(engine, mode):
    asked = ("Write a poem about the sea.", "Give me ideas for a birthday party.", "Write a rap about broccoli.")
    asked += ("Plan a three-day trip to Rome.", "Write a love poem.", "Write a short play with two characters.")
    greedy = engine.answer_all(Request(prompt=one, mode=mode, temperature=0, max_tokens=320) for one in asked)
    looping = [
        one for one, last in zip(asked, greedy, strict=True) if last.finish_reason == "length" and loops(last.text)
    ]
    guarded = engine.answer_all(Request(prompt=one, mode=mode) for one in looping[:2])
    assert {last.finish_reason for last in guarded} == {"stop"}
