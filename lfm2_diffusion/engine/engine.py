"""A loaded model, ready to write."""

import threading
from collections import deque
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from lfm2_diffusion.backends.backend import Backend
from lfm2_diffusion.decoding.card import Card
from lfm2_diffusion.decoding.classification import Classification, Classified
from lfm2_diffusion.decoding.frame import Frame
from lfm2_diffusion.decoding.plan import Plan
from lfm2_diffusion.decoding.planner import Planner
from lfm2_diffusion.decoding.request import Extras, Request
from lfm2_diffusion.decoding.writing import first_frame
from lfm2_diffusion.engine.batcher import Answer, Batcher
from lfm2_diffusion.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from lfm2_diffusion.quantization.fidelity import Fidelity

RANGED_OPTIONS = ("steps", "block_size", "temperature", "top_p", "threshold", "tolerance")


@dataclass(kw_only=True, eq=False)
class Engine:
    """What `load` returns. Only `generate` and `classify` are public."""

    planner: Planner
    backend: Backend
    backend_name: str
    threads: int
    max_answers: int
    pool_bytes: int
    fidelity: "Fidelity | None" = None  # of int8 against float32
    notice: str | None = None  # why this is not the default model

    batcher: Batcher = field(init=False)

    def __post_init__(self) -> None:
        self.batcher = Batcher(self.card, self.tokenizer, self.backend, self.max_answers, self.pool_bytes)
        self._turn = threading.Lock()
        self._unread: WeakKeyDictionary[Answer, deque[Frame | Exception]] = WeakKeyDictionary()

    @property
    def card(self) -> Card:
        return self.planner.card

    @property
    def tokenizer(self) -> Tokenizer:
        return self.planner.tokenizer

    @property
    def kernel(self) -> str:
        return self.backend.kernel

    def generate(self, request: Request | str) -> Generator[Frame, None, None]:
        """The frames of one answer, from the starting canvas to the whole text. Closing the generator stops the work.

        A request that the model cannot serve raises `ValueError` at once.
        """
        plan = self.plan(Request(prompt=request) if isinstance(request, str) else request)

        def all_frames() -> Generator[Frame, None, None]:
            yield self.first_frame(plan)
            yield from self.run(plan)

        return all_frames()

    def classify(self, question: str, labels: Sequence[str], texts: Sequence[str]) -> list[Classified]:
        """For each text, its `label` and the `scores` of all. Raises `ValueError`."""
        asked = Classification.model_validate({"question": question, "labels": labels, "texts": texts})
        return asked.results([deque(self.run(plan), maxlen=1).pop() for plan in asked.plans(self.planner)])

    def plan(self, request: Request, extras: Extras | None = None) -> Plan:
        """Quick, and safe on any thread. Raises `RequestError`."""
        return self.planner.plan(request, extras or Extras())

    def first_frame(self, plan: Plan) -> Frame:
        """Frame 0. Quick, and safe on any thread."""
        return first_frame(self.card, self.tokenizer, plan)

    def run(self, plan: Plan) -> Generator[Frame, None, None]:
        """One frame per pass, after frame 0. Whoever lacks a frame steps, and so moves every open answer on."""
        unread: deque[Frame | Exception] = deque()
        answer = None
        try:
            while True:
                while not unread:
                    with self._turn:
                        if answer is None and (answer := self.batcher.open(plan)):
                            self._unread[answer] = unread
                        for moved, outcome in () if unread else self._step():
                            self._unread[moved].append(outcome)
                if isinstance(outcome := unread.popleft(), Exception):
                    raise outcome
                yield outcome
                if outcome.finish_reason:
                    return
        finally:
            if answer:  # without the lock: a garbage collection inside a step may get here
                answer.abandoned = True

    def _step(self) -> list[tuple[Answer, Frame | Exception]]:
        """Ctrl-C can come between a pass and its record, and then no open answer can be trusted."""
        answers = list(self.batcher.answers)
        try:
            return self.batcher.step()
        except BaseException:
            for answer in answers:
                self.batcher.close(answer, sound=False)
                self._unread[answer].append(RuntimeError("The step that this answer was in was interrupted."))
            raise

    def describe(self) -> dict[str, Any]:
        """The model's part of `/api/ready`."""
        card, scheme = self.card, self.card.scheme
        defaults = self.plan(Request(prompt="?")).settings
        del defaults["stop"]
        ranges = {name: Request.bounds(name) for name in RANGED_OPTIONS}
        ranges |= {name: (value, value) for name, value in scheme.fixed_options.items()}
        return {
            "model": card.name,
            "backend": self.backend_name,
            "kernel": self.kernel,
            "threads": self.threads,
            "modes": scheme.modes,
            "lookahead": scheme.lookahead,
            "shapes": scheme.takes_shapes,
            "approximate_cache": scheme.approximate_cache,
            "defaults": defaults | {"steps_per_token": card.steps_per_token},
            "limits": {"max_tokens": (1, card.max_canvas), **ranges, "prompt_tokens": self.planner.max_prompt_tokens},
            "examples": card.examples,
            "fill_examples": [vars(example) for example in card.fill_examples],
            "fidelity": self.fidelity and self.fidelity.model_dump(),
            "notice": self.notice,
            "warning": self.fidelity and self.fidelity.warning,
        }
