"""A Llama's layers as plain functions over dicts of weights, so that one compiled layer serves them all."""

import math
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor
from transformers import LlamaConfig

from training.device import DEVICE, DTYPE, GPU

END, MASK = 2, 16  # <|im_end|> and <empty_output>; no other id up to MASK is ever written

# Projections that share an input run as one matrix product.
FUSED = {
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "out": ("self_attn.o_proj",),
    "up": ("mlp.gate_proj", "mlp.up_proj"),
    "down": ("mlp.down_proj",),
}

Layer = dict[str, Tensor]
Angles = tuple[Tensor, Tensor]  # cosines and sines, [..., time, 1, head_size / 2]


@dataclass(frozen=True)
class Shape:
    heads: int
    kv_heads: int
    head_size: int
    norm_epsilon: float
    rope_theta: float


@dataclass(frozen=True)
class Network:
    shape: Shape
    embedding: Tensor
    layers: list[Layer]
    head: Layer
    projections: dict[str, torch.Size]  # [outputs, inputs] of each one before fusing


def load_network(folder: Path, dtype: torch.dtype = DTYPE) -> Network:
    config = LlamaConfig.from_json_file(folder / "config.json").to_dict()
    weights = {name: tensor.to(DEVICE, dtype) for name, tensor in load_file(folder / "model.safetensors").items()}

    def weight(index: int, name: str) -> Tensor:
        return weights[f"model.layers.{index}.{name}.weight"]

    embedding = weights["model.embed_tokens.weight"]
    return Network(
        Shape(
            heads=config["num_attention_heads"],
            kv_heads=config["num_key_value_heads"],
            head_size=config["head_dim"],
            norm_epsilon=config["rms_norm_eps"],
            rope_theta=config["rope_parameters"]["rope_theta"],
        ),
        embedding,
        layers=[
            {"attention_norm": weight(index, "input_layernorm"), "mlp_norm": weight(index, "post_attention_layernorm")}
            | {name: torch.cat([weight(index, part) for part in parts]) for name, parts in FUSED.items()}
            for index in range(config["num_hidden_layers"])
        ],
        head={"norm": weights["model.norm.weight"], "vocabulary": weights.get("lm_head.weight", embedding)},
        projections={part: weight(0, part).shape for parts in FUSED.values() for part in parts},
    )


def rotary(shape: Shape, positions: Tensor) -> Angles:
    exponents = torch.arange(0, shape.head_size, 2, device=DEVICE) / shape.head_size
    angles = positions[..., None, None] * torch.exp(-exponents * math.log(shape.rope_theta))
    return angles.cos(), angles.sin()


def norm(shape: Shape, x: Tensor, weight: Tensor) -> Tensor:
    return (x * torch.rsqrt(x.square().mean(-1, keepdim=True) + shape.norm_epsilon) * weight).to(weight.dtype)


def linear(x: Tensor, layer: Layer, name: str) -> Tensor:
    y = F.linear(x, layer[name])
    return y + F.linear(F.linear(x, layer[f"{name}.A"]), layer[f"{name}.B"]) if f"{name}.A" in layer else y


def project(shape: Shape, x: Tensor, layer: Layer, angles: Angles) -> tuple[Tensor, Tensor, Tensor]:
    """From the float32 residual [batch, time, hidden] to queries, keys and values [batch, heads, time, head_size]."""
    heads = linear(norm(shape, x, layer["attention_norm"]), layer, "qkv").view(*x.shape[:2], -1, shape.head_size)
    heads, values = torch.split(heads, [shape.heads + shape.kv_heads, shape.kv_heads], dim=2)
    (low, high), (cos, sin) = heads.chunk(2, -1), angles
    rotated = torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(values.dtype).transpose(1, 2)
    return rotated[:, : shape.heads], rotated[:, shape.heads :], values.transpose(1, 2)


def attention_bias(shape: Shape, sees: Tensor, dtype: torch.dtype = DTYPE) -> Tensor:
    """From boolean [batch, queries, keys] to the bias that `attend` takes."""
    return torch.where(sees, 0.0, -1e9).to(dtype)[:, None].repeat(1, 1, shape.heads // shape.kv_heads, 1)


def attend(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None = None) -> Tensor:
    """Query heads that share a key head are laid end to end in time, so no key is copied."""
    grouped = queries.reshape(*keys.shape[:2], -1, keys.shape[3])
    if GPU:
        return F.scaled_dot_product_attention(grouped, keys, values, bias).reshape(queries.shape)
    # Torch's fused kernel for the CPU does not use the bfloat16 instructions.
    scores = (grouped * keys.shape[3] ** -0.5) @ keys.mT
    return torch.matmul((scores if bias is None else scores + bias).softmax(-1), values).reshape(queries.shape)


def finish(shape: Shape, x: Tensor, layer: Layer, attended: Tensor) -> Tensor:
    x = x + linear(attended.transpose(1, 2).flatten(2), layer, "out")
    gate, up = linear(norm(shape, x, layer["mlp_norm"]), layer, "up").chunk(2, -1)
    return x + linear(F.silu(gate) * up, layer, "down")


def causal_layer(shape: Shape, x: Tensor, layer: Layer, angles: Angles) -> tuple[Tensor, Tensor, Tensor]:
    queries, keys, values = project(shape, x, layer, angles)
    attended = F.scaled_dot_product_attention(queries, keys, values, is_causal=True, enable_gqa=True)
    return finish(shape, x, layer, attended), keys, values


def logits(shape: Shape, x: Tensor, head: Layer) -> Tensor:
    return F.linear(norm(shape, x, head["norm"]), head["vocabulary"]).float()


def writable(scores: Tensor) -> Tensor:
    ids = torch.arange(scores.shape[-1], device=scores.device)
    return scores.masked_fill((ids <= MASK) & (ids != END), -1e9)
