import json

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional
from transformers import Lfm2Config, Lfm2ForCausalLM
from transformers.models.lfm2.modeling_lfm2 import Lfm2ShortConv

from benchmarks.random_checkpoint import RELEASED, released_config
from lfm2_diffusion.backends.passes import Pass
from lfm2_diffusion.models import lfm2
from tests.checkpoints import read, small_lfm2
from tests.passes import both_ways, float_backend, run, some_ids


def centred_convolution(self, hidden_states, **_):
    b, c, x = self.in_proj(hidden_states).transpose(1, 2).chunk(3, dim=1)
    mixed = functional.conv1d(b * x, self.conv.weight, padding=1, groups=b.shape[1])
    return self.out_proj((c * mixed).transpose(1, 2))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return small_lfm2(tmp_path_factory.mktemp("lfm2"))


def test_logits_match_transformers_made_bidirectional(folder, monkeypatch):
    monkeypatch.setattr(Lfm2ShortConv, "forward", centred_convolution)
    config = Lfm2Config(**json.loads((folder / "config.json").read_text()), attn_implementation="eager")
    reference = Lfm2ForCausalLM(config).eval()
    tensors = {name.removeprefix("lfm2."): tensor for name, tensor in load_file(folder / "model.safetensors").items()}
    reference.model.load_state_dict(tensors)
    assert all(tensor.std() > 0.1 for name, tensor in tensors.items() if "norm" in name)

    ids, checkpoint = some_ids(37), read(folder)
    masks = {"full_attention": torch.zeros(1, 1, 37, 37), "conv": None}
    with torch.no_grad():
        expected = reference(torch.tensor([ids]), attention_mask=masks, use_cache=False).logits[0]
    found = run(float_backend(checkpoint), both_ways(ids))
    assert found.shape[1] == checkpoint.tokenizer.size < config.vocab_size
    torch.testing.assert_close(found, expected[:, : found.shape[1]], atol=1e-4, rtol=0)


@pytest.mark.parametrize(("start", "stop"), [(0, 8), (10, 26), (29, 37), (20, 21)])
def test_a_block_on_a_fresh_cache_equals_the_whole_pass(folder, start, stop):
    ids = some_ids(37)
    block = Pass(ids[start:stop], start, [37] * (stop - start), range(stop - start))
    logits = run(float_backend(read(folder)), both_ways(ids), block)
    torch.testing.assert_close(logits[37:], logits[start:stop], atol=1e-4, rtol=0)


@pytest.mark.parametrize(("name", "count", "ffn"), [("lfm2-350m", 148, 4608), ("lfm2-230m", 132, 2560)])
def test_a_released_config_asks_for_exactly_the_released_tensors(name, count, ffn):
    config = lfm2.Lfm2Config.model_validate(released_config(name))
    shapes = {name: list(shape) for name, shape in lfm2.network(config, "lfm2.", 64402).shapes.items()}
    assert shapes == json.loads((RELEASED / f"{name}.tensors.json").read_text())
    assert (len(shapes), config.ffn_width) == (count, ffn)


def test_the_older_spelling_of_a_config_gives_the_same_network():
    new = released_config("lfm2-350m") | {"rope_parameters": {"rope_theta": 5e5}}
    old = {key: value for key, value in new.items() if key not in ("layer_types", "rope_parameters")}
    old |= {"full_attn_idxs": [2, 5, 8, 10, 12, 14], "rope_theta": 5e5, "block_ff_dim": 6656, "intermediate_size": 1}
    first, second = (lfm2.network(lfm2.Lfm2Config.model_validate(config), "", 64402) for config in (new, old))
    assert (first.shapes, first.rotaries) == (second.shapes, second.rotaries)


def test_the_chat_format(toy_folder):
    checkpoint = read(toy_folder)
    turns = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello!"), ("user", "Name a colour.")]
    text = (
        "[SYS]\nBe brief.\n[/SYS]\n\n[Question]\nHi\n[/Question]\n\n[Answer]\nHello!\n[/Answer]\n\n"
        "[Question]\nName a colour.\n[/Question]\n\n[Answer]\n"
    )
    assert checkpoint.chat.encode(turns, {}) == [1, *checkpoint.tokenizer.encode(text)]
