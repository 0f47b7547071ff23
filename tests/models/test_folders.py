"""Folders as people have them. `transformers` and `peft` on the same folder are the oracle."""

import copy
import json
import shutil

import pytest
import torch
import transformers
from peft import BdLoraConfig, KasaConfig, LoraConfig, PeftModel, get_peft_model
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from lfm2_diffusion import LoadError, Request, load
from lfm2_diffusion.models import lfm2, llama, open_diffusion, tagged_chat
from tests import open_checkpoints
from tests.checkpoints import edit_config, edit_tensors, read, small_lfm2
from tests.decoding.scripted import play
from tests.passes import both_ways, float_backend, run, some_ids

TURNS = [("user", "Hi"), ("assistant", "Hello!"), ("user", "Where is <city>?")]
TAGGED = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {% if m.role == 'assistant' %}\n  {%- generation %}"
    "{{ m.content }}END{% endgeneration %}\n{% else %}{{ m.content }}\n{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


@pytest.fixture
def toy(toy_folder, tmp_path):
    folder = shutil.copytree(toy_folder, tmp_path / "toy")
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<|startoftext|>"}')
    return folder


def ids_of_transformers(folder):
    messages = [{"role": role, "content": content} for role, content in TURNS]
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids


@pytest.mark.parametrize("place", ["chat_template.jinja", "tokenizer_config.json"])
@pytest.mark.parametrize("end", ["<|im_end|>", "\n[END]"])
def test_an_lfm2s_own_template_is_used_and_says_how_an_answer_ends(toy, place, end):
    template = TAGGED.replace("END", end)
    config = json.dumps({"bos_token": "<|startoftext|>", "chat_template": template})
    (toy / place).write_text(template if place.endswith("jinja") else config)
    engine = load(toy, backend="float")
    assert engine.planner.chat.encode(TURNS, {}) == ids_of_transformers(toy)
    last = play(engine, engine.tokenizer.encode_marked(f"Answer: [/Answer] yes{end} and more"))[0][-1]
    assert (last.text, last.finish_reason) == ("Answer: [/Answer] yes", "stop")


def test_the_released_template_without_its_start_token_changes_nothing(toy, toy_folder):
    (toy / "chat_template.jinja").write_text(tagged_chat.TEMPLATE.removeprefix("{{ bos_token }}"))
    assert read(toy).chat.encode(TURNS, {}) == read(toy_folder).chat.encode(TURNS, {})
    assert read(toy).config.closing_ids == tuple(read(toy).tokenizer.encode("\n[/Answer]\n\n"))


def test_the_end_ids_of_generation_config_end_an_answer(toy):
    [italy] = read(toy).tokenizer.encode(" Italy")
    (toy / "generation_config.json").write_text(json.dumps({"eos_token_id": [7, italy]}))
    assert load(toy, backend="float").answer("Where is Rome?").text == "Rome is in"


def test_an_added_token_that_is_not_special_is_one_token(tmp_path):
    folder = small_lfm2(tmp_path)
    library = Tokenizer.from_file(str(folder / "tokenizer.json"))
    library.add_tokens(["<city>"])
    library.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<|startoftext|>", "chat_template": TAGGED}))
    ids = read(folder).chat.encode(TURNS, {})
    assert ids == ids_of_transformers(folder) and library.token_to_id("<city>") in ids


def tuned(base, adapter, **options):
    """Writes a base and an adapter, and returns the logits of what `peft` makes of the two."""
    torch.manual_seed(0)
    stock = open_checkpoints.write(base, "dream")
    stock.name_or_path = str(base)
    wrapped = get_peft_model(stock, LoraConfig(r=4, lora_alpha=4, init_lora_weights=False, **options))
    wrapped.save_pretrained(adapter, save_embedding_layers=False)
    loaded = PeftModel.from_pretrained(open_checkpoints.write(base.with_name("again"), "dream"), adapter)
    return open_checkpoints.stock_logits(loaded, open_checkpoints.KINDS["dream"], some_ids(20))


@pytest.mark.parametrize("beside", [True, False], ids=["beside the weights", "alone"])
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": "all-linear"},
        {"target_modules": ["self_attn.q_proj", "layers.1.mlp.up_proj", "lm_head"], "use_rslora": True},
        {"target_modules": r".*\.0\..*(k|down)_proj"},
        {"target_modules": ["v_proj", "gate_proj"], "layers_to_transform": [1]},
        {"target_modules": ["q_proj", "v_proj"], "rank_pattern": {"v_proj": 7}, "alpha_pattern": {r"0\..*q_proj": 12}},
    ],
)
def test_an_adapter_is_applied_as_peft_applies_it(tmp_path, beside, options):
    base = tmp_path / "base"
    expected = tuned(base, adapter := base if beside else tmp_path / "adapter", **options)
    found = run(float_backend(read(adapter)), both_ways(some_ids(20)))
    torch.testing.assert_close(found, expected[:, : found.shape[1]], atol=3e-4, rtol=0)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "all"}, "bias"),
        ({"use_bdlora": BdLoraConfig(target_modules_bd_a=["q_proj"], nblocks=2)}, "use_bdlora"),
        ({"use_bdlora": BdLoraConfig(target_modules_bd_b=["q_proj"], nblocks=2)}, "use_bdlora"),
        ({"kasa_config": KasaConfig()}, "kasa_config"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens.lora_embedding_A"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(tmp_path, options, name):
    tuned(tmp_path / "base", tmp_path / "adapter", **{"target_modules": ["q_proj"]} | options)
    with pytest.raises(LoadError, match=f"{name}.* cannot apply"):
        read(tmp_path / "adapter")


def test_a_variant_that_we_do_not_know_is_refused_by_name(tmp_path):
    tuned(tmp_path / "base", tmp_path / "adapter", target_modules=["q_proj"])
    path = tmp_path / "adapter/adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"use_another": True}))
    with pytest.raises(LoadError, match=r"use_another.* cannot apply: merge it"):
        read(tmp_path / "adapter")


def test_an_adapter_of_another_base_is_told_so(tmp_path):
    tuned(base := tmp_path / "base", tmp_path / "adapter", target_modules=["q_proj"])
    shutil.rmtree(base)
    open_checkpoints.write(base, "sdar")
    with pytest.raises(LoadError, match="the adapter is not for this base"):
        read(tmp_path / "adapter")


def test_int8_weights_follow_the_adapter_and_a_lost_base_is_named(tmp_path):
    base, request = tmp_path / "base", Request(prompt="Hi", max_tokens=8)
    tuned(base, tmp_path / "adapter", target_modules="all-linear")
    plain = load(base).answer(request)
    for path in (tmp_path / "adapter").glob("adapter_*"):
        shutil.copy(path, base)
    assert load(base).answer(request).ids != plain.ids
    shutil.rmtree(base)
    with pytest.raises(LoadError, match=r"The adapter's base, .*base, cannot be used"):
        read(tmp_path / "adapter")


def assert_matches_transformers(folder, name):
    kind, ids = open_checkpoints.KINDS[name], some_ids(20)
    stated = json.loads((folder / "config.json").read_text())
    del stated["model_type"]
    config = getattr(transformers, f"{kind.stock}Config")(**stated, attn_implementation="eager")
    stock = getattr(transformers, f"{kind.stock}ForCausalLM").from_pretrained(folder, config=config)
    found = run(float_backend(read(folder)), both_ways(ids))
    expected = open_checkpoints.stock_logits(stock.requires_grad_(False), kind, ids)
    torch.testing.assert_close(found, expected[:, : found.shape[1]], atol=3e-4, rtol=0)


@pytest.mark.parametrize(
    "edit",
    [
        lambda tensors: tensors | {"lm_head.weight": tensors["lm_head.weight"].flip(0)},
        lambda tensors: {name: tensor for name, tensor in tensors.items() if "embed_tokens" not in name},
    ],
    ids=["a head that differs", "the head alone"],
)
def test_under_a_tied_config_a_stored_head_is_used_as_in_transformers(tmp_path, edit):
    open_checkpoints.write(folder := tmp_path / "mdlm", "mdlm")
    edit_tensors(folder, edit)
    assert_matches_transformers(folder, "mdlm")
    assert load(folder, backend="int8", threads=1).fidelity.denoising.mean_kl < 0.01


def test_an_lfm2s_stored_head_is_used_too(toy, toy_folder):
    edit_tensors(toy, lambda tensors: tensors | {"lm_head.weight": -tensors["lfm2.embed_tokens.weight"]})
    found, tied = (run(float_backend(read(folder)), both_ways(some_ids(20))) for folder in (toy, toy_folder))
    torch.testing.assert_close(found, -tied)


@pytest.mark.parametrize("name", ["mdlm", "coder-mdlm"])
def test_a_config_that_leaves_out_theta_and_epsilon_runs_as_in_transformers(tmp_path, name):
    open_checkpoints.write(folder := tmp_path / name, name)
    edit_config(folder, without=("rope_theta", "rms_norm_eps"))
    assert_matches_transformers(folder, name)


@pytest.mark.parametrize(
    "rope",
    [
        {},
        {"rope_parameters": {"rope_type": "default"}},
        {"rope_parameters": {"rope_theta": 5e5}, "rope_scaling": {"rope_type": "default", "rope_theta": 2e5}},
    ],
)
@pytest.mark.parametrize(
    ("ours", "stock"),
    [
        (llama.LlamaConfig, "Llama"),
        (open_diffusion.Qwen2Config, "Qwen2"),
        (open_diffusion.Qwen3Config, "Qwen3"),
        (lfm2.Lfm2Config, "Lfm2"),
    ],
)
def test_each_architecture_has_the_defaults_of_transformers(ours, stock, rope):
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64}
    found = ours.model_validate(sizes | rope)
    expected = getattr(transformers, f"{stock}Config")(**sizes, **copy.deepcopy(rope))
    assert found.rotary(4).frequencies[1] ** -2 == pytest.approx(expected.rope_parameters["rope_theta"])
    if stock == "Lfm2":
        assert found.norm_eps == expected.norm_eps
    else:
        assert (found.rms_norm_eps, found.head_size) == (expected.rms_norm_eps, getattr(expected, "head_dim", 16))
