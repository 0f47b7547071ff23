"""`diffusion_config.json`: what makes a PEFT folder the denoiser of a model, and not a fine-tune of it.

Users keep these files, so every later release must read format 1.
"""

import logging
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Final, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt

from lfm2_diffusion.errors import LoadError
from lfm2_diffusion.models.config import FillExample, ModelConfig
from lfm2_diffusion.models.files import read_config

FILE = "diffusion_config.json"
FORMAT: Final = 1
NO_DENOISER = "This model only writes from the left, until `lfm2-diffusion convert MODEL OUT` teaches it to denoise"
NO_CHAT = "This model has no chat format, until `lfm2-diffusion convert MODEL OUT` teaches it one"


class _Version(BaseModel):
    model_config = ConfigDict(extra="allow")

    format: PositiveInt


class Conversion(BaseModel):
    format: Literal[1]
    base: str = Field(min_length=1)  # a Hub id or a folder
    revision: str | None = None

    mask_id: NonNegativeInt
    logit_shift: Literal[0, 1] = 1
    suppress_tokens: tuple[NonNegativeInt, ...] = ()  # besides the mask
    block_size: int = Field(default=8, ge=1, le=256)
    threshold: float = Field(default=0.2, ge=0, le=1)
    tolerance: float = Field(default=0.1, ge=0, le=1)

    system: str | None = None  # for a chat that has none, in place of the template's own
    examples: tuple[str, ...] = ()  # for the page
    fill_examples: tuple[FillExample, ...] = ()

    def applied_to(self, config: ModelConfig) -> ModelConfig:
        """What it says for every kind of model."""
        suppress_tokens = tuple(sorted({self.mask_id, *self.suppress_tokens, *config.suppress_tokens}))
        if suppress_tokens[-1] >= config.vocab_size or self.mask_id in config.eos_token_ids:
            raise LoadError(f"The ids in {FILE} do not suit the tokenizer of {self.base}: check its base.")
        return replace(
            config,
            suppress_tokens=suppress_tokens,
            block_size=self.block_size,
            threshold=self.threshold,
            examples=self.examples or config.examples,
            fill_examples=self.fill_examples or config.fill_examples,
        )

    @classmethod
    def of(cls, folder: Path) -> "Conversion":
        if (stated := read_config(folder / FILE, _Version)).format > FORMAT:
            raise LoadError(f"The model's {FILE} has format {stated.format}, which a later release wrote: upgrade.")
        for key in sorted((stated.model_extra or {}).keys() - cls.model_fields.keys()):
            _warn_unknown(folder, key)
        return read_config(folder / FILE, cls)


@cache
def _warn_unknown(folder: Path, key: str) -> None:
    """Once, though the file is read several times."""
    known = ", ".join(Conversion.model_fields)
    logging.getLogger(__name__).warning("The %s of %s has %r, which is none of %s.", FILE, folder.name, key, known)
