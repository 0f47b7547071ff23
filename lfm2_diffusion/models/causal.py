"""`smol` and Nemotron: a causal prefix, then one bidirectional block."""

from pathlib import Path

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from lfm2_diffusion.decoding.denoiser import Denoiser
from lfm2_diffusion.decoding.schemes.causal import Causal
from lfm2_diffusion.errors import LoadError
from lfm2_diffusion.models.config import FillExample, ModelConfig
from lfm2_diffusion.models.files import read_config
from lfm2_diffusion.models.llama import LlamaConfig, network
from lfm2_diffusion.models.model import Architecture, Checkpoint
from lfm2_diffusion.models.source import Ends, Source

SMOL_ADAPTER = Path(__file__).with_name("smol_adapter")
# The template's own default makes this small model refuse and ramble.
SMOL_SYSTEM = "Answer the question directly and concisely."
SMOL_EXAMPLES = (
    "Explain in one sentence what bees do.",
    "Name the planets in order from the Sun.",
    "Write a Python function that checks if a number is even.",
    "What are the colours of the rainbow?",
)
SMOL_FILL_EXAMPLES = (
    FillExample("What do bees do?", "Bees collect ___ from ___ and turn it into ___."),
    FillExample("Tell me a story.", "Once upon a time, a ____ lived in a ____ by the sea."),
    FillExample("What is the capital of France?", "The ___ of France is ___."),
)


class NemotronConfig(LlamaConfig, Ends):
    head_dim: PositiveInt | None = 128
    rms_norm_eps: PositiveFloat = 1e-5
    rope_theta: PositiveFloat = 1e6
    mask_token_id: NonNegativeInt
    block_size: PositiveInt = 32


def read_smol(source: Source, adapter: Path = SMOL_ADAPTER) -> Checkpoint:
    hf_config = read_config(source.folder / "config.json", LlamaConfig)
    tokenizer = source.tokenizer()
    mask_id, end_id = 16, 2  # the adapter was trained with these; the other ids up to 16 are unused control tokens
    config = ModelConfig(
        name=source.name,
        scheme=Causal(Denoiser(mask_id, logit_shift=1, use_lora=True)),
        vocab_size=hf_config.vocab_size,
        blank_id=mask_id,
        eos_token_ids=(end_id,),
        suppress_tokens=tuple(token for token in range(mask_id + 1) if token != end_id),
        closing_ids=(end_id,),
        open_ended_tokens=512,
        block_size=8,
        threshold=0.2,
        tolerance=0.1,
        steps_per_token=1.0,
        max_canvas=1024,
        max_model_len=hf_config.max_position_embeddings,
        examples=SMOL_EXAMPLES,
        fill_examples=SMOL_FILL_EXAMPLES,
    )
    layers = network(hf_config, "model.", "lm_head.weight", config.vocab_size)
    return Checkpoint.of(source, config, tokenizer, source.chat_template(tokenizer, SMOL_SYSTEM), layers, adapter)


def read_nemotron(source: Source) -> Checkpoint:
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


SMOL, NEMOTRON = Architecture(read_smol), Architecture(read_nemotron)
