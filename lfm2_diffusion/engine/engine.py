"""A loaded model, ready to write."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

from lfm2_diffusion.decoding import frames
from lfm2_diffusion.decoding.frame import Frame
from lfm2_diffusion.decoding.plan import Plan, Planner
from lfm2_diffusion.decoding.request import MAX_BLOCK_SIZE, MAX_STEPS, MAX_TEMPERATURE, Extras, Request
from lfm2_diffusion.engine.fidelity import Fidelity
from lfm2_diffusion.models.model import Model


@dataclass(frozen=True, kw_only=True)
class Engine:
    """What `load` returns. Only `generate` is public."""

    model: Model
    planner: Planner
    backend: str
    kernel: str
    threads: int
    fidelity: Fidelity | None = None  # of int8 against float32
    notice: str | None = None  # why this is not the default model

    def generate(self, request: Request | str) -> Generator[Frame, None, None]:
        """The frames of one answer, from the starting canvas to the whole text. Closing the generator stops the work.

        A request that the model cannot serve raises `ValueError` at once.
        """
        plan = self.plan(Request(prompt=request) if isinstance(request, str) else request)

        def all_frames() -> Generator[Frame, None, None]:
            yield self.first_frame(plan)
            yield from self.run(plan)

        return all_frames()

    def plan(self, request: Request, extras: Extras | None = None) -> Plan:
        """Quick, and safe on any thread. Raises `RequestError`."""
        return self.planner.plan(request, extras or Extras())

    def first_frame(self, plan: Plan) -> Frame:
        """Frame 0. Quick, and safe on any thread."""
        return frames.first_frame(self.model, plan)

    def run(self, plan: Plan) -> Generator[Frame, None, None]:
        """One frame per pass, after frame 0. The last has a `finish_reason`."""
        return frames.run(self.model, plan)

    def describe(self) -> dict[str, Any]:
        """The model's part of `/api/ready`."""
        card = self.model.card
        defaults = self.plan(Request(prompt="?")).settings
        del defaults["stop"]
        return {
            "model": card.name,
            "backend": self.backend,
            "kernel": self.kernel,
            "threads": self.threads,
            "modes": card.modes,
            "lookahead": card.lookahead,
            "approximate_cache": card.approximate_cache,
            "defaults": defaults | {"steps_per_token": card.steps_per_token},
            "limits": {
                "max_tokens": (1, card.max_canvas),
                "steps": (1, MAX_STEPS),
                "block_size": (1, MAX_BLOCK_SIZE),
                "temperature": (0, 0 if card.noise else MAX_TEMPERATURE),
                "top_p": (1 if card.noise else 0, 1),
                "threshold": (0, 1),
                "prompt_tokens": self.planner.max_prompt_tokens,
            },
            "examples": card.examples,
            "fill_examples": [vars(example) for example in card.fill_examples],
            "fidelity": self.fidelity and self.fidelity.model_dump(),
            "notice": self.notice,
            "warning": self.fidelity and self.fidelity.warning,
        }
