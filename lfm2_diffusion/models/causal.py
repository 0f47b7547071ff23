"""Causal chat models: Llama, Qwen2 and Qwen3. One that `convert` has given a LoRA denoises too."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, PositiveInt, model_validator

from lfm2_diffusion.decoding.causal.scheme import Causal
from lfm2_diffusion.decoding.denoiser import Denoiser
from lfm2_diffusion.errors import LoadError, RequestError
from lfm2_diffusion.models import drafts_file, llama, llama_tokenizer, qwen_tokenizer
from lfm2_diffusion.models.config import ModelConfig
from lfm2_diffusion.models.conversion import Conversion
from lfm2_diffusion.models.files import read_config
from lfm2_diffusion.models.model import Architecture, Checkpoint, Use
from lfm2_diffusion.models.source import Source
from lfm2_diffusion.text.chat import ChatTemplate
from lfm2_diffusion.text.tokenizer import Tokenizer

THOUGHT_START, THOUGHT_END = "<think>", "</think>"


class _Causal(BaseModel):
    is_causal: Literal[True] | None = None

    @model_validator(mode="before")
    @classmethod
    def _as_many_key_heads(cls, fields: Any) -> Any:
        """Where their number is null, or is left out by a type that has no default for it."""
        if isinstance(fields, dict) and not fields.get(key := "num_key_value_heads", cls.model_fields[key].default):
            return fields | {key: fields.get("num_attention_heads")}
        return fields


# A key that is left out has the default of `transformers` for that type.
class LlamaConfig(_Causal, llama.LlamaConfig):
    num_key_value_heads: PositiveInt = 0
    max_position_embeddings: PositiveInt = 2048
    attention_bias: Literal[False] | None = None
    mlp_bias: Literal[False] | None = None


class Qwen2Config(_Causal, llama.Qwen2Config):
    num_key_value_heads: PositiveInt = 32
    max_position_embeddings: PositiveInt = 32768


class Qwen3Config(llama.Qwen3Config, Qwen2Config):
    num_key_value_heads: PositiveInt = 32
    max_position_embeddings: PositiveInt = 32768


def vet(kind: type[llama.LlamaConfig], folder: Path, use: Use) -> None:
    read_config(folder / "config.json", kind)


def read(kind: type[llama.LlamaConfig], source: Source) -> Checkpoint:
    hf_config = read_config(source.folder / "config.json", kind)
    converted = Conversion.of(source.conversion) if source.conversion else None
    tokenizer = (qwen_tokenizer if issubclass(kind, Qwen2Config) else llama_tokenizer).read(source)
    chat = source.chat_template(tokenizer, converted.system if converted else None)
    vocab_size = min(tokenizer.size, hf_config.vocab_size)
    stated = (tokenizer.added_ids.get(source.tokenizer_config.spellings["eos_token"]), *hf_config.eos_token_ids)
    if not (eos_token_ids := source.eos_token_ids((_turn_end(chat, tokenizer), *stated), vocab_size)):
        raise LoadError("The model names no end token: put eos_token_id in its config.json.")
    config = ModelConfig(
        name=source.name,
        scheme=Causal(),
        vocab_size=vocab_size,
        blank_id=tokenizer.size,  # no token has it
        eos_token_ids=eos_token_ids,
        suppress_tokens=(),
        closing_ids=eos_token_ids[:1],
        open_ended_tokens=1024,
        order="left_to_right",
        block_size=1,
        steps_per_token=1.0,
        threshold=1.0,
        max_canvas=1024,
        max_model_len=hf_config.max_position_embeddings,
    )
    layers = llama.network(hf_config, "model.", "lm_head.weight", vocab_size)
    config = _with_thoughts(config, thought, source) if (thought := _empty_thought(chat, tokenizer)) else config
    if not (converted and source.conversion):
        return Checkpoint.of(source, config, tokenizer, chat, layers)
    name = Path(source.origin).name if Path(source.origin).is_absolute() else source.origin
    plain = replace(source, conversion=None), replace(config, name=name), tokenizer, source.chat_template(tokenizer)
    config = _with_denoiser(config, converted, source.conversion)
    checkpoint = Checkpoint.of(source, config, tokenizer, chat, layers, source.conversion)
    return replace(checkpoint, base=Checkpoint.of(*plain, layers))


def _turn_end(chat: ChatTemplate, tokenizer: Tokenizer) -> int | None:
    """The control token that the template puts right after an answer. A config often names only the document's end."""
    try:
        first = tokenizer.encode_marked(chat.closing(), is_start=False)[:1]
    except RequestError:
        return None
    return next((token for token in first if token in tokenizer.control_ids.values()), None)


def _empty_thought(chat: ChatTemplate, tokenizer: Tokenizer) -> list[int]:
    """What, after the prompt, makes a model that thinks by default answer at once. Empty for any other model."""
    try:
        usual, direct = (chat.encode([("user", "Hi")], options) for options in ({}, {"enable_thinking": False}))
    except RequestError:
        return []
    if direct[: len(usual)] == usual and THOUGHT_END in tokenizer.decode(direct[len(usual) :]):
        return direct[len(usual) :]
    if tokenizer.decode(usual).rstrip().endswith(THOUGHT_START):  # the template opens the thought, and has no switch
        return tokenizer.encode_marked(f"\n{THOUGHT_END}\n\n", is_start=False)
    return []


def _with_thoughts(config: ModelConfig, empty_thought: list[int], source: Source) -> ModelConfig:
    """A thought takes hundreds of tokens before the answer begins."""
    return replace(
        config,
        thinks=True,
        thinking_defaults=source.sampling(),
        empty_thought_ids=tuple(empty_thought),
        max_tokens=min(1024, config.max_model_len // 2),
        open_ended_tokens=min(2048, config.max_model_len // 2),
        max_canvas=4096,
    )


def _with_denoiser(config: ModelConfig, converted: Conversion, folder: Path) -> ModelConfig:
    denoiser = Denoiser(converted.mask_id, converted.logit_shift, use_lora=True)
    return replace(
        converted.applied_to(config),
        scheme=Causal(denoiser, drafts_file.read(folder, config.vocab_size)),
        blank_id=converted.mask_id,
        order="confidence",
        tolerance=converted.tolerance,
    )


FAMILIES = {
    name: Architecture(partial(read, kind), partial(vet, kind), more_files, converts=True)
    for name, kind, more_files in (
        ("llama", LlamaConfig, ()),
        ("qwen2", Qwen2Config, qwen_tokenizer.FILES),
        ("qwen3", Qwen3Config, qwen_tokenizer.FILES),
    )
}
