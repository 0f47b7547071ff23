"""A loaded model, ready to write."""

import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sized
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from lfm2_diffusion.backends.backend import Backend
from lfm2_diffusion.decoding.frame import Frame
from lfm2_diffusion.decoding.plan import Plan
from lfm2_diffusion.decoding.sequence import first_frame
from lfm2_diffusion.engine.batcher import Batcher, Sequence
from lfm2_diffusion.errors import RequestError
from lfm2_diffusion.models.config import ModelConfig
from lfm2_diffusion.tasks.classify import Classification, Classified
from lfm2_diffusion.tasks.planner import Planner
from lfm2_diffusion.tasks.request import Extras, Request
from lfm2_diffusion.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from lfm2_diffusion.quantization.fidelity import Fidelity

RANGED_OPTIONS = ("steps", "block_size", "temperature", "top_p", "threshold", "tolerance")
LOOK_AHEAD = 4  # batches' worth of requests, so that one long answer does not leave the others idle


@dataclass(kw_only=True, eq=False)
class Engine:
    """What `load` returns. Only `generate`, `answer`, `answer_all` and `classify` are public."""

    planner: Planner
    backend: Backend
    backend_name: str
    threads: int
    max_answers: int
    pool_bytes: int
    fidelity: "Fidelity | None" = None  # of int8 and of an approximate cache
    notice: str | None = None  # why this is not the default model

    batcher: Batcher = field(init=False)

    def __post_init__(self) -> None:
        self.batcher = Batcher(self.config, self.tokenizer, self.backend, self.max_answers, self.pool_bytes)
        self._turn = threading.Lock()
        self._unread: WeakKeyDictionary[Sequence, deque[Frame | Exception]] = WeakKeyDictionary()

    @property
    def config(self) -> ModelConfig:
        return self.planner.config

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
        plan = self.plan(_as_request(request), Extras(shows_canvas=True))

        def all_frames() -> Generator[Frame, None, None]:
            yield self.first_frame(plan)
            yield from self.run(plan)

        return all_frames()

    def answer(self, request: Request | str) -> Frame:
        """The last frame alone. Raises `ValueError`."""
        return deque(self.run(self.plan(_as_request(request))), maxlen=1).pop()

    def answer_all(self, requests: Iterable[Request | str]) -> Iterator[Frame]:
        """The last frame of each, in their order. They are written together, and taken only a little ahead.

        A request that the model cannot serve raises `ValueError` in its turn.
        """
        if isinstance(requests, str | Request):
            raise TypeError("answer_all takes several requests. For one, use answer.")
        return map(_frame_of, self.finish_all(map(self._try_plan, map(_as_request, requests))))

    def classify(self, question: str, labels: Iterable[str], texts: Iterable[str]) -> list[Classified]:
        """For each text, its `label` and the `scores` of all. Raises `ValueError`."""
        asked = Classification.model_validate({"question": question, "labels": labels, "texts": texts})
        return asked.results([*map(_frame_of, self.finish_all(asked.plans(self.planner)))])

    def plan(self, request: Request, extras: Extras | None = None) -> Plan:
        """Quick, and safe on any thread. Raises `RequestError`."""
        return self.planner.plan(request, extras or Extras())

    def _try_plan(self, request: Request) -> Plan | RequestError:
        try:
            return self.plan(request)
        except RequestError as error:
            return error

    def first_frame(self, plan: Plan) -> Frame:
        """Frame 0. Quick, and safe on any thread."""
        return first_frame(self.config, self.tokenizer, plan)

    def run(self, plan: Plan) -> Generator[Frame, None, None]:
        """One frame per pass, after frame 0. Whoever lacks a frame steps, and so moves every open answer on."""
        unread: deque[Frame | Exception] = deque()
        answer = None
        try:
            while True:
                while not unread:
                    answer = answer or self._open(plan, unread)
                    self._step_unless(unread)
                outcome = _frame_of(unread.popleft())
                yield outcome
                if outcome.finish_reason:
                    return
        finally:
            if answer:  # without the lock: a garbage collection inside a step may get here
                answer.abandoned = True

    def finish_all(self, plans: Iterable[Plan | Exception]) -> Generator[Frame | Exception, None, None]:
        """The last frame of each or what ended it, in their order. An exception in place of a plan keeps its place."""
        rest, upcoming = iter(plans), None
        window: deque[tuple[Sequence | None, deque[Frame | Exception]]] = deque()
        try:
            while True:
                while len(window) < LOOK_AHEAD * self.max_answers and (upcoming := upcoming or next(rest, None)):
                    latest, answer = deque[Frame | Exception](maxlen=1), None
                    if isinstance(upcoming, Exception):
                        latest.append(upcoming)
                    elif not (answer := self._open(upcoming, latest)):
                        break
                    window.append((answer, latest))
                    upcoming = None
                if (
                    window
                    and (latest := window[0][1])
                    and (isinstance(latest[0], Exception) or latest[0].finish_reason)
                ):
                    yield window.popleft()[1][0]
                elif window or upcoming:
                    self._step_unless(())
                else:
                    return
        finally:
            for answer, _ in window:
                if answer:
                    answer.abandoned = True

    def _open(self, plan: Plan, unread: deque[Frame | Exception]) -> Sequence | None:
        with self._turn:
            if answer := self.batcher.open(plan):
                self._unread[answer] = unread
            return answer

    def _step_unless(self, unread: Sized) -> None:
        """Another thread may have stepped while this one waited."""
        with self._turn:
            answers = list(self.batcher.sequences)
            try:
                for moved, outcome in () if unread else self.batcher.step():
                    self._unread[moved].append(outcome)
            except BaseException:  # Ctrl-C can come between a pass and its record: then no open answer can be trusted
                for answer in answers:
                    self.batcher.close(answer, sound=False)
                    self._unread[answer].append(RuntimeError("The step that this answer was in was interrupted."))
                raise

    def describe(self) -> dict[str, Any]:
        """The model's part of `/api/ready`."""
        config, scheme = self.config, self.config.scheme
        defaults = self.plan(Request(prompt="?"), Extras(shows_canvas=True)).settings
        del defaults["stop"]
        ranges = {name: Request.bounds(name) for name in RANGED_OPTIONS}
        if not scheme.verifies:
            ranges["tolerance"] = (0, 0)
        return {
            "model": config.name,
            "backend": self.backend_name,
            "kernel": self.kernel,
            "threads": self.threads,
            "modes": scheme.modes,
            "lookahead": scheme.lookahead,
            "shapes": scheme.takes_shapes,
            "approximate_cache": scheme.approximate_cache,
            "defaults": defaults | {"steps_per_token": config.steps_per_token},
            "limits": {"max_tokens": (1, config.max_canvas), **ranges, "prompt_tokens": self.planner.max_prompt_tokens},
            "examples": config.examples,
            "fill_examples": [vars(example) for example in config.fill_examples],
            "fidelity": self.fidelity and self.fidelity.model_dump(),
            "notice": self.notice,
            "warning": self.fidelity and self.fidelity.warning,
        }


def _as_request(request: object) -> Request:
    if not isinstance(request, str | Request):
        raise TypeError(f"A request is a str or a Request, not a {type(request).__name__}. For many, use answer_all.")
    return Request(prompt=request) if isinstance(request, str) else request


def _frame_of(outcome: Frame | Exception) -> Frame:
    if isinstance(outcome, Exception):
        raise outcome
    return outcome
