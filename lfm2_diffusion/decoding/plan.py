"""A request checked against a model: a task, and the parameters that it is decoded by."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Generic, NamedTuple, Self

from lfm2_diffusion.backends.passes import Traits
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.decoder import Passes
from lfm2_diffusion.decoding.frame import Decision, R
from lfm2_diffusion.decoding.params import DecodeParams
from lfm2_diffusion.decoding.scheme import Scheme
from lfm2_diffusion.structured.grammar import Grammar


class Task(ABC, Generic[R]):
    """What is asked of the model. The choices of a request share one, so it keeps no state."""

    grammar: Grammar | None = None  # which the canvas then holds every reveal to
    ends_with_answer: ClassVar[bool] = False  # it is closed once the text has ended, and so returns no result

    def shared_work(self, params: DecodeParams) -> Hashable:
        """Names work that it has yet to do and that others can reuse. A sequence waits while another does the same."""
        return None

    def series(self, params: DecodeParams) -> Hashable:
        """Names a question that is put to one text after another. Prefix caching keeps only the last of those."""
        return None

    @abstractmethod
    def run(self, scheme: Scheme, canvas: Canvas, traits: Traits) -> Passes["R | Handover"]:
        """Fills the canvas, and returns the last frame's `result`. Or it leaves the canvas to another task."""


class Handover(NamedTuple):
    """Another task writes the answer, on a new canvas and the same KV cache."""

    task: Task
    params: DecodeParams
    decision: Decision | None = None  # every frame tells it from then on


@dataclass(frozen=True, kw_only=True)
class Plan(DecodeParams, Generic[R]):
    task: Task[R]
    room: int  # of its `positions`: those that its KV cache gets only if the answer comes so far
    settings: Mapping[str, object]  # those in force, under the request's names, as frame 0 tells them
    original: tuple[int | None, ...] = ()  # the canvas before its noise
    shared_canvas: Sequence[object] = ()  # frame 0 tells it in place of the request's

    def with_seed(self, seed: int) -> Self:
        return replace(self, sampling=replace(self.sampling, seed=seed))

    def following(self, earlier: DecodeParams) -> Self:
        """To take over from that, whose seed and salt were set after it was planned."""
        return self.with_seed(earlier.sampling.seed).with_salt(earlier.prompt.cache_salt)

    def with_salt(self, cache_salt: str) -> Self:
        return replace(self, prompt=replace(self.prompt, cache_salt=cache_salt))
