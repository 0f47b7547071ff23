"""The trained bidirectional model, which takes the default model's path. These tests download it (1.6 GB) once."""

import json

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForMaskedLM, AutoTokenizer

from benchmarks.accuracy.bidirectional import answer
from benchmarks.prompts import open_questions
from lfm2_diffusion import Request, load
from lfm2_diffusion.engine.proof import trials
from lfm2_diffusion.quantization.calibration import full_check
from tests.checkpoints import read
from tests.passes import both_ways, float_backend, run
from tests.serving import serve
from tests.web.raw import user


@pytest.fixture(scope="module")
def engine():
    return load("bert", threads=2)


@pytest.fixture(scope="module")
def server():
    with serve(model="bert", threads=2) as server:
        yield server


def test_prompt_and_logits_match_transformers_and_peft_past_the_window():
    checkpoint, asked = read("bert"), "Tell me about the sea. " * 22 + "🦊"
    folder, prompt = checkpoint.source.folder, checkpoint.chat.encode([("user", asked)], {})
    assert (
        prompt == AutoTokenizer.from_pretrained(folder).encode(f"[Question]\n{asked}\n[/Question]\n\n[Answer]\n")[:-1]
    )
    ids = prompt + [checkpoint.config.blank_id] * 16
    with torch.no_grad():
        model = PeftModel.from_pretrained(AutoModelForMaskedLM.from_pretrained(folder), checkpoint.source.conversion)
        expected = model(torch.tensor([ids])).logits[0]
    torch.testing.assert_close(run(float_backend(checkpoint), both_ways(ids)), expected, atol=5e-3, rtol=0)


def test_its_approximate_cache_is_on(engine):
    assert engine.config.cache == "block"


def test_the_id_of_its_base_means_the_encoder_without_our_adapter():
    plain = read("answerdotai/ModernBERT-large")
    assert plain.weights.lora is None and not plain.config.chats


def test_int8_follows_float32(engine):
    fidelity = full_check(read("bert"), engine.backend, lambda _: None).denoising
    assert engine.backend_name == "int8" and fidelity.mean_kl <= 0.003 and fidelity.same_when_sure >= 0.975


def test_it_answers_most_of_the_questions_that_the_default_model_is_asked(engine):
    assert sum(trial.right for trial in trials(engine)) >= 3


def test_default_answers_are_whole_clean_and_out_of_order(engine):
    """On a dozen answers, so that another CPU's rounding does not decide it."""
    answers = [answer(engine, {}, prompt) for prompt in open_questions()[:12]]
    total = {name: sum(one[name] for one in answers) for name in ("whole", "clean", "ahead", "passes")}
    assert total["whole"] >= 11 and total["clean"] >= 11 and total["ahead"] > total["passes"] / 3


@pytest.mark.parametrize("fields", [{}, {"max_tokens": 32, "steps": 16}, {"order": "random", "seed": 0}])
def test_no_frame_shows_a_piece_of_the_end_marker(engine, fields):
    pieces = set(engine.tokenizer.encode("[/Answer]"))
    frames = list(engine.generate(Request(prompt="What is the capital of France?", **fields)))
    assert any(pieces.intersection(frame.ids) for frame in frames[:-1])
    shown = "".join(text for frame in frames for text in (*frame.tokens, *frame.guesses) if text)
    assert "Paris" in shown and not any(piece in shown for piece in ("[/", "Answer", "]"))


def test_gaps_labels_and_fields(server):
    assert server.generate(template="The capital of Italy is ___.")[-1]["text"] == "The capital of Italy is Rome."
    texts = ["The striker scored twice in the final.", "Simmer the onions in butter, and add salt."]
    body = {"question": "What is the topic?", "labels": ["sports", "cooking"], "texts": texts}
    assert [one["label"] for one in server.post("/api/classify", body).json()["results"]] == ["sports", "cooking"]
    body = {"texts": ["My name is Maria Gomez, and I live in Lisbon."], "fields": ["city"]}
    assert server.post("/api/extract", body).json()["results"][0]["values"] == {"city": "Lisbon"}


def test_yes_and_no_follow_the_text(engine):
    """On a dozen answers, half of them yes."""
    texts = {
        "ask about the weather": ["Will it rain in Oslo tomorrow?", "What is the forecast for Lima this weekend?"],
        "ask to play music": ["Play some jazz by Miles Davis.", "I want to hear the new album by Adele."],
        "ask to book a restaurant": ["Book a table for two at a sushi place.", "Reserve us a bistro for dinner."],
    }
    right = []
    for (does, own), others in zip(texts.items(), [*texts.values()][1:] + [*texts.values()][:1], strict=True):
        results = engine.classify(f"Does the writer {does}?", ["yes", "no"], own + others)
        right += [one["label"] == true for one, true in zip(results, ["yes", "yes", "no", "no"], strict=True)]
    assert sum(right) >= 9


def test_the_openai_client_gets_a_later_turn_and_json(server, client_of):
    def reply(messages, **fields):
        return (
            client_of(server).chat.completions.create(model="", messages=messages, **fields).choices[0].message.content
        )

    earlier = [*user("What is the capital of France?"), {"role": "assistant", "content": "It is Paris."}]
    assert "Rome" in reply([*earlier, *user("And of Italy?")])
    schema = {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
        "additionalProperties": False,
    }
    form = {"type": "json_schema", "json_schema": {"name": "place", "schema": schema}}
    assert "Paris" in json.loads(reply(earlier[:1], response_format=form, extra_body={"cache": "none"}))["city"]
    assert json.loads(reply(earlier[:1], response_format=form)).keys() == {"city"}
