"""The open diffusion models on Llama's network: dllm's, SDAR, Fast-dLLM v2, Dream and LLaDA.

The defaults are their makers' own, but for blocks of 32 under full attention, which a CPU needs for the cache.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from lfm2_diffusion.decoding.denoiser import Denoiser
from lfm2_diffusion.decoding.masked.bidirectional import Bidirectional
from lfm2_diffusion.decoding.masked.block_causal import BlockCausal
from lfm2_diffusion.decoding.scheme import Scheme
from lfm2_diffusion.errors import LoadError
from lfm2_diffusion.models import llama, qwen_tokenizer
from lfm2_diffusion.models.config import ModelConfig
from lfm2_diffusion.models.files import read_config
from lfm2_diffusion.models.llama import network
from lfm2_diffusion.models.model import Architecture, Checkpoint
from lfm2_diffusion.models.source import Source

MASKS = ("<|mask|>", "<|MASK|>", "|<MASK>|", "<|mdm_mask|>")
ENDS = ("<|im_end|>", "<|eot_id|>", "<|endoftext|>")
EMPTY_THOUGHT = "<think>\n\n</think>\n\n"
HELPFUL = "You are a helpful assistant."
DREAM_CONTEXT = 2048  # its config says 131,072
# A block size, or a release's name that has none, which means 4.
SDAR_NAME = re.compile(r"-b(4|8|16|32|64)\b|SDAR-[\d.]+B-Chat(?=/|$)", re.IGNORECASE)
CHATML = (
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


class Qwen2Config(llama.Qwen2Config):
    mask_token_id: NonNegativeInt | None = None
    bd_size: PositiveInt | None = None  # the block, where it is stated
    diffusion_scheme: Literal["mdlm", "bd3lm"] | None = None  # ours: dllm's configs do not tell


class Qwen3Config(llama.Qwen3Config, Qwen2Config):
    pass


class LladaConfig(Qwen2Config):
    qkv_bias = False
    renamed: ClassVar[Mapping[str, str]] = {
        **{"embed_tokens": "wte", "norm": "ln_f", "layers": "blocks"},
        **{"input_layernorm": "attn_norm", "post_attention_layernorm": "ff_norm", "self_attn.o_proj": "attn_out"},
        **{f"self_attn.{part}_proj": f"{part}_proj" for part in "qkv"},
        **{"mlp.gate_proj": "ff_proj", "mlp.up_proj": "up_proj", "mlp.down_proj": "ff_out"},
    }

    vocab_size: PositiveInt = Field(validation_alias="embedding_size")
    hidden_size: PositiveInt = Field(validation_alias="d_model")
    intermediate_size: PositiveInt = Field(validation_alias="mlp_hidden_size")
    num_hidden_layers: PositiveInt = Field(validation_alias="n_layers")
    num_attention_heads: PositiveInt = Field(validation_alias="n_heads")
    num_key_value_heads: PositiveInt = Field(validation_alias="n_kv_heads")
    max_position_embeddings: PositiveInt = Field(validation_alias="max_sequence_length")
    tie_word_embeddings: bool = Field(default=False, validation_alias="weight_tying")
    rms_norm_eps: PositiveFloat = 1e-5
    block_type: Literal["llama"]
    include_bias: Literal[False] = False
    include_qkv_bias: Literal[False] = False
    attention_layer_norm: Literal[False] = False
    input_emb_norm: Literal[False] = False
    scale_logits: Literal[False] = False
    alibi: Literal[False] = False

    @model_validator(mode="before")
    @classmethod
    def _as_many_key_heads(cls, fields: Any) -> Any:
        return fields | {"n_kv_heads": fields.get("n_kv_heads") or fields.get("n_heads")}


def read_dllm(kind: type[Qwen2Config], source: Source) -> Checkpoint:
    hf_config = read_config(source.folder / "config.json", kind)
    named = re.findall("mdlm|bd3lm", str(source.folder.absolute()).lower())
    if not (scheme := hf_config.diffusion_scheme or "".join(named[-1:])):
        raise LoadError(
            "dllm's two kinds of model have the same files: put mdlm or bd3lm in the folder's name, "
            'or as "diffusion_scheme" in its config.json.'
        )
    checkpoint = _read(source, hf_config, _whole_canvas if scheme == "mdlm" else partial(_in_blocks, grid=32))
    thought = checkpoint.tokenizer.encode_marked(EMPTY_THOUGHT) if hf_config.qk_norm else ()
    return replace(checkpoint, config=replace(checkpoint.config, empty_thought_ids=tuple(thought)))


def read_sdar(source: Source) -> Checkpoint:
    hf_config = read_config(source.folder / "config.json", Qwen3Config)
    named = [int(size or 4) for size in SDAR_NAME.findall(source.folder.absolute().as_posix())]
    if not (grid := hf_config.bd_size or (named[-1] if named else None)):
        raise LoadError(
            "SDAR's models have the same files whatever their block size: end the folder's name in that size, as -b4 "
            'or -b16, or put it as "bd_size" in its config.json.'
        )
    return _read(source, hf_config, partial(_in_blocks, grid=grid), block_size=grid, threshold=0.85)


def read_fast(source: Source) -> Checkpoint:
    hf_config = read_config(source.folder / "config.json", Qwen2Config)
    scheme = partial(_in_blocks, grid=hf_config.bd_size or 32, logit_shift=1)
    return _read(source, hf_config, scheme, HELPFUL, block_size=8, threshold=0.9)


def read_dream(source: Source) -> Checkpoint:
    hf_config = read_config(source.folder / "config.json", Qwen2Config)
    scheme = partial(_whole_canvas, logit_shift=1, timed=True)
    max_model_len = min(hf_config.max_position_embeddings, DREAM_CONTEXT)
    return _read(source, hf_config, scheme, HELPFUL, order="entropy", max_model_len=max_model_len)


def read_llada(source: Source) -> Checkpoint:
    return _read(source, read_config(source.folder / "config.json", LladaConfig), _whole_canvas)


def _whole_canvas(mask_id: int, logit_shift: int = 0, timed: bool = False) -> Scheme:
    return Bidirectional(Denoiser(mask_id, logit_shift), timed=timed)


def _in_blocks(mask_id: int, grid: int, logit_shift: int = 0) -> Scheme:
    return BlockCausal(Denoiser(mask_id, logit_shift, grid=grid))


def _read(
    source: Source, hf_config: Qwen2Config, scheme: Callable[[int], Scheme], system: str | None = None, **changes: Any
) -> Checkpoint:
    """`scheme` is given the mask's id. `changes` are to the usual config."""
    tokenizer = qwen_tokenizer.read(source)
    added, vocab_size = tokenizer.added_ids, min(tokenizer.size, hf_config.vocab_size)
    mask_id = hf_config.mask_token_id or next((added[mask] for mask in MASKS if mask in added), vocab_size)
    eos_token_ids = source.eos_token_ids((*map(added.get, ENDS), *hf_config.eos_token_ids), vocab_size)
    if mask_id >= vocab_size or not eos_token_ids:
        raise LoadError("The tokenizer has no mask or no end token: use the files that came with the weights.")
    config = ModelConfig(
        name=source.name,
        scheme=scheme(mask_id),
        vocab_size=vocab_size,
        blank_id=mask_id,
        eos_token_ids=eos_token_ids,
        suppress_tokens=(mask_id,),
        closing_ids=eos_token_ids[:1],
        neighbour_rule=False,
        max_tokens=128,
        open_ended_tokens=512,
        block_size=32,
        steps_per_token=1.0,
        threshold=1.0,
        max_canvas=1024,
        max_model_len=hf_config.max_position_embeddings,
    )
    prefix, head = ("model.transformer.", "model.transformer.ff_out") if hf_config.renamed else ("model.", "lm_head")
    chat = source.chat_template(tokenizer, system, CHATML if "<|im_start|>" in added else "")
    layers = network(hf_config, prefix, f"{head}.weight", vocab_size)
    return Checkpoint.of(source, replace(config, **changes), tokenizer, chat, layers)


READERS: dict[str, Callable[[Source], Checkpoint]] = {
    "a2d-qwen3": partial(read_dllm, Qwen3Config),
    "a2d-qwen2": partial(read_dllm, Qwen2Config),
    "sdar": read_sdar,
    "Fast_dLLM_Qwen": read_fast,
    "Dream": read_dream,
    "llada": read_llada,
}
FAMILIES = {kind: Architecture(read, more_files=qwen_tokenizer.FILES) for kind, read in READERS.items()}
