"""One answer under way: its task's decoder, and the frames that show its canvas. Whoever holds it runs its passes."""

import math
from dataclasses import replace

from lfm2_diffusion.backends.passes import Pass, Result, SampledToken, Traits
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.decoder import Passes
from lfm2_diffusion.decoding.frame import Decision, Frame
from lfm2_diffusion.decoding.grammar_canvas import GrammarCanvas
from lfm2_diffusion.decoding.params import DecodeParams
from lfm2_diffusion.decoding.plan import Handover, Plan, Task
from lfm2_diffusion.decoding.prefill import Prefill
from lfm2_diffusion.decoding.scheme import Scheme
from lfm2_diffusion.text.detokenizer import Detokenized, StoppingCriteria, detokenize, marker_parts, slot_texts
from lfm2_diffusion.text.tokenizer import Tokenizer

MAX_PASSES_PER_SLOT = 16  # no decoder comes near it: a gap's search, the dearest, takes about 8


class DecodeState:
    def __init__(self, scheme: Scheme, tokenizer: Tokenizer, traits: Traits, plan: Plan) -> None:
        self.waiting: Pass | None = None  # None once the answer has ended
        self._scheme, self._tokenizer, self._traits = scheme, tokenizer, traits
        self._result: object = None
        self._decision: Decision | None = None
        self._reasoning = ""  # of a task that has handed over
        self._prompt_logprobs: tuple[SampledToken, ...] = ()
        self._block = range(0)  # of the last pass: the canvas already has the next one's
        self._begin(plan.task, plan)

    def _begin(self, task: Task, params: DecodeParams) -> None:
        self.canvas = GrammarCanvas(params, task.grammar) if task.grammar else Canvas(params)
        self.waiting, self._task, self._params = None, task, params
        self._marker_spellings = [
            [self._tokenizer.decode([token]).strip() for token in self._tokenizer.encode(marker.strip())]
            for marker in params.stopping.markers_and_remnants
        ]
        self._passes_left = most_passes(params)
        self._decoder = self._decode()
        self._answer = self._detokenize(params.stopping, is_running=True)
        if not self._answer.finish_reason:
            self.record(None)

    def record(self, result: Result | None) -> None:
        """Takes the waiting pass's result, or None to begin. Raises `RequestError` for a grammar that cannot go on."""
        stopping, self._block = self._params.stopping, self.canvas.block
        try:
            self.waiting = next(self._decoder) if result is None else self._decoder.send(result)
        except StopIteration as ended:
            if isinstance(ended.value, Handover):
                task, params, self._decision = ended.value
                self._reasoning = self._reasoning or self._detokenize(stopping, is_running=True).reasoning
                self._begin(task, params)
                return
            self.waiting, self._result, stopping = None, ended.value, replace(stopping, when_full=True)
        self._passes_left -= 1
        self._answer = self._detokenize(stopping, is_running=self.waiting is not None)
        if self._answer.finish_reason:
            self.waiting = None
        elif self.waiting is None:
            raise RuntimeError("The decoder ended before the answer.")
        elif not self._passes_left:
            raise RuntimeError("The decoder took more passes than its plan can need.")

    def frame(self, step: int, seconds: float, cached_tokens: int) -> Frame:
        """With what has been revealed since the last one."""
        canvas, answer = self.canvas, self._answer
        ids, tokens = list(canvas.ids), answer.tokens
        if (canvas.drafts or canvas.open_from is not None) and not answer.finish_reason:
            for slot, token in canvas.drafts.items():
                ids[slot] = token
            final = answer.completion_tokens
            tokens = (*tokens[:final], *slot_texts(self._tokenizer, ids)[final:])
        guesses: list[str | None] = [None] * len(ids)
        for slot in self._block:
            if tokens[slot] is None and (sample := canvas.samples[slot]):
                guesses[slot] = self._tokenizer.decode([sample.id])
        if self._marker_spellings and not answer.finish_reason:
            tokens = self._without_markers(tokens, guesses)
        revealed, corrected = (
            tuple(sorted(slot for slot in slots if ids[slot] is not None))
            for slots in (canvas.revealed, canvas.corrected)
        )
        canvas.revealed.clear()
        canvas.corrected.clear()
        gaps = self._params.stopping.gaps if answer.finish_reason else ()
        return Frame(
            step=step,
            tokens=tokens,
            revealed=revealed,
            corrected=corrected,
            block=(self._block.start, self._block.stop),
            ms=seconds * 1000,
            ids=tuple(ids),
            guesses=tuple(guesses),
            samples=tuple(canvas.samples),
            text=answer.text,
            completion_tokens=answer.completion_tokens,
            reasoning=self._reasoning or answer.reasoning,
            reasoning_tokens=answer.reasoning_tokens,
            finish_reason=answer.finish_reason,
            cached_tokens=cached_tokens,
            predicted_tokens=sum(slot < answer.completion_tokens for slot in canvas.predicted),
            unused=frozenset(canvas.unused),
            gaps=tuple("".join(filter(None, tokens[gap.start : gap.stop])).strip(" ") for gap in gaps),
            scores=canvas.scores,
            result=self._result,
            decision=self._decision,
            seed=self._params.sampling.seed,
            prompt_logprobs=self._prompt_logprobs,
        )

    def _without_markers(self, tokens: tuple[str | None, ...], guesses: list[str | None]) -> tuple[str | None, ...]:
        """What may be part of a marker shows as an end does, with no text. This empties such `guesses` too."""
        shown, slots = list(tokens), range(self._answer.completion_tokens, self._block.stop)
        written = [slot for slot in slots if self._params.canvas[slot] is None]
        for spelling in self._marker_spellings:
            for slot in marker_parts(tokens, written, spelling):
                shown[slot] = ""
            for slot in written:
                if (guess := guesses[slot]) and guess.strip() in spelling:
                    guesses[slot] = ""
        return tuple(shown)

    def _decode(self) -> Passes[object]:
        if self._params.sampling.prompt_logprobs:
            self._prompt_logprobs = tuple((yield from Prefill(self.canvas).score_prompt()))
        return (yield from self._task.run(self._scheme, self.canvas, self._traits))

    def _detokenize(self, stopping: StoppingCriteria, is_running: bool) -> Detokenized:
        """Only a valid answer says `stop`. None ends before its prompt is scored, or its task has its result."""
        params, grammar = self._params, self._task.grammar
        ids, first = self.canvas.ids, self.canvas.open_from
        answer = detokenize(
            self._tokenizer, ids if first is None else [*ids[:first], None, *ids[first + 1 :]], stopping
        )
        is_scoring = params.sampling.prompt_logprobs and len(self._prompt_logprobs) < len(params.prompt.ids) - 1
        if is_scoring or (is_running and not self._task.ends_with_answer):
            return replace(answer, finish_reason=None)
        if answer.finish_reason == "stop" and grammar and grammar.check and not grammar.check(answer.text):
            return replace(answer, finish_reason="length")
        return answer


def most_passes(params: DecodeParams) -> int:
    """Whatever the task and the scheme."""
    slots, denoising = len(params.canvas), params.denoising
    steps = max(denoising.steps, denoising.block_steps * math.ceil(slots / denoising.block_size))
    return len(params.prompt.ids) + MAX_PASSES_PER_SLOT * (slots + params.scored_tokens) + steps


def first_frame(tokenizer: Tokenizer, plan: Plan) -> Frame:
    nothing = (None,) * len(plan.canvas)
    return Frame(
        step=0,
        tokens=tuple(slot_texts(tokenizer, plan.canvas)),
        revealed=(),
        block=(0, 0),
        ms=0.0,
        ids=plan.canvas,
        guesses=nothing,
        samples=nothing,
        text="",
        completion_tokens=0,
        finish_reason=None,
        seed=plan.sampling.seed,
    )
