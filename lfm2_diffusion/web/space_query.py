"""The query of `GET /api/generate`, with the names, units and clamping of the Space LiquidAI/masked-diffusion."""

import math
from collections.abc import Mapping
from typing import NamedTuple, TypeVar

from lfm2_diffusion.models.config import ModelConfig
from lfm2_diffusion.request.request import Request

T = TypeVar("T")


class Option(NamedTuple):
    meaning: str
    low: int
    high: int


OPTIONS = {
    "mnt": Option("Slots on the canvas", 16, 192),
    "steps": Option("The budget of denoising passes", 8, 128),
    "blk": Option("Slots worked on at a time", 8, 64),
    "temp": Option("Temperature times 100", 0, 100),
    "tau": Option("Threshold times 100", 50, 100),
}
DEFAULT_SLOTS = 64


def read_query(query: Mapping[str, str], config: ModelConfig) -> Request:
    def option(name: str, default: T) -> int | T:
        try:
            value = float(query.get(name, ""))
        except ValueError:
            return default
        return max(OPTIONS[name].low, min(int(value), OPTIONS[name].high)) if math.isfinite(value) else default

    slots = min(option("mnt", DEFAULT_SLOTS), config.max_canvas)
    temperature = option("temp", None)
    fields = {"prompt": query.get("prompt", ""), "max_tokens": slots, "temperature": temperature and temperature / 100}
    if "diffusion" in config.scheme.modes:  # any other model is clamped to the one way that it writes
        fields |= {
            "steps": option("steps", config.space_steps or slots),
            "block_size": option("blk", config.block_size),
            "threshold": option("tau", 0) / 100 or None,
        }
    return Request.model_validate(fields)
