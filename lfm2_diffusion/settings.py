"""Settings, from environment variables and flags."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError


class SettingError(ValueError):
    """A setting has a bad value. The message is one line that names it."""


class Settings(BaseModel):
    """Each field is the variable `variable_name(field)` and a flag of `lfm2-diffusion serve`."""

    model_config = ConfigDict(frozen=True, extra="forbid", str_strip_whitespace=True, allow_inf_nan=False)

    model: str | None = Field(None, description="lfm2, smol, a Hub id or a folder (default: lfm2, or else smol)")
    backend: Literal["int8", "float", "cuda"] = Field("int8", description="how the network runs")
    kernel: Literal["auto", "avx512_vnni", "avx2", "torch"] = Field("auto", description="the int8 kernel")
    threads: int | None = Field(None, ge=1, le=1024, description="compute threads (default: the CPU budget)")
    mode: Literal["diffusion", "ar", "speculative"] = Field("diffusion", description="the default decoding mode")
    max_prompt_tokens: int = Field(4096, ge=1, description="the longest prompt accepted")
    cache_dir: Path | None = Field(None, description="where int8 weights are kept (default: ~/.cache/lfm2-diffusion)")

    host: str = Field("127.0.0.1", description="the address to listen on")
    port: int = Field(7860, ge=0, le=65535, description="the port to listen on")

    @classmethod
    def read(cls, flags: Mapping[str, object] | None = None) -> Self:
        """The environment's settings, under those `flags` that are not None. A blank variable is unset."""
        variables = {field: os.environ.get(variable_name(field), "").strip() for field in cls.model_fields}
        given = {field: value for field, value in (flags or {}).items() if value is not None}
        try:
            return cls.model_validate({field: value for field, value in variables.items() if value} | given)
        except ValidationError as error:
            problem = error.errors()[0]
            field = str(problem["loc"][0])
            name = flag_name(field) if field in given else variable_name(field)
            raise SettingError(f"{name}: {problem['msg']}, not {problem['input']!r}.") from None


def variable_name(field: str) -> str:
    return "PORT" if field == "port" else f"LFM2_{field.upper()}"


def flag_name(field: str) -> str:
    return "--" + field.replace("_", "-")
