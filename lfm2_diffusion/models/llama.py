"""The Llama-style network, under every family but LFM2 and DiffusionGemma."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import PositiveFloat, PositiveInt, field_validator, model_validator

from lfm2_diffusion.backends.network import Attention, Layer, Linear, Network, Norm
from lfm2_diffusion.models.rotary import RotaryConfig
from lfm2_diffusion.models.source import Ends


class LlamaConfig(RotaryConfig, Ends):
    qkv_bias: ClassVar[bool] = False  # these follow from the kind of model: no config states them
    qk_norm: ClassVar[bool] = False
    renamed: ClassVar[Mapping[str, str]] = {}  # modules, from Llama's names

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    head_dim: PositiveInt | None = None
    rms_norm_eps: PositiveFloat = 1e-6
    hidden_act: Literal["silu"] = "silu"
    sliding_window: None = None
    layer_types: list[Literal["full_attention"]] | None = None
    tie_word_embeddings: bool = False
    quantization_config: None = None

    @field_validator("quantization_config", mode="before")
    @classmethod
    def _unquantized(cls, stated: object) -> None:
        if stated:
            raise ValueError("its weights are quantised, and we need the unquantised ones")

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.num_attention_heads % self.num_key_value_heads or self.head_size % 2:
            raise ValueError("the head counts or the head size do not divide")
        return self

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads


class Qwen2Config(LlamaConfig):
    qkv_bias = True

    sliding_window: Any = None  # stated even where it is off
    use_sliding_window: Literal[False] = False


class Qwen3Config(Qwen2Config):
    qkv_bias, qk_norm = False, True

    head_dim: PositiveInt | None = 128
    attention_bias: Literal[False] = False


def network(hf_config: LlamaConfig, prefix: str, lm_head: str, vocab_size: int) -> Network:
    embedding, weight = (
        f"{prefix}{hf_config.renamed.get(module, module)}.weight" for module in ("embed_tokens", "norm")
    )
    final_norm, layers = Norm(weight, hf_config.rms_norm_eps), hf_config.renamed.get("layers", "layers")
    return Network(
        embedding=embedding,
        table_rows=hf_config.vocab_size,
        layers=tuple(_layer(hf_config, f"{prefix}{layers}.{index}.") for index in range(hf_config.num_hidden_layers)),
        lm_head=Linear(
            {embedding if hf_config.tie_word_embeddings else lm_head: vocab_size}, hf_config.hidden_size, final_norm
        ),
        rotaries=(hf_config.rotary(hf_config.head_size),),
    )


def _layer(hf_config: LlamaConfig, prefix: str) -> Layer:
    def name(module: str, kind: str = "weight") -> str:
        return f"{prefix}{hf_config.renamed.get(module, module)}.{kind}"

    def norm(module: str) -> Norm:
        return Norm(name(module), hf_config.rms_norm_eps)

    width, ffn = hf_config.hidden_size, hf_config.intermediate_size
    head_norms = (norm("self_attn.q_norm"), norm("self_attn.k_norm")) if hf_config.qk_norm else ()
    attention = Attention(
        hf_config.num_attention_heads, hf_config.num_key_value_heads, hf_config.head_size, *head_norms
    )
    q_width, kv_width = attention.heads * attention.head_dim, attention.kv_heads * attention.head_dim
    qkv = {"self_attn.q_proj": q_width, "self_attn.k_proj": kv_width, "self_attn.v_proj": kv_width}
    biases = tuple(name(module, "bias") for module in qkv) if hf_config.qkv_bias else ()
    gate_up = {name("mlp.gate_proj"): ffn, name("mlp.up_proj"): ffn}
    return Layer(
        Linear({name(module): size for module, size in qkv.items()}, width, norm("input_layernorm"), biases=biases),
        attention,
        Linear({name("self_attn.o_proj"): width}, q_width),
        Linear(gate_up, width, norm("post_attention_layernorm"), gated=True),
        Linear({name("mlp.down_proj"): width}, ffn),
    )
