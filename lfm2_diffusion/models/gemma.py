"""DiffusionGemma's checkpoint. Its network is that of `transformers`, an optional extra."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from pydantic import BaseModel, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from lfm2_diffusion.backends.backend import Backend
from lfm2_diffusion.decoding.masked.uniform_noise import UniformNoise
from lfm2_diffusion.errors import LoadError
from lfm2_diffusion.fields import NullIsDefault
from lfm2_diffusion.models import lora
from lfm2_diffusion.models.config import SPACE_STEPS, ModelConfig
from lfm2_diffusion.models.files import TensorFiles, read_config
from lfm2_diffusion.models.model import Architecture, Model, Use
from lfm2_diffusion.models.source import Source

OLDEST_TRANSFORMERS = (5, 27)
# The network knows no mask. Callers mark open slots with this token, and those get noise.
MASK = "<mask>"
TURN_END, THOUGHT_START, THOUGHT_END = "<turn|>", "<|channel>", "<channel|>"
REFUSALS: dict[Use, str] = {
    "int8": "This model has no int8 form: set LFM2_BACKEND to float or cuda.",
    "check": "Another library runs this model, so there is nothing of ours to compare: check another model.",
    "bench": "Another library runs this model, so its passes cannot be timed here: bench another model.",
}


class TextConfig(BaseModel):
    vocab_size: PositiveInt = 262_144
    max_position_embeddings: PositiveInt = 131_072
    use_bidirectional_attention: Literal["vision"] | None = None


class GemmaConfig(BaseModel):
    text_config: TextConfig
    canvas_length: PositiveInt = 256


class SamplerConfig(BaseModel):
    entropy_bound: PositiveFloat = 0.1


class GenerationConfig(NullIsDefault):
    """The defaults are the library's."""

    eos_token_id: NonNegativeInt | list[NonNegativeInt] = 1
    max_denoising_steps: PositiveInt = 48
    t_max: PositiveFloat = 0.8
    t_min: NonNegativeFloat = 0.4
    sampler_config: SamplerConfig = SamplerConfig()
    stability_threshold: NonNegativeInt = 1
    confidence_threshold: PositiveFloat = 0.005

    @property
    def schedule(self) -> UniformNoise:
        return UniformNoise(
            steps=self.max_denoising_steps,
            hottest=self.t_max,
            coldest=self.t_min,
            entropy_bound=self.sampler_config.entropy_bound,
            stable_steps=self.stability_threshold,
            finished_entropy=self.confidence_threshold,
        )


@dataclass(frozen=True, kw_only=True)
class Gemma(Model):
    def unquantized(self, gpu: bool) -> Backend:
        from lfm2_diffusion.backends.gemma import GemmaBackend  # takes seconds, and needs the extra

        return GemmaBackend(self.files[0].parent, *((torch.bfloat16, "cuda") if gpu else (torch.float32, "cpu")))


def vet(folder: Path, use: Use) -> None:
    if use in REFUSALS:
        raise LoadError(REFUSALS[use])
    mend = "install lfm2-diffusion with its extra [gemma]"
    try:
        from transformers import __version__
    except ImportError as error:
        raise LoadError(f"DiffusionGemma needs the library transformers: {mend}.") from error
    if tuple(map(int, __version__.split(".")[:2])) < OLDEST_TRANSFORMERS:
        raise LoadError(f"DiffusionGemma needs a later transformers than {__version__}: {mend}.")


def read(source: Source) -> Gemma:
    if source.merged_lora:
        raise LoadError(f"We cannot apply an adapter to DiffusionGemma: {lora.MEND}.")
    folder = source.folder
    hf_config = read_config(folder / "config.json", GemmaConfig)
    stated = folder / "generation_config.json"
    generation = read_config(stated, GenerationConfig) if stated.exists() else GenerationConfig()
    tokenizer = source.tokenizer()
    tokenizer.reserve({MASK, TURN_END} & tokenizer.added_ids.keys())
    controls = tokenizer.control_ids
    if {
        MASK,
        TURN_END,
        THOUGHT_START,
        THOUGHT_END,
    } - controls.keys() or tokenizer.size > hf_config.text_config.vocab_size:
        raise LoadError("tokenizer.json is not DiffusionGemma's: use the one that came with the weights.")
    ends = generation.eos_token_id if isinstance(generation.eos_token_id, list) else [generation.eos_token_id]
    block = hf_config.canvas_length
    config = ModelConfig(
        name=source.name,
        scheme=generation.schedule,
        vocab_size=hf_config.text_config.vocab_size,
        blank_id=controls[MASK],
        eos_token_ids=tuple(dict.fromkeys((controls[TURN_END], *ends))),
        suppress_tokens=(),
        empty_thought_ids=(controls[THOUGHT_START], *tokenizer.encode("thought\n"), controls[THOUGHT_END]),
        closing_ids=(controls[TURN_END],),
        max_tokens=block,
        open_ended_tokens=1024,
        block_size=block,
        steps_per_token=generation.max_denoising_steps / block,
        space_steps=SPACE_STEPS,
        threshold=1.0,
        max_canvas=2048,
        max_model_len=hf_config.text_config.max_position_embeddings,
    )
    return Gemma(
        config=config,
        tokenizer=tokenizer,
        chat=source.chat_template(tokenizer),
        files=(folder / "config.json", folder / "tokenizer.json", *TensorFiles.in_folder(folder).paths),
    )


FAMILY = Architecture(read, vet)
