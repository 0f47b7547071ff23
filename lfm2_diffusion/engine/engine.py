"""A loaded model, ready to write."""

import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, field
from functools import partial
from operator import index
from typing import TYPE_CHECKING, Any, cast
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from lfm2_diffusion.backends.backend import Backend
from lfm2_diffusion.decoding.frame import Frame, R
from lfm2_diffusion.decoding.plan import Plan
from lfm2_diffusion.decoding.sequence import first_frame
from lfm2_diffusion.engine.batcher import Batcher, Sequence
from lfm2_diffusion.errors import RequestError
from lfm2_diffusion.models.config import ModelConfig
from lfm2_diffusion.request.checks import check_ids
from lfm2_diffusion.request.request import Request
from lfm2_diffusion.tasks import research
from lfm2_diffusion.tasks.classify import Classification, Classified
from lfm2_diffusion.tasks.decide import Answers, Questionnaire
from lfm2_diffusion.tasks.extract.fields import Extracted
from lfm2_diffusion.tasks.extract.request import Extraction
from lfm2_diffusion.tasks.layout import LayOut
from lfm2_diffusion.tasks.planner import Planner
from lfm2_diffusion.text.chat import clean
from lfm2_diffusion.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from lfm2_diffusion.quantization.fidelity import Fidelity

RANGED_OPTIONS = ("steps", "block_size", "temperature", "top_p", "loop_penalty", "threshold", "tolerance")
LOOK_AHEAD = 4  # batches' worth of requests, so that one long answer does not leave the others idle

Prompt = str | list[dict[str, str]]  # one user message, or a chat


@dataclass
class _Run:
    plan: Plan | Exception
    unread: deque[Frame[Any] | Exception]
    sequence: Sequence | None = None

    @property
    def has_ended(self) -> bool:
        return any(isinstance(outcome, Exception) or outcome.finish_reason for outcome in self.unread)

    def abandon(self) -> None:
        """Takes no lock, as a garbage collection inside a step may get here."""
        if self.sequence:
            self.sequence.abandoned = True


@dataclass(kw_only=True, eq=False)
class Engine:
    """What `load` returns. Its public methods are those from `generate` to `score`."""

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
        self.plan = self.planner.plan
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
        plan = self.plan(_as_request(request), shows_canvas=True)

        def all_frames() -> Generator[Frame, None, None]:
            yield self.first_frame(plan)
            yield from self.run(plan)

        return all_frames()

    def answer(self, request: Request | str) -> Frame:
        """The last frame alone. Raises `ValueError`."""
        return deque(self.run(self.plan(_as_request(request))), maxlen=1).pop()

    def answer_all(self, requests: Iterable[Request | str]) -> Iterator[Frame]:
        """The last frame of each, in their order. They share batches, and are taken only a little ahead.

        A request that the model cannot serve raises `ValueError` in its turn.
        """
        if isinstance(requests, str | Request):
            raise TypeError("answer_all takes several requests. For one, use answer.")
        return map(_frame_of, self.finish_all(map(self._try_plan, map(_as_request, requests))))

    def classify(
        self,
        question: str,
        labels: Iterable[str | Mapping[str, str]],
        texts: Iterable[str],
        examples: Iterable[Mapping[str, str]] = (),
    ) -> list[Classified]:
        """For each text, its `label` and all `scores`. An example has `text` and `label`. Raises `ValueError`."""
        fields = {"question": question, "labels": labels, "texts": texts, "examples": examples}
        asked = Classification.model_validate(fields)
        return [asked.result(_frame_of(last)) for last in self.finish_all(asked.plans(self.planner))]

    def extract(
        self,
        fields: Iterable[str | Mapping[str, Any]] | Mapping[str, Any],
        texts: Iterable[str],
        examples: Iterable[Mapping[str, Any]] = (),
        locale: str | None = None,
    ) -> list[Extracted]:
        """For each text, its `values`, `spans` and `confidence`. An example has `text` and `values`.

        Raises `ValueError`.
        """
        asked = Extraction.model_validate({"fields": fields, "texts": texts, "examples": examples, "locale": locale})
        return [asked.result(_frame_of(last)) for last in self.finish_all(asked.plans(self.planner))]

    def decide(self, state: object, questions: Mapping[str, Mapping[str, Any]], **options: object) -> Answers:
        """The `answers` of `POST /v1/systemone`. Raises `ValueError`."""
        asked = Questionnaire.model_validate({"state": state, "questions": questions, **options})
        [last] = self.finish_all([asked.plan(self.planner)])
        return asked.answers(_frame_of(last).result or {})

    def tokenize(self, text: str) -> list[int]:
        """No part of the text becomes a special token."""
        return self.tokenizer.encode(clean(text))

    def detokenize(self, ids: Iterable[int]) -> str:
        """Special tokens have no text. Raises `ValueError`."""
        check_ids(self.config, "ids", ids := [*ids])
        return self.tokenizer.decode(ids)

    def logits(self, prompt: Prompt, canvas: Iterable[int | None]) -> NDArray[np.float32]:
        """Of one denoising pass: [slots, vocabulary]. None is a mask. Raises `ValueError`."""
        slots = [None if token is None else index(token) for token in canvas]
        return self._result(prompt, research.lay_out_look, canvas=slots, closed=False)

    def score(self, prompt: Prompt, answers: list[str]) -> list[float]:
        """The log-probability of each answer's tokens, from the left. Raises `ValueError`."""
        return self._result(prompt, partial(research.lay_out_score, answers=answers))

    def _result(self, prompt: Prompt, lay_out: LayOut[R], **fields: object) -> R:
        asked = {"prompt" if isinstance(prompt, str) else "messages": prompt, "cache": "none"}
        [last] = self.finish_all([self.plan(Request.model_validate(asked | fields), lay_out=lay_out)])
        return cast(R, _frame_of(last).result)

    def _try_plan(self, request: Request) -> Plan | RequestError:
        try:
            return self.plan(request)
        except RequestError as error:
            return error

    def first_frame(self, plan: Plan) -> Frame:
        """Frame 0. Quick, and safe on any thread."""
        return first_frame(self.tokenizer, plan)

    def run(self, plan: Plan) -> Generator[Frame, None, None]:
        """One frame per pass, after frame 0. Whoever lacks a frame steps, and so moves every open answer on."""
        run = _Run(plan, deque())
        try:
            while True:
                while not run.unread:
                    self._begin(run)
                    self._step_unless(run.unread)
                frame = _frame_of(run.unread.popleft())
                yield frame
                if frame.finish_reason:
                    return
        finally:
            run.abandon()

    def finish_all(self, plans: Iterable[Plan[R] | Exception]) -> Generator[Frame[R] | Exception, None, None]:
        """The last frame of each or what ended it, in their order. An exception in place of a plan keeps its place."""
        upcoming, window = (_Run(plan, deque(maxlen=1)) for plan in plans), deque[_Run]()
        try:
            while self._top_up(window, upcoming):
                if window[0].has_ended:
                    yield window.popleft().unread[0]
                else:
                    self._step_unless(())
        finally:
            for run in window:
                run.abandon()

    def _top_up(self, window: deque[_Run], upcoming: Iterator[_Run]) -> bool:
        """Begins as many as there is room for, so only the window's last may be waiting. False once it stays empty."""
        most = LOOK_AHEAD * self.max_answers
        while (not window or self._begin(window[-1])) and len(window) < most and (run := next(upcoming, None)):
            window.append(run)
        return bool(window)

    def _begin(self, run: _Run) -> bool:
        """False while the batcher has no room for it."""
        if isinstance(run.plan, Exception):
            run.unread.append(run.plan)
            return True
        if not run.sequence:
            with self._turn:
                run.sequence = self.batcher.open(run.plan)
                if run.sequence:
                    self._unread[run.sequence] = run.unread
        return run.sequence is not None

    def _step_unless(self, unread: Sized) -> None:
        """Another thread may have stepped while this one waited."""
        with self._turn:
            sequences = list(self.batcher.sequences)
            try:
                for moved, outcome in () if unread else self.batcher.step():
                    self._unread[moved].append(outcome)
            except BaseException:  # Ctrl-C can come between a pass and its record: then no open answer can be trusted
                for sequence in sequences:
                    self.batcher.close(sequence, sound=False)
                    self._unread[sequence].append(RuntimeError("The step that this answer was in was interrupted."))
                raise

    def describe(self) -> dict[str, Any]:
        """The model's part of `/api/ready`."""
        config, scheme = self.config, self.config.scheme
        settings = self.plan(Request(prompt="?", closed=not config.chats), shows_canvas=True).settings
        defaults = {name: value for name, value in settings.items() if name not in ("stop", "closed")}
        ranges = {name: Request.bounds(name) for name in RANGED_OPTIONS}
        ranges |= {name: (0, 0) for name in ranges if name in scheme.refuses}
        if "diffusion" not in scheme.modes:
            ranges |= {"block_size": (1, 1), "threshold": (1, 1), "tolerance": (0, 0)}
        return {
            "model": config.name,
            "backend": self.backend_name,
            "kernel": self.kernel,
            "threads": self.threads,
            "modes": scheme.modes,
            "lookahead": scheme.lookahead,
            "chats": config.chats,
            "shapes": scheme.shapes,
            "approximate_cache": scheme.approximate_cache,
            "max_model_len": self.planner.max_model_len,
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


def _frame_of(outcome: Frame[R] | Exception) -> Frame[R]:
    if isinstance(outcome, Exception):
        raise outcome
    return outcome
