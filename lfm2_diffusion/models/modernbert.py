"""ModernBERT (arXiv 2412.13663): an encoder whose layers see the whole text or a window of it, in turn."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Literal, Self

from pydantic import PositiveFloat, PositiveInt, model_validator

from lfm2_diffusion.backends.network import Attention, Layer, Linear, Network, Norm
from lfm2_diffusion.fields import NullIsDefault
from lfm2_diffusion.models import tagged_chat
from lfm2_diffusion.models.config import FillExample, ModelConfig
from lfm2_diffusion.models.conversion import Conversion
from lfm2_diffusion.models.files import read_config
from lfm2_diffusion.models.model import Architecture, Checkpoint, Use
from lfm2_diffusion.models.rotary import RopeParameters, RotaryConfig
from lfm2_diffusion.models.source import Source
from lfm2_diffusion.models.wording import CLOZE
from lfm2_diffusion.text.chat import ChatTemplate
from lfm2_diffusion.text.tokenizer import Tokenizer

LayerType = Literal["full_attention", "sliding_attention"]

CONTROLS = ("[CLS]", "[MASK]", "[PAD]", "[SEP]")
NEVER_WRITTEN = re.compile(r"\[(CLS|MASK|UNK|unused\d+)\]|<\|.+\|>|\|\|\|\w+\|\|\|")
# Without a chat format, the messages are paragraphs of one text.
PLAIN_TEMPLATE = "[CLS]{% for message in messages if message.content %}{{ message.content + '\\n' }}{% endfor %}"
PLAIN_EXAMPLES = ("The ___ of France is ___.", "Bees collect ___ from ___ and turn it into ___.")


class ModernBertConfig(NullIsDefault):
    """A key that is left out has the default of `transformers`."""

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    max_position_embeddings: PositiveInt = 8192
    norm_eps: PositiveFloat = 1e-5
    layer_types: tuple[LayerType, ...] = ()
    global_attn_every_n_layers: PositiveInt = 3
    local_attention: PositiveInt = 128  # both sides together
    rope_parameters: dict[LayerType, RopeParameters] = {}  # noqa: RUF012
    global_rope_theta: PositiveFloat = 160_000.0
    local_rope_theta: PositiveFloat = 10_000.0
    decoder_bias: bool = True
    tie_word_embeddings: bool = True

    hidden_activation: Literal["gelu"] = "gelu"
    classifier_activation: Literal["gelu"] = "gelu"
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False
    norm_bias: Literal[False] = False
    classifier_bias: Literal[False] = False
    rope_scaling: None = None

    @model_validator(mode="after")
    def _sizes_fit(self) -> Self:
        if self.hidden_size % (2 * self.num_attention_heads) or self.local_attention < 2:
            raise ValueError("the heads do not divide the hidden size, or the window is empty")
        if len(self.layer_types) not in (0, self.num_hidden_layers):
            raise ValueError("layer_types must have an entry for each layer")
        return self

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_attention_heads

    def slides(self, layer: int) -> bool:
        if self.layer_types:
            return self.layer_types[layer] == "sliding_attention"
        return bool(layer % self.global_attn_every_n_layers)

    def rotary_config(self, kind: LayerType) -> RotaryConfig:
        return RotaryConfig(
            rope_parameters=self.rope_parameters.get(kind),
            rope_theta=self.global_rope_theta if kind == "full_attention" else self.local_rope_theta,
            max_position_embeddings=self.max_position_embeddings,
        )


def network(hf_config: ModernBertConfig) -> Network:
    width, ffn, heads = hf_config.hidden_size, hf_config.intermediate_size, hf_config.num_attention_heads

    def norm(module: str) -> Norm:
        return Norm(f"{module}.weight", hf_config.norm_eps, centred=True)

    def layer(index: int) -> Layer:
        name, slides = f"model.layers.{index}", hf_config.slides(index)
        window = hf_config.local_attention // 2 if slides else 0
        return Layer(
            Linear({f"{name}.attn.Wqkv.weight": 3 * width}, width, norm(f"{name}.attn_norm") if index else None),
            Attention(heads, heads, hf_config.head_dim, rotary=int(slides), window=window),
            Linear({f"{name}.attn.Wo.weight": width}, width),
            Linear({f"{name}.mlp.Wi.weight": 2 * ffn}, width, norm(f"{name}.mlp_norm"), gated=True, gelu=True),
            Linear({f"{name}.mlp.Wo.weight": width}, ffn),
        )

    embedding = "model.embeddings.tok_embeddings.weight"
    head = {embedding if hf_config.tie_word_embeddings else "decoder.weight": hf_config.vocab_size}
    kinds: tuple[LayerType, ...] = ("full_attention", "sliding_attention")
    return Network(
        embedding=embedding,
        table_rows=hf_config.vocab_size,
        embedding_norm=norm("model.embeddings.norm"),
        layers=tuple(map(layer, range(hf_config.num_hidden_layers))),
        head_dense=Linear({"head.dense.weight": width}, width, norm("model.final_norm"), gelu=True),
        lm_head=Linear(head, width, norm("head.norm"), biases=("decoder.bias",) * hf_config.decoder_bias),
        rotaries=tuple(hf_config.rotary_config(kind).rotary(hf_config.head_dim) for kind in kinds),
    )


def read(source: Source) -> Checkpoint:
    hf_config, tokenizer = read_config(source.folder / "config.json", ModernBertConfig), source.tokenizer()
    converted = Conversion.of(source.conversion) if source.conversion else None
    chat, config = as_chat_model(source, tokenizer, converted.system if converted else None)
    if converted:
        config = converted.applied_to(config)
    elif not source.template():
        chat, config = ChatTemplate(tokenizer, PLAIN_TEMPLATE), _without_chat(config, tokenizer.control_ids["[SEP]"])
    return Checkpoint.of(source, config, tokenizer, chat, network(hf_config), source.conversion)


def as_chat_model(source: Source, tokenizer: Tokenizer, system: str | None) -> tuple[ChatTemplate, ModelConfig]:
    hf_config = read_config(source.folder / "config.json", ModernBertConfig)
    controls, vocab_size = tagged_chat.Controls.of(tokenizer, *CONTROLS), hf_config.vocab_size
    chat, config = tagged_chat.read(source, tokenizer, controls, vocab_size, hf_config.max_position_embeddings, system)
    unwritten = [token for spelling, token in tokenizer.added_ids.items() if NEVER_WRITTEN.fullmatch(spelling)]
    suppressed = {token for token in unwritten if token < vocab_size}.union(range(tokenizer.size, vocab_size))
    return chat, replace(config, suppress_tokens=tuple(sorted(suppressed.difference(config.eos_token_ids))))


def _without_chat(config: ModelConfig, end_id: int) -> ModelConfig:
    return replace(
        config,
        chats=False,
        wording=CLOZE,
        eos_token_ids=(end_id,),
        padding_ids=(),
        end_markers=(),
        closing_ids=(end_id,),
        tidy=False,
        fill_examples=tuple(FillExample("", text) for text in PLAIN_EXAMPLES),
    )


def vet(folder: Path, use: Use) -> None:
    read_config(folder / "config.json", ModernBertConfig)


FAMILY = Architecture(read, vet, converts=True)
