"""Causal chat models: Llama, Qwen2 and Qwen3. One that `convert` has given a LoRA denoises too."""

from dataclasses import replace
from functools import partial

from lfm2_diffusion.decoding.denoiser import Denoiser
from lfm2_diffusion.decoding.schemes.causal import Causal
from lfm2_diffusion.errors import LoadError, RequestError
from lfm2_diffusion.models import conversion, qwen_tokenizer
from lfm2_diffusion.models.config import ModelConfig
from lfm2_diffusion.models.conversion import Conversion
from lfm2_diffusion.models.files import read_config
from lfm2_diffusion.models.llama import LlamaConfig, Qwen2Config, Qwen3Config, network
from lfm2_diffusion.models.model import Architecture, Checkpoint
from lfm2_diffusion.models.source import Source
from lfm2_diffusion.text.chat import ChatTemplate
from lfm2_diffusion.text.tokenizer import Tokenizer


def read(kind: type[LlamaConfig], source: Source) -> Checkpoint:
    hf_config = read_config(source.folder / "config.json", kind)
    converted = Conversion.of(source.conversion) if source.conversion else None
    tokenizer = qwen_tokenizer.read(source) if issubclass(kind, Qwen2Config) else source.tokenizer()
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
        open_ended_tokens=512,
        block_size=8,
        steps_per_token=1.0,
        max_canvas=1024,
        max_model_len=hf_config.max_position_embeddings,
    )
    layers = network(hf_config, "model.", "lm_head.weight", vocab_size)
    config = _with_denoiser(config, converted) if converted else config
    return Checkpoint.of(source, config, tokenizer, chat, layers, source.conversion)


def _turn_end(chat: ChatTemplate, tokenizer: Tokenizer) -> int | None:
    """The control token that the template puts right after an answer. A config often names only the document's end."""
    try:
        first = tokenizer.encode_marked(chat.closing())[:1]
    except RequestError:
        return None
    return next((token for token in first if token in tokenizer.control_ids.values()), None)


def _with_denoiser(config: ModelConfig, converted: Conversion) -> ModelConfig:
    suppress_tokens = tuple(sorted({converted.mask_id, *converted.suppress_tokens}))
    if suppress_tokens[-1] >= config.vocab_size or converted.mask_id in config.eos_token_ids:
        raise LoadError(f"The ids in {conversion.FILE} do not suit the tokenizer of {converted.base}: check its base.")
    return replace(
        config,
        scheme=Causal(Denoiser(converted.mask_id, converted.logit_shift, use_lora=True)),
        blank_id=converted.mask_id,
        suppress_tokens=suppress_tokens,
        block_size=converted.block_size,
        threshold=converted.threshold,
        tolerance=converted.tolerance,
        examples=converted.examples or config.examples,
        fill_examples=converted.fill_examples or config.fill_examples,
    )


FAMILIES = {
    "llama": Architecture(partial(read, LlamaConfig), converts=True),
    "qwen2": Architecture(partial(read, Qwen2Config), more_files=qwen_tokenizer.FILES, converts=True),
    "qwen3": Architecture(partial(read, Qwen3Config), more_files=qwen_tokenizer.FILES, converts=True),
}
