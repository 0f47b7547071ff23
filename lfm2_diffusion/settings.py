"""Settings, from environment variables and flags."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, SecretStr, ValidationError, field_validator

Mode = Literal["diffusion", "ar", "speculative"]
Kernel = Literal["auto", "avx512_vnni", "avx_vnni", "avx512", "avx2", "neon_i8mm", "neon", "neon_plain", "torch"]

ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[a-z0-9_.:\[\]-]+")


class SettingError(ValueError):
    """A setting has a bad value. The message is one line that names it."""


class Settings(BaseModel):
    """Each field is the variable `variable_name(field)` and a flag of `lfm2-diffusion serve`."""

    model_config = ConfigDict(frozen=True, extra="forbid", str_strip_whitespace=True, allow_inf_nan=False)

    model: str | None = Field(None, description="a preset, a Hub id or a folder (default: lfm2, or else smol)")
    backend: Literal["int8", "float", "cuda"] = Field("int8", description="how the network runs")
    kernel: Kernel = Field("auto", description="the int8 kernel")
    threads: int | None = Field(None, ge=1, le=1024, description="compute threads (default: the CPU budget)")
    mode: Mode | None = Field(
        None, description="the default mode (default: diffusion where the canvas is shown, or else speculative)"
    )
    max_prompt_tokens: int = Field(4096, ge=1, description="the longest prompt accepted")
    max_answers: int = Field(8, ge=1, le=256, description="how many answers are written at once")
    pool_megabytes: int | None = Field(
        None, ge=1, description="memory for the answers' caches (default: a quarter of the memory, up to 2048)"
    )
    cache_dir: Path | None = Field(None, description="where int8 weights are kept (default: ~/.cache/lfm2-diffusion)")

    host: str = Field("127.0.0.1", description="the address to listen on")
    port: int = Field(7860, ge=0, le=65535, description="the port to listen on")
    queue_size: int = Field(64, ge=0, le=256, description="how many requests may wait for the model")
    per_address: int | None = Field(
        None, ge=1, description="open requests per address (default: 16; for a private one, 3/4 of the queue)"
    )
    proxy_hops: int = Field(0, ge=0, le=16, description="trusted proxies that append to X-Forwarded-For")
    deadline_seconds: float = Field(600, gt=0, description="the longest a request may take, its wait included")
    stall_seconds: float = Field(120, gt=0, description="a pass longer than this turns /health to 503")
    api_key: SecretStr | None = Field(None, description="the bearer key that running the model needs")
    cors_origins: tuple[str, ...] = Field((), description="origins whose pages may call the API, comma-separated, or *")

    @field_validator("api_key")
    @classmethod
    def _fits_a_header(cls, key: SecretStr | None) -> SecretStr | None:
        if key is not None and not re.fullmatch("[ -~]+", key.get_secret_value()):
            raise ValueError("Input should be printable ASCII")
        return key

    @field_validator("cors_origins", mode="before")
    @classmethod
    def _split(cls, origins: object) -> object:
        return origins.replace(",", " ").split() if isinstance(origins, str) else origins

    @field_validator("cors_origins")
    @classmethod
    def _as_browsers_send_them(cls, given: tuple[str, ...]) -> tuple[str, ...]:
        origins = tuple(origin.lower().removesuffix("/") for origin in given)
        if not all(map(ORIGIN.fullmatch, origins)):
            raise ValueError("Input should be origins such as https://example.com")
        return origins

    @classmethod
    def read(cls, flags: Mapping[str, object] | None = None) -> Self:
        """The environment's settings, under those `flags` that are not None. A blank variable is unset."""
        variables = {field: os.environ.get(variable_name(field), "").strip() for field in cls.model_fields}
        given = {field: value for field, value in (flags or {}).items() if value is not None}
        for field, value in variables.items():
            if field not in given and len(value) > 1 and value[0] == value[-1] and value[0] in "\"'":
                cause = "`docker run --env-file` passes them on"
                raise SettingError(f"{variable_name(field)} is in quotes, as when {cause}: take them off.")
        try:
            return cls.model_validate({field: value for field, value in variables.items() if value} | given)
        except ValidationError as error:
            problem = error.errors()[0]
            field = str(problem["loc"][0])
            name = flag_name(field) if field in given else variable_name(field)
            value = "" if field == "api_key" else f", not {problem['input']!r}"
            raise SettingError(f"{name}: {problem['msg'].removeprefix('Value error, ')}{value}.") from None


def variable_name(field: str) -> str:
    return "PORT" if field == "port" else f"LFM2_{field.upper()}"


def flag_name(field: str) -> str:
    return "--" + field.replace("_", "-")
