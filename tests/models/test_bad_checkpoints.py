"""Each fault is one sentence with its cause and its mend."""

import shutil

import pytest
import torch

from lfm2_diffusion import LoadError, load
from tests.checkpoints import edit_config, edit_tensors, read

GAIN = "lfm2.layers.0.ffn_norm.weight"


@pytest.fixture
def folder(toy_folder, tmp_path):
    return shutil.copytree(toy_folder, tmp_path / "toy")


def refusal(model):
    with pytest.raises(LoadError) as caught:
        load(model)
    message = str(caught.value)
    assert "\n" not in message and ": " in message and message.endswith(".")
    return message


def answer(model):
    return [*load(model).generate("Where is Rome?")][-1].text


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "model.safetensors"])
@pytest.mark.parametrize("share", [None, 0, 0.5])
def test_a_file_is_missing_empty_or_cut_short(folder, file, share):
    data = (folder / file).read_bytes()
    (folder / file).unlink()
    if share is not None:
        (folder / file).write_bytes(data[: int(len(data) * share)])
    assert file in refusal(folder)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architectures": ["Lfm2ForCausalLM"]}, "causal"),
        ({"model_type": "bert"}, "'bert'"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_attention_heads": 3}, "head counts"),
        ({"conv_L_cache": 4}, "conv_L_cache"),
        ({"block_auto_adjust_ff_dim": False}, "[256, 128], not [352, 128]"),
    ],
)
def test_a_foreign_config(folder, changes, cause):
    edit_config(folder, **changes)
    assert cause in refusal(folder)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda tensors: {name: tensor for name, tensor in tensors.items() if name != GAIN}, f"{GAIN} is missing"),
        (lambda tensors: tensors | {"lfm2.extra.weight": torch.ones(1)}, "lfm2.extra.weight has no place"),
        (lambda tensors: tensors | {GAIN: tensors[GAIN].to(torch.int8)}, "unquantised"),
        (lambda tensors: tensors | {GAIN: tensors[GAIN] * torch.nan}, "not finite"),
    ],
)
def test_foreign_tensors(folder, edit, cause):
    edit_tensors(folder, edit)
    assert cause in refusal(folder)


def test_a_name_that_is_nothing(tmp_path):
    assert "does not exist" in refusal(tmp_path / "absent")
    assert "no preset, folder or Hub id" in refusal("not a/valid/name")


@pytest.mark.parametrize(
    "edit",
    [
        lambda tensors: {name.replace("lfm2.", "model."): tensor for name, tensor in tensors.items()},
        lambda tensors: tensors | {"lm_head.weight": tensors["lfm2.embed_tokens.weight"].clone()},
        lambda tensors: {name: tensor.bfloat16() for name, tensor in tensors.items()},
        lambda tensors: {name: tensor.half() for name, tensor in tensors.items()},
    ],
    ids=["another prefix", "a stored head", "bfloat16", "float16"],
)
def test_weights_saved_another_way_give_the_same_answer(folder, edit):
    edit_tensors(folder, edit)
    assert answer(folder) == "Rome is in Italy."


def test_json_saved_by_a_windows_editor_gives_the_same_answer(folder):
    for path in (folder / "config.json", folder / "tokenizer.json"):
        path.write_text(path.read_text(encoding="utf-8"), encoding="utf-8-sig", newline="\r\n")
    assert answer(folder / "model.safetensors") == "Rome is in Italy."


def test_code_beside_the_weights_is_not_run(folder):
    (folder / "modeling.py").write_text("raise SystemExit('ran')")
    edit_config(folder, auto_map={"AutoConfig": "modeling.Config", "AutoModel": "modeling.Model"})
    assert read(folder).config.scheme.lookahead == "canvas"
