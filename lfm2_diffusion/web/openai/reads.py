"""`vllm_xargs`: the options of a diffusion read, as vLLM takes them."""

from typing import Annotated, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictBool, StrictInt, model_validator

from lfm2_diffusion.tasks.read import ReadRequest
from lfm2_diffusion.web.body import MAX_FIELD_NAME

MAX_CHOICES = 64
MAX_SPANS = 256

Positive = Annotated[StrictInt, Field(ge=1)]
Integers = Annotated[tuple[StrictInt, ...], Field(fail_fast=True)]
Flag = Annotated[StrictBool, BeforeValidator(lambda value: bool(value) if value in (0, 1) else value)]


class ReadOptions(BaseModel):
    """A diffusion read. Keys that are meant for something else are ignored."""

    model_config = ConfigDict(extra="allow")

    diffusion_seed_canvas: Integers | None = Field(
        default=None, description="Token ids; the mask id marks an open slot."
    )
    diffusion_canvas_length: Positive | None = Field(default=None, description="The width of the canvas.")
    diffusion_max_steps: Positive | None = Field(default=None, description="The most denoising passes.")
    diffusion_read_only: Flag | None = Field(
        default=None, description="Return every slot of the canvas, and stop there."
    )
    diffusion_pinned: Integers | None = Field(default=None, description="Slots that keep their given ids.")
    diffusion_constrained: Flag | None = Field(default=None, description="Only `logprob_token_ids` are possible.")
    diffusion_samples: Annotated[Positive, Field(le=MAX_CHOICES)] | None = Field(default=None, description="Like `n`.")
    djev_bidir: Integers | None = Field(
        default=None, max_length=2 * MAX_SPANS, description="Start, end pairs: prompt spans that attend both ways."
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if name.startswith(("diffusion", "djev_")) and value is not None:
                raise ValueError(f"{name[:MAX_FIELD_NAME]} is unknown")
        if self.diffusion_seed_canvas == ():
            raise ValueError("diffusion_seed_canvas is empty")
        if self.diffusion_pinned is not None and self.diffusion_seed_canvas is None:
            raise ValueError("diffusion_pinned needs diffusion_seed_canvas")
        if len(self.djev_bidir or ()) % 2:
            raise ValueError("djev_bidir must hold start, end pairs")
        return self

    @property
    def bidirectional_spans(self) -> tuple[tuple[int, int], ...]:
        edges = self.djev_bidir or ()
        return tuple(zip(edges[::2], edges[1::2], strict=True))

    def read(self) -> ReadRequest | None:
        """None if nothing here asks for one."""
        read = ReadRequest(
            canvas=self.diffusion_seed_canvas,
            length=self.diffusion_canvas_length,
            max_steps=self.diffusion_max_steps,
            read_only=bool(self.diffusion_read_only),
            pinned=self.diffusion_pinned or (),
        )
        return read if read != ReadRequest() or self.diffusion_constrained or self.djev_bidir else None
