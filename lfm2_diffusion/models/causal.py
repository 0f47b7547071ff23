"""`smol` and Nemotron: a causal prefix, then one bidirectional block."""

from pathlib import Path

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from lfm2_diffusion.decoding.schemes.causal import CausalPrefix
from lfm2_diffusion.errors import LoadError
from lfm2_diffusion.models.config import Card, FillExample
from lfm2_diffusion.models.files import read_config
from lfm2_diffusion.models.llama import LlamaConfig, network
from lfm2_diffusion.models.model import Blueprint, Family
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


def read_smol(source: Source, adapter: Path = SMOL_ADAPTER) -> Blueprint:
    config = read_config(source.folder / "config.json", LlamaConfig)
    tokenizer = source.tokenizer()
    mask_id, end_id = 16, 2  # the adapter was trained with these; the other ids up to 16 are unused control tokens
    card = Card(
        name=source.name,
        scheme=CausalPrefix(shifted=True, adapter_denoises=True),
        vocabulary=config.vocab_size,
        mask_id=mask_id,
        end_ids=(end_id,),
        banned_ids=tuple(token for token in range(mask_id + 1) if token != end_id),
        closing_ids=(end_id,),
        open_ended_tokens=512,
        block_size=8,
        threshold=0.2,
        tolerance=0.1,
        steps_per_token=1.0,
        max_canvas=1024,
        context=config.max_position_embeddings,
        examples=SMOL_EXAMPLES,
        fill_examples=SMOL_FILL_EXAMPLES,
    )
    layers = network(config, "model.", "lm_head.weight", card.vocabulary)
    return Blueprint.of(source, card, tokenizer, source.chat_format(tokenizer, SMOL_SYSTEM), layers, adapter)


def read_nemotron(source: Source) -> Blueprint:
    config = read_config(source.folder / "config.json", NemotronConfig)
    tokenizer = source.tokenizer()
    vocabulary = min(tokenizer.size, config.vocab_size)
    # The base models' config and tokenizer name different ends.
    turn_end = tokenizer.added_ids.get(source.tokenizer_config.spellings["eos_token"])
    if not (end_ids := source.end_ids((turn_end, *config.end_ids), vocabulary)):
        raise LoadError("The model names no end token: put eos_token_id in its config.json.")
    card = Card(
        name=source.name,
        scheme=CausalPrefix(),
        vocabulary=vocabulary,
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
    adapter = source.folder / "linear_spec_lora"
    chat = source.chat_format(tokenizer)
    return Blueprint.of(source, card, tokenizer, chat, layers, adapter if adapter.is_dir() else None)


SMOL, NEMOTRON = Family(read_smol), Family(read_nemotron)
