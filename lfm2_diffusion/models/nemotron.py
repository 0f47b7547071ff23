"""Nemotron-Labs-Diffusion: a causal model that denoises a block with its own weights."""

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from lfm2_diffusion.decoding.causal.scheme import Causal
from lfm2_diffusion.decoding.denoiser import Denoiser
from lfm2_diffusion.errors import LoadError
from lfm2_diffusion.models.config import ModelConfig
from lfm2_diffusion.models.files import read_config
from lfm2_diffusion.models.llama import LlamaConfig, network
from lfm2_diffusion.models.model import Architecture, Checkpoint
from lfm2_diffusion.models.source import Source


class NemotronConfig(LlamaConfig):
    head_dim: PositiveInt | None = 128
    rms_norm_eps: PositiveFloat = 1e-5
    rope_theta: PositiveFloat = 1e6
    mask_token_id: NonNegativeInt
    block_size: PositiveInt = 32


def read(source: Source) -> Checkpoint:
    hf_config = read_config(source.folder / "config.json", NemotronConfig)
    tokenizer = source.tokenizer()
    vocab_size = min(tokenizer.size, hf_config.vocab_size)
    # The base models' config and tokenizer name different ends.
    turn_end = tokenizer.added_ids.get(source.tokenizer_config.spellings["eos_token"])
    if not (eos_token_ids := source.eos_token_ids((turn_end, *hf_config.eos_token_ids), vocab_size)):
        raise LoadError("The model names no end token: put eos_token_id in its config.json.")
    config = ModelConfig(
        name=source.name,
        scheme=Causal(Denoiser(hf_config.mask_token_id)),
        vocab_size=vocab_size,
        blank_id=hf_config.mask_token_id,
        eos_token_ids=eos_token_ids,
        suppress_tokens=(hf_config.mask_token_id,),
        closing_ids=eos_token_ids[:1],
        neighbour_rule=False,
        open_ended_tokens=1024,
        block_size=hf_config.block_size,
        steps_per_token=1.0,
        max_canvas=2048,
        max_model_len=hf_config.max_position_embeddings,
    )
    if config.blank_id >= config.vocab_size:
        raise LoadError(
            f"tokenizer.json has no token {config.blank_id}, the mask: use the one that came with the weights."
        )
    layers = network(hf_config, "encoder.", "diffusion_head.weight", config.vocab_size)
    adapter = source.folder / "linear_spec_lora"
    chat = source.chat_template(tokenizer)
    return Checkpoint.of(source, config, tokenizer, chat, layers, adapter if adapter.is_dir() else None)


FAMILY = Architecture(read)
