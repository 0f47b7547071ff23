"""Small checkpoints of random weights, with every size that a shortcut could assume away made awkward."""

import json
from pathlib import Path

from safetensors.torch import load_file, save_file

from benchmarks.random_checkpoint import released_config, write
from lfm2_diffusion.models.opening import open_model

TOY = Path(__file__).parent / "data/toy-lfm2"


def small_lfm2(folder, **changes):
    sizes = {"hidden_size": 120, "num_attention_heads": 6, "num_key_value_heads": 3, "vocab_size": 700}
    ffn = {"intermediate_size": 250, "block_multiple_of": 8}
    layers = {"num_hidden_layers": 5, "layer_types": ["conv", "full_attention", "full_attention", "conv", "conv"]}
    return write(folder, released_config("lfm2-350m") | sizes | ffn | layers | changes)


def small_nemotron(folder, shard_bytes=1 << 30, **changes):
    """YaRN's ramp and the growth of queries both begin within the first few positions."""
    config = released_config("nemotron-3b")
    config["rope_parameters"]["original_max_position_embeddings"] = 8
    sizes = {"hidden_size": 96, "intermediate_size": 200, "num_hidden_layers": 3, "vocab_size": 1000}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
    return write(folder, config | sizes | heads | changes, shard_bytes, lora_rank=4)


def read(model):
    return open_model(str(model), lambda _: None)


def edit_config(folder, without=(), **changes):
    path = folder / "config.json"
    kept = {name: value for name, value in json.loads(path.read_text()).items() if name not in without}
    path.write_text(json.dumps(kept | changes))


def edit_tensors(folder, edit):
    path = folder / "model.safetensors"
    save_file(edit({name: tensor.clone() for name, tensor in load_file(path).items()}), path)
