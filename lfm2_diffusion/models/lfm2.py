"""LFM2.5-Encoder: gated short convolutions and attention, both looking both ways."""

from pathlib import Path
from typing import Literal, Self

from pydantic import AliasChoices, BaseModel, Field, PositiveFloat, PositiveInt, model_validator

from lfm2_diffusion.backends.network import Attention, Layer, Linear, Mixer, Network, Norm, ShortConv
from lfm2_diffusion.errors import LoadError
from lfm2_diffusion.models import tagged_chat
from lfm2_diffusion.models.files import TensorFiles, read_config
from lfm2_diffusion.models.model import Architecture, Checkpoint, Use
from lfm2_diffusion.models.rotary import RotaryConfig
from lfm2_diffusion.models.source import Source

REPO = "LiquidAI/LFM2.5-Encoder-350M-Diffusion"
TRAINED_CONTEXT = 8192  # the config says 128,000


class Lfm2Config(RotaryConfig):
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    layer_types: list[Literal["conv", "full_attention"]] | None = None
    full_attn_idxs: list[int] | None = None
    norm_eps: PositiveFloat = 1e-5
    rope_theta: PositiveFloat = 1e6
    conv_L_cache: Literal[3] = 3
    conv_bias: Literal[False] = False
    stated_ffn_width: PositiveInt = Field(validation_alias=AliasChoices("block_ff_dim", "intermediate_size"))
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: PositiveFloat | None = 1.0
    block_multiple_of: PositiveInt = 256
    tied: bool = Field(default=True, validation_alias=AliasChoices("tie_embedding", "tie_word_embeddings"))

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.num_attention_heads % self.num_key_value_heads or self.hidden_size % (2 * self.num_attention_heads):
            raise ValueError("the head counts do not divide the hidden size")
        return self

    @property
    def ffn_width(self) -> int:
        """The file's 6656 means 4608."""
        if not self.block_auto_adjust_ff_dim:
            return self.stated_ffn_width
        width = 2 * self.stated_ffn_width // 3
        if self.block_ffn_dim_multiplier is None:
            return width
        return -(-int(width * self.block_ffn_dim_multiplier) // self.block_multiple_of) * self.block_multiple_of

    @property
    def attention_layers(self) -> list[int]:
        if self.layer_types:
            return [index for index, kind in enumerate(self.layer_types) if kind == "full_attention"]
        return list(range(self.num_hidden_layers)) if self.full_attn_idxs is None else self.full_attn_idxs


def network(hf_config: Lfm2Config, prefix: str, vocab_size: int) -> Network:
    embedding = f"{prefix}embed_tokens.weight"
    final_norm = Norm(f"{prefix}embedding_norm.weight", hf_config.norm_eps)  # despite its name
    return Network(
        embedding=embedding,
        table_rows=hf_config.vocab_size,
        layers=tuple(_layer(hf_config, prefix, index) for index in range(hf_config.num_hidden_layers)),
        lm_head=Linear(
            {embedding if hf_config.tied else "lm_head.weight": vocab_size}, hf_config.hidden_size, final_norm
        ),
        rotaries=(hf_config.rotary(hf_config.hidden_size // hf_config.num_attention_heads),),
    )


def _layer(hf_config: Lfm2Config, prefix: str, index: int) -> Layer:
    def name(module: str) -> str:
        return f"{prefix}layers.{index}.{module}.weight"

    def norm(module: str) -> Norm:
        return Norm(name(module), hf_config.norm_eps)

    width, ffn = hf_config.hidden_size, hf_config.ffn_width
    mixer: Mixer
    if index in hf_config.attention_layers:
        heads, kv_heads = hf_config.num_attention_heads, hf_config.num_key_value_heads
        mixer = Attention(heads, kv_heads, width // heads, norm("self_attn.q_layernorm"), norm("self_attn.k_layernorm"))
        kv_width = kv_heads * mixer.head_dim
        into = {name("self_attn.q_proj"): width, name("self_attn.k_proj"): kv_width, name("self_attn.v_proj"): kv_width}
        out = name("self_attn.out_proj")
    else:
        mixer = ShortConv(name("conv.conv"), width)
        into, out = {name("conv.in_proj"): 3 * width}, name("conv.out_proj")
    return Layer(
        Linear(into, width, norm("operator_norm")),
        mixer,
        Linear({out: width}, width),
        Linear({name("feed_forward.w1"): ffn, name("feed_forward.w3"): ffn}, width, norm("ffn_norm"), gated=True),
        Linear({name("feed_forward.w2"): width}, ffn),
    )


def read(source: Source) -> Checkpoint:
    hf_config = read_config(source.folder / "config.json", Lfm2Config)
    tokenizer = source.tokenizer()
    table, stored = "embed_tokens.weight", TensorFiles.in_folder(source.folder).shapes
    prefix = next((tensor.removesuffix(table) for tensor in stored if tensor.endswith(table)), "lfm2.")
    vocab_size = min(tokenizer.size, hf_config.vocab_size)
    controls = tagged_chat.Controls.of(tokenizer, "<|startoftext|>", "<|mask|>", "<|pad|>", "<|im_end|>")
    context = min(hf_config.max_position_embeddings, TRAINED_CONTEXT)
    chat, config = tagged_chat.read(source, tokenizer, controls, vocab_size, context)
    return Checkpoint.of(source, config, tokenizer, chat, network(hf_config, prefix, vocab_size))


class _Architectures(BaseModel):
    architectures: list[str] | None = None


def vet(folder: Path, use: Use) -> None:
    """The causal LFM2 has the same type and the same tensors."""
    names = read_config(folder / "config.json", _Architectures).architectures or ()
    if not any("Bidirectional" in name or "MaskedLM" in name for name in names):
        raise LoadError(f"This LFM2 is a causal model, which cannot denoise: use {REPO}.")


FAMILY = Architecture(read, vet)
