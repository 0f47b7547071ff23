"""The Llama-style network under `smol` and Nemotron: a causal prefix, then one bidirectional block."""

from pathlib import Path
from typing import Literal, Self

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from lfm2_diffusion.backends.network import Attention, Layer, Linear, Network, Norm
from lfm2_diffusion.decoding.card import Card, FillExample
from lfm2_diffusion.decoding.causal_prefix import CausalPrefix
from lfm2_diffusion.errors import LoadError
from lfm2_diffusion.models.chat_template import TokenizerConfig, read_chat_format
from lfm2_diffusion.models.checkpoint import TensorFiles, read_config
from lfm2_diffusion.models.model import Blueprint, Family
from lfm2_diffusion.models.rotary import RotaryConfig
from lfm2_diffusion.models.weights import CheckpointWeights, Lora
from lfm2_diffusion.text.chat import ChatFormat
from lfm2_diffusion.text.tokenizer import Tokenizer

SMOL_ADAPTER = Path(__file__).with_name("smol_adapter")
# The template's own default makes this small model refuse and ramble.
SMOL_SYSTEM = "Answer the question directly and concisely."
SMOL_EXAMPLES = (
    "Describe a lighthouse in one sentence.",
    "Name the planets in order from the Sun.",
    "Write a Python function that checks if a number is even.",
    "What are the colours of the rainbow?",
)
SMOL_FILL_EXAMPLES = (
    FillExample("What do bees do?", "Bees collect ___ from ___ and turn it into ___."),
    FillExample("Tell me a story.", "Once upon a time, a ____ lived in a ____ by the sea."),
    FillExample("What is the capital of France?", "The ___ of France is ___."),
)


class LlamaConfig(RotaryConfig):
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    head_dim: PositiveInt | None = None
    rms_norm_eps: PositiveFloat = 1e-5
    hidden_act: Literal["silu"] = "silu"
    sliding_window: None = None
    tie_word_embeddings: bool = False

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.num_attention_heads % self.num_key_value_heads or self.head_size % 2:
            raise ValueError("the head counts or the head size do not divide")
        return self

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads


class NemotronConfig(LlamaConfig):
    mask_token_id: NonNegativeInt
    eos_token_id: NonNegativeInt | list[NonNegativeInt]
    block_size: PositiveInt = 32


def network(config: LlamaConfig, prefix: str, head: str, vocabulary: int) -> Network:
    embedding = f"{prefix}embed_tokens.weight"
    final_norm = Norm(f"{prefix}norm.weight", config.rms_norm_eps)
    return Network(
        embedding=embedding,
        table_rows=config.vocab_size,
        layers=tuple(_layer(config, prefix, index) for index in range(config.num_hidden_layers)),
        head=Linear({embedding if config.tie_word_embeddings else head: vocabulary}, config.hidden_size, final_norm),
        rotary=config.rotary(config.head_size),
    )


def _layer(config: LlamaConfig, prefix: str, index: int) -> Layer:
    def name(module: str) -> str:
        return f"{prefix}layers.{index}.{module}.weight"

    def norm(module: str) -> Norm:
        return Norm(name(module), config.rms_norm_eps)

    width, ffn = config.hidden_size, config.intermediate_size
    attention = Attention(config.num_attention_heads, config.num_key_value_heads, config.head_size)
    q_width, kv_width = attention.heads * attention.head_dim, attention.kv_heads * attention.head_dim
    qkv = {name("self_attn.q_proj"): q_width, name("self_attn.k_proj"): kv_width, name("self_attn.v_proj"): kv_width}
    gate_up = {name("mlp.gate_proj"): ffn, name("mlp.up_proj"): ffn}
    return Layer(
        Linear(qkv, width, norm("input_layernorm")),
        attention,
        Linear({name("self_attn.o_proj"): width}, q_width),
        Linear(gate_up, width, norm("post_attention_layernorm"), gated=True),
        Linear({name("mlp.down_proj"): width}, ffn),
    )


def read_smol(folder: Path, name: str, adapter: Path = SMOL_ADAPTER) -> Blueprint:
    config = read_config(folder / "config.json", LlamaConfig)
    tokenizer = Tokenizer(folder / "tokenizer.json")
    mask_id, end_id = 16, 2  # the adapter was trained with these; the other ids up to 16 are unused control tokens
    card = Card(
        name=name,
        scheme=CausalPrefix(shifted=True, adapter_denoises=True),
        vocabulary=config.vocab_size,
        mask_id=mask_id,
        end_ids=(end_id,),
        banned_ids=tuple(token for token in range(mask_id + 1) if token != end_id),
        closing_ids=(end_id,),
        open_ended_tokens=512,
        block_size=8,
        tolerance=0.3,
        steps_per_token=1.0,
        max_canvas=1024,
        context=config.max_position_embeddings,
        examples=SMOL_EXAMPLES,
        fill_examples=SMOL_FILL_EXAMPLES,
    )
    layers = network(config, "model.", "lm_head.weight", card.vocabulary)
    return _blueprint(folder, card, tokenizer, read_chat_format(folder, tokenizer, SMOL_SYSTEM), layers, adapter)


def read_nemotron(folder: Path, name: str) -> Blueprint:
    config = read_config(folder / "config.json", NemotronConfig)
    tokenizer = Tokenizer(folder / "tokenizer.json")
    stated = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    # The base models' config and tokenizer name different ends.
    turn_end = tokenizer.control_ids.get(TokenizerConfig.of(folder).spellings["eos_token"])
    end_ids = tuple(dict.fromkeys(token for token in (turn_end, *stated) if token is not None))
    card = Card(
        name=name,
        scheme=CausalPrefix(),
        vocabulary=min(tokenizer.size, config.vocab_size),
        mask_id=config.mask_token_id,
        end_ids=end_ids,
        banned_ids=(config.mask_token_id,),
        closing_ids=end_ids[:1],
        neighbour_rule=False,
        open_ended_tokens=1024,
        block_size=config.block_size,
        steps_per_token=1.0,
        max_canvas=2048,
        context=config.max_position_embeddings,
    )
    if card.mask_id >= card.vocabulary:
        raise LoadError(
            f"tokenizer.json has no token {card.mask_id}, the mask: use the one that came with the weights."
        )
    layers = network(config, "encoder.", "diffusion_head.weight", card.vocabulary)
    adapter = folder / "linear_spec_lora"
    chat = read_chat_format(folder, tokenizer)
    return _blueprint(folder, card, tokenizer, chat, layers, adapter if adapter.is_dir() else None)


def _blueprint(
    folder: Path, card: Card, tokenizer: Tokenizer, chat: ChatFormat, layers: Network, adapter: Path | None
) -> Blueprint:
    files = TensorFiles.in_folder(folder)
    files.expect(layers.shapes)
    lora = Lora(adapter, layers) if adapter else None
    adapter_files = (adapter / "adapter_config.json", adapter / "adapter_model.safetensors") if adapter else ()
    return Blueprint(
        card=card,
        tokenizer=tokenizer,
        chat=chat,
        network=layers,
        weights=CheckpointWeights(files, lora),
        files=(folder / "config.json", folder / "tokenizer.json", *files.paths, *adapter_files),
    )


SMOL, NEMOTRON = Family(read_smol), Family(read_nemotron)
