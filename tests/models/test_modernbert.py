"""The family on random weights, and an encoder that has no chat format on the real ModernBERT-base (0.6 GB)."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForMaskedLM, AutoTokenizer

from lfm2_diffusion import Request, load
from lfm2_diffusion.backends.passes import Pass
from lfm2_diffusion.engine.proof import trials
from lfm2_diffusion.errors import LoadError
from lfm2_diffusion.models import modernbert
from lfm2_diffusion.models.tagged_chat import TEMPLATE
from tests.checkpoints import edit_config, read
from tests.encoder_checkpoint import WINDOW
from tests.passes import both_ways, float_backend, run, some_ids
from tests.serving import serve
from tests.web.raw import user

BASE = "answerdotai/ModernBERT-base"
IDS = some_ids(4 * WINDOW + 7)


@torch.no_grad()
def expected_logits(folder, ids):
    """From float64: in float32, the real model's own rounding would take up half of the tolerance."""
    return AutoModelForMaskedLM.from_pretrained(folder, dtype=torch.float64)(torch.tensor([ids])).logits[0].float()


@pytest.fixture
def copy(encoder_folder, tmp_path):
    return shutil.copytree(encoder_folder, tmp_path / "copy")


@pytest.fixture(scope="module")
def server():
    with serve(model=BASE, threads=2) as server:
        yield server


@pytest.mark.parametrize("length", [WINDOW + 1, WINDOW + 2, len(IDS)])
def test_logits_match_transformers_within_and_past_the_window(encoder_folder, length):
    found = run(float_backend(read(encoder_folder)), both_ways(IDS[:length]))
    torch.testing.assert_close(found, expected_logits(encoder_folder, IDS[:length]), atol=1e-4, rtol=0)


def test_the_match_is_close_enough_to_show_a_window_that_is_one_too_wide(encoder_folder, copy):
    edit_config(copy, local_attention=2 * WINDOW + 2)
    assert (run(float_backend(read(copy)), both_ways(IDS)) - expected_logits(encoder_folder, IDS)).abs().max() > 0.01


def test_a_block_on_a_fresh_cache_equals_the_whole_pass(encoder_folder):
    block = Pass(IDS[15:31], 15, [len(IDS)] * 16, range(16))
    logits = run(float_backend(read(encoder_folder)), both_ways(IDS), block)
    torch.testing.assert_close(logits[len(IDS) :], logits[15:31], atol=1e-4, rtol=0)


def test_the_released_spelling_of_a_config_gives_the_same_network(encoder_folder):
    new = json.loads((encoder_folder / "config.json").read_text())
    old = {key: value for key, value in new.items() if key not in ("layer_types", "rope_parameters")}
    first, second = (modernbert.network(modernbert.ModernBertConfig.model_validate(config)) for config in (new, old))
    assert first.rotaries == second.rotaries and first.rotaries[0] != first.rotaries[1]
    assert [[mixer.window for mixer in one.mixers] for one in (first, second)] == [[0, WINDOW, WINDOW, 0]] * 2


@pytest.mark.parametrize("change", [{"hidden_activation": "silu"}, {"attention_bias": True}, {"norm_bias": True}])
def test_arithmetic_that_we_lack_is_refused_by_name(copy, change):
    edit_config(copy, **change)
    with pytest.raises(LoadError, match=next(iter(change))):
        read(copy)


def test_a_checkpoint_with_a_template_chats(copy):
    assert not read(copy).config.chats
    (copy / "chat_template.jinja").write_text(TEMPLATE)
    engine = load(copy, threads=1)
    assert engine.config.end_markers[0] == "[/Answer]"
    assert engine.tokenizer.decode(engine.plan(Request(prompt="Hi")).prompt.ids[1:]).startswith("[Question]\nHi\n")
    assert engine.answer(Request(prompt="Hi", max_tokens=8)).finish_reason


def test_without_a_chat_format_a_text_is_shown_as_in_pre_training(encoder_folder):
    plan = load(encoder_folder, threads=1).plan(Request(canvas=["The sky is", None, "."]))
    tokenizer = AutoTokenizer.from_pretrained(encoder_folder)
    shown = [tokenizer.mask_token_id if token is None else token for token in plan.canvas]
    assert [*plan.prompt.ids, *shown, *plan.prompt.tail_ids] == tokenizer.encode("The sky is[MASK].")


def test_the_real_weights_match_transformers_and_know_simple_things():
    checkpoint = read(BASE)
    ids = AutoTokenizer.from_pretrained(BASE).encode("The capital of France is [MASK]. It lies on the Seine. " * 12)
    assert len(ids) > 2 * 64 + 1
    torch.testing.assert_close(
        run(float_backend(checkpoint), both_ways(ids)), expected_logits(BASE, ids), atol=2e-3, rtol=0
    )
    engine = load(BASE, threads=2)
    assert engine.backend_name == "int8" and all(trial.right for trial in trials(engine))


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/api/generate", {"prompt": "Hi"}),
        ("/api/generate", {"prompt": "Hi", "structured_outputs": {"json_object": True}}),
        ("/v1/chat/completions", {"model": "", "messages": user("Hi")}),
        ("/v1/completions", {"model": "", "prompt": "Once upon"}),
    ],
)
def test_a_chat_is_a_400_that_names_convert(server, path, body):
    response = server.post(path, body)
    assert response.status_code == 400 and "lfm2-diffusion convert" in response.text


def test_it_fills_gaps_and_chooses_labels_and_fields(server):
    assert server.get("/api/ready").json()["chats"] is False
    assert server.generate(template="The capital of Italy is ___.")[-1]["text"] == "The capital of Italy is Rome."
    texts = ["The striker scored twice in the final.", "Simmer the onions in butter, and add salt."]
    body = {"question": "What is the topic?", "labels": ["sports", "cooking"], "texts": texts}
    assert [one["label"] for one in server.post("/api/classify", body).json()["results"]] == ["sports", "cooking"]
    body = {"texts": ["My name is Maria Gomez, and I live in Lisbon."], "fields": ["city"]}
    assert server.post("/api/extract", body).json()["results"][0]["values"] == {"city": "Lisbon"}
