import json
from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, get_peft_model, set_peft_model_state_dict
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, Ministral3Config, Ministral3ForCausalLM
from transformers.models.ministral3.modeling_ministral3 import Ministral3RotaryEmbedding

from benchmarks.random_checkpoint import RELEASED, released_config
from lfm2_diffusion import load
from lfm2_diffusion.models import llama
from lfm2_diffusion.models.lora import Lora
from lfm2_diffusion.models.nemotron import NemotronConfig
from lfm2_diffusion.request.prompt import Raw
from lfm2_diffusion.request.request import Request
from lfm2_diffusion.tasks.read import ReadRequest
from tests.checkpoints import read, small_nemotron
from tests.passes import both_ways, causal, float_backend, run, some_ids

IDS, PROMPT = some_ids(40), 24


def ministral_config(config):
    return Ministral3Config(**{key: value for key, value in config.items() if key != "model_type"})


def renamed(path):
    names = (("encoder.", "model."), ("diffusion_head", "lm_head"))
    return {name.replace(*names[0]).replace(*names[1]): tensor for name, tensor in load_file(path).items()}


def ministral(folder):
    model = Ministral3ForCausalLM(ministral_config(json.loads((folder / "config.json").read_text()))).float().eval()
    model.load_state_dict(renamed(folder / "model.safetensors"))
    return model.requires_grad_(False)


def logits_seeing(model, kv_end):
    mask = torch.zeros(len(IDS), len(IDS)).masked_fill(torch.arange(len(IDS)) >= torch.tensor(kv_end)[:, None], -1e30)
    return model(torch.tensor([IDS]), attention_mask=mask[None, None]).logits[0]


@pytest.fixture(scope="module")
def expected(causal_folder):
    return ministral(causal_folder)(torch.tensor([IDS])).logits[0]


def test_causal_passes_match_ministral(causal_folder, expected):
    found = run(float_backend(read(causal_folder)), causal(IDS[:PROMPT]), causal(IDS[PROMPT:], PROMPT))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("fault", [{"amplitude": 1.277}, {"query_beta": 0.0}])
def test_the_match_is_close_enough_to_show_a_rotary_fault(causal_folder, expected, fault):
    checkpoint = read(causal_folder)
    network = replace(checkpoint.network, rotaries=(replace(checkpoint.network.rotaries[0], **fault),))
    assert (run(float_backend(replace(checkpoint, network=network)), causal(IDS)) - expected).abs().max() > 0.05


def test_a_denoise_pass_matches_ministral(causal_folder):
    found = run(float_backend(read(causal_folder)), causal(IDS[:PROMPT]), both_ways(IDS[PROMPT:], PROMPT))
    kv_end = [*range(1, PROMPT + 1), *[len(IDS)] * (len(IDS) - PROMPT)]
    torch.testing.assert_close(found, logits_seeing(ministral(causal_folder), kv_end), atol=1e-4, rtol=0)


def test_a_bidirectional_span_of_the_prompt_matches_ministral(causal_folder, monkeypatch):
    monkeypatch.setattr("lfm2_diffusion.decoding.prefill.PREFILL_CHUNK", 8)
    engine = load(causal_folder, backend="float", threads=1)
    prompt = Raw(tuple(IDS), bidirectional_spans=((5, 19),))
    frames = list(engine.run(engine.plan(Request(max_tokens=1), prompt, ReadRequest().lay_out)))
    (choice,) = frames[-1].samples
    assert len(frames) > 2
    kv_end = [19 if 5 <= position < 19 else position + 1 for position in range(len(IDS))]
    best = logits_seeing(ministral(causal_folder), kv_end)[-1].index_fill(
        0, torch.tensor(engine.config.blank_id), -torch.inf
    )
    best = best.log_softmax(-1).max(-1)
    assert choice[:2] == (best.indices.item(), pytest.approx(best.values.item(), abs=1e-4))


def test_the_draft_adapter_matches_peft_and_leaves_nothing_behind(causal_folder, expected):
    use_lora = get_peft_model(ministral(causal_folder), LoraConfig(r=4, lora_alpha=16, target_modules=["o_proj"]))
    set_peft_model_state_dict(use_lora, renamed(causal_folder / "linear_spec_lora/adapter_model.safetensors"))
    draft, check = run(float_backend(read(causal_folder)), both_ways(IDS, adapter=True), causal(IDS)).chunk(2)
    torch.testing.assert_close(draft, logits_seeing(use_lora, [40] * 40).detach(), atol=1e-4, rtol=0)
    torch.testing.assert_close(check, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("size", ["3b", "8b", "14b"])
def test_a_released_config_asks_for_exactly_the_released_tensors(size, tmp_path):
    config = NemotronConfig.model_validate(released_config(f"nemotron-{size}"))
    network = llama.network(config, "encoder.", "diffusion_head.weight", config.vocab_size)
    listed = json.loads((RELEASED / f"nemotron-{size}.tensors.json").read_text())
    assert {name: list(shape) for name, shape in network.shapes.items()} == listed

    factors = json.loads((RELEASED / f"nemotron-{size}.lora.json").read_text())
    zeros = {name: torch.zeros(shape, dtype=torch.bfloat16) for name, shape in factors.items()}
    save_file(zeros, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text('{"r": 128, "lora_alpha": 512, "target_modules": ["o_proj"]}')
    lora = Lora(tmp_path, network)
    assert list(lora.scales.values()) == [4] * config.num_hidden_layers


@pytest.mark.parametrize(("size", "factor"), [("3b", 16.0), ("14b", 16.0), ("3b", 0.25)])
def test_yarn_at_the_released_sizes(size, factor):
    config = released_config(f"nemotron-{size}")
    config["rope_parameters"]["factor"] = factor
    rotary = NemotronConfig.model_validate(config).rotary(128)
    expected = Ministral3RotaryEmbedding(ministral_config(config)).inv_freq
    torch.testing.assert_close(torch.tensor(rotary.frequencies), expected, atol=0, rtol=1e-5)
    assert rotary.amplitude == 1.0
    assert rotary.table(16385)[-2:, -1].tolist() == pytest.approx([1, 1.0693], abs=1e-4)


def test_a_config_that_leaves_things_out_has_ministrals_defaults():
    left_out = ("head_dim", "rms_norm_eps", "rope_parameters")
    config = {name: value for name, value in released_config("nemotron-3b").items() if name not in left_out}
    found, expected = NemotronConfig.model_validate(config), ministral_config(config)
    assert (found.head_size, found.rms_norm_eps) == (expected.head_dim, expected.rms_norm_eps)
    assert found.rope_theta == expected.rope_parameters["rope_theta"]


def test_shards_match_ministral_too(tmp_path):
    folder = small_nemotron(tmp_path, shard_bytes=200_000)
    checkpoint, shards = read(folder), list(folder.glob("model-*.safetensors"))
    assert len(shards) > 2
    save_file(
        {name: tensor for shard in shards for name, tensor in load_file(shard).items()}, folder / "model.safetensors"
    )
    expected = ministral(folder)(torch.tensor([IDS])).logits[0]
    torch.testing.assert_close(run(float_backend(checkpoint), causal(IDS)), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("options", [{}, {"enable_thinking": True}, {"enable_thinking": False}])
def test_the_checkpoints_template_gives_the_ids_of_transformers(causal_folder, options):
    turns = [("user", "Hi"), ("assistant", "<think>Hm.</think>Hello!"), ("user", "Name a fruit.")]
    messages = [{"role": role, "content": content} for role, content in turns]
    tokenizer = AutoTokenizer.from_pretrained(causal_folder)
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True, **options).input_ids
    assert read(causal_folder).chat.encode(turns, options) == expected
