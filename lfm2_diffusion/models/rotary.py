"""The rotary part of a config: plain, linear, Llama 3's, or YaRN with Llama 4's query scaling."""

import math
from typing import Any, Literal, Self

from pydantic import AliasChoices, BaseModel, Field, PositiveFloat, PositiveInt, model_validator

from lfm2_diffusion.backends.network import Rotary


class RopeParameters(BaseModel):
    rope_type: Literal["default", "linear", "llama3", "yarn"] = Field(
        default="default", validation_alias=AliasChoices("rope_type", "type")
    )
    rope_theta: PositiveFloat | None = None
    partial_rotary_factor: Literal[1] | None = None
    factor: PositiveFloat = 1.0
    original_max_position_embeddings: PositiveInt | None = None
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    truncate: Literal[True] = True
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    llama_4_scaling_beta: float = 0.0

    @model_validator(mode="before")
    @classmethod
    def _same_in_all_layers(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and any(isinstance(value, dict) for value in fields.values()):
            raise ValueError("they differ by the kind of layer")
        return fields

    @model_validator(mode="after")
    def _bands_in_order(self) -> Self:
        if self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("high_freq_factor must be above low_freq_factor")
        return self


class RotaryConfig(BaseModel):
    """Newer files nest theta under `rope_parameters`. Older ones have it flat, beside `rope_scaling`."""

    rope_parameters: RopeParameters | None = None
    rope_scaling: RopeParameters | None = None
    rope_theta: PositiveFloat = 1e4  # as in `transformers`, where an architecture has no default of its own
    partial_rotary_factor: Literal[1] | None = None
    rope_interleaved: Literal[False] | None = None
    max_position_embeddings: PositiveInt
    original_max_position_embeddings: PositiveInt | None = None

    def rotary(self, head_dim: int) -> Rotary:
        stated = (rope for rope in (self.rope_scaling, self.rope_parameters) if rope and rope.model_fields_set)
        rope = next(stated, RopeParameters())
        theta = rope.rope_theta or self.rope_theta
        original = self.original_max_position_embeddings or rope.original_max_position_embeddings
        trained = original or self.max_position_embeddings
        frequencies = [theta ** (-2 * pair / head_dim) for pair in range(head_dim // 2)]
        # Fast pairs keep their frequency, slow ones are stretched by the factor, and a ramp joins the two.
        match rope.rope_type:
            case "yarn":
                ramp = _yarn_ramp(rope, head_dim, theta, trained)
            case "llama3":
                slow, fast = rope.low_freq_factor, rope.high_freq_factor
                ramp = [(fast - trained * plain / (2 * math.pi)) / (fast - slow) for plain in frequencies]
            case kind:
                ramp = [float(kind == "linear")] * len(frequencies)
        shares = (min(max(share, 0), 1) for share in ramp)
        scaled = (plain * (1 - share + share / rope.factor) for plain, share in zip(frequencies, shares, strict=True))
        amplitude = _yarn_amplitude(rope) if rope.rope_type == "yarn" else 1.0
        return Rotary(tuple(scaled), amplitude, rope.llama_4_scaling_beta, trained)


def _yarn_ramp(rope: RopeParameters, head_dim: int, theta: float, trained: int) -> list[float]:
    def pair_that_turns(times: float) -> float:
        return head_dim * math.log(trained / (2 * math.pi * times)) / (2 * math.log(theta))

    low = max(math.floor(pair_that_turns(rope.beta_fast)), 0)
    high = min(math.ceil(pair_that_turns(rope.beta_slow)), head_dim - 1)
    return [(pair - low) / (high - low or 0.001) for pair in range(head_dim // 2)]


def _yarn_amplitude(rope: RopeParameters) -> float:
    """Nemotron sets both scales to 1, which gives exactly 1. Textbook YaRN's 1.277 stays fluent but costs accuracy."""

    def gain(scale: float) -> float:
        return 1 + 0.1 * scale * math.log(max(rope.factor, 1))

    if rope.attention_factor is not None:
        return rope.attention_factor
    return gain(rope.mscale) / gain(rope.mscale_all_dim) if rope.mscale and rope.mscale_all_dim else gain(1)
