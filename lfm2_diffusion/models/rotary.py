"""The rotary part of a config: plain, or YaRN with Llama 4's query scaling."""

import math
from typing import Literal

from pydantic import AliasChoices, BaseModel, Field, PositiveFloat, PositiveInt

from lfm2_diffusion.backends.network import Rotary


class RopeParameters(BaseModel):
    rope_type: Literal["default", "yarn"] = Field(default="default", validation_alias=AliasChoices("rope_type", "type"))
    rope_theta: PositiveFloat | None = None
    factor: PositiveFloat = 1.0
    original_max_position_embeddings: PositiveInt | None = None
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    llama_4_scaling_beta: float = 0.0


class RotaryConfig(BaseModel):
    """Newer files nest theta under `rope_parameters`. Older ones have it flat, beside `rope_scaling`."""

    rope_parameters: RopeParameters | None = None
    rope_scaling: RopeParameters | None = None
    rope_theta: PositiveFloat = 1e4  # as in `transformers`, where an architecture has no default of its own
    max_position_embeddings: PositiveInt

    def rotary(self, head_dim: int) -> Rotary:
        rope = self.rope_scaling or self.rope_parameters or RopeParameters()
        theta = rope.rope_theta or self.rope_theta
        trained = rope.original_max_position_embeddings or self.max_position_embeddings
        frequencies = [theta ** (-2 * pair / head_dim) for pair in range(head_dim // 2)]
        if rope.rope_type == "default":
            return Rotary(tuple(frequencies), 1.0, rope.llama_4_scaling_beta, trained)

        def pair_that_turns(times: float) -> float:
            return head_dim * math.log(trained / (2 * math.pi * times)) / (2 * math.log(theta))

        # Fast pairs keep their frequency, slow ones are stretched by the factor, and a ramp joins the two.
        low = max(math.floor(pair_that_turns(rope.beta_fast)), 0)
        high = min(math.ceil(pair_that_turns(rope.beta_slow)), head_dim - 1)
        ramp = [min(max((pair - low) / (high - low or 0.001), 0), 1) for pair in range(head_dim // 2)]
        stretched = (plain * (1 - share + share / rope.factor) for plain, share in zip(frequencies, ramp, strict=True))
        return Rotary(tuple(stretched), _yarn_amplitude(rope), rope.llama_4_scaling_beta, trained)


def _yarn_amplitude(rope: RopeParameters) -> float:
    """Nemotron sets both scales to 1, which gives exactly 1. Textbook YaRN's 1.277 stays fluent but costs accuracy."""

    def gain(scale: float) -> float:
        return 1 + 0.1 * scale * math.log(max(rope.factor, 1))

    if rope.attention_factor is not None:
        return rope.attention_factor
    return gain(rope.mscale) / gain(rope.mscale_all_dim) if rope.mscale and rope.mscale_all_dim else gain(1)
