"""One answer under way: its decoder, and the frames that show its canvas. Whoever holds it runs its passes."""

import math
from dataclasses import replace

from lfm2_diffusion.backends.passes import Pass, Result, Traits
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.frame import Frame
from lfm2_diffusion.decoding.grammar_canvas import GrammarCanvas
from lfm2_diffusion.decoding.plan import Plan
from lfm2_diffusion.models.config import ModelConfig
from lfm2_diffusion.text.detokenizer import Detokenized, StoppingCriteria, detokenize, slot_texts
from lfm2_diffusion.text.tokenizer import Tokenizer

MAX_PASSES_PER_SLOT = 16  # no decoder comes near it: a gap's search, the dearest, takes about 8


class DecodeState:
    def __init__(self, config: ModelConfig, tokenizer: Tokenizer, traits: Traits, plan: Plan) -> None:
        self.waiting: Pass | None = None  # None once the answer has ended
        self._tokenizer = tokenizer
        self._canvas = (
            GrammarCanvas(plan, config.mask_id, plan.grammar) if plan.grammar else Canvas(plan, config.mask_id)
        )
        self._decoder = config.scheme.decoder(config, self._canvas, traits)
        self._block = range(0)  # of the last pass: the canvas already has the next one's
        self._passes_left = most_passes(plan)
        self._answer = self._read(plan.stopping)
        if not self._answer.finish_reason:
            self.waiting = next(self._decoder)

    def record(self, result: Result) -> None:
        """Takes the result of the waiting pass. Raises `RequestError` if a grammar meets a limit or a dead end."""
        canvas, stopping = self._canvas, self._canvas.plan.stopping
        self._block = canvas.block
        try:
            self.waiting = self._decoder.send(result)
        except StopIteration:
            self.waiting, stopping = None, replace(stopping, when_full=True)
        self._passes_left -= 1
        self._answer = self._read(stopping)
        if self._answer.finish_reason:
            self.waiting = None
        elif self.waiting is None:
            raise RuntimeError("The decoder ended before the answer.")
        elif not self._passes_left:
            raise RuntimeError("The decoder took more passes than its plan can need.")

    def frame(self, step: int, seconds: float, cached_tokens: int) -> Frame:
        """With what has been revealed since the last one."""
        frame = _frame(self._tokenizer, self._canvas, self._answer, self._block, step, seconds, cached_tokens)
        self._canvas.revealed.clear()
        self._canvas.corrected.clear()
        return frame

    def _read(self, stopping: StoppingCriteria) -> Detokenized:
        """Only a valid answer says `stop`, and none ends before its prompt is scored."""
        canvas, plan = self._canvas, self._canvas.plan
        answer = detokenize(self._tokenizer, canvas.ids, stopping)
        if plan.prompt_logprobs and len(canvas.prompt_logprobs) < len(plan.prompt_ids) - 1:
            return replace(answer, finish_reason=None)
        if (
            answer.finish_reason == "stop"
            and plan.grammar
            and plan.grammar.check
            and not plan.grammar.check(answer.text)
        ):
            return replace(answer, finish_reason="length")
        return answer


def most_passes(plan: Plan) -> int:
    """Whatever the decoder. A read's `max_steps` is for each block."""
    slots = len(plan.canvas) + sum(len(label.scored_ids) for label in plan.labels)
    blocks = math.ceil(len(plan.canvas) / plan.block_size) if plan.read.max_steps else 1
    return len(plan.prompt_ids) + MAX_PASSES_PER_SLOT * slots + plan.steps * blocks


def first_frame(config: ModelConfig, tokenizer: Tokenizer, plan: Plan) -> Frame:
    unread = Detokenized(tuple(slot_texts(tokenizer, plan.canvas)), "", 0, None)
    return _frame(tokenizer, Canvas(plan, config.mask_id), unread, range(0), 0, 0.0, 0)


def _frame(
    tokenizer: Tokenizer,
    canvas: Canvas,
    answer: Detokenized,
    block: range,
    step: int,
    seconds: float,
    cached_tokens: int,
) -> Frame:
    ids, tokens = list(canvas.ids), answer.tokens
    if canvas.drafts and not answer.finish_reason:
        for slot, token in canvas.drafts.items():
            ids[slot] = token
        tokens = tuple(slot_texts(tokenizer, ids))
    guesses: list[str | None] = [None] * len(ids)
    for slot in block:
        if tokens[slot] is None and (sample := canvas.samples[slot]):
            guesses[slot] = tokenizer.decode([sample.id])
    gaps = canvas.plan.stopping.gaps if answer.finish_reason else ()
    return Frame(
        step=step,
        tokens=tokens,
        revealed=tuple(sorted(slot for slot in canvas.revealed if ids[slot] is not None)),
        corrected=tuple(sorted(slot for slot in canvas.corrected if ids[slot] is not None)),
        block=(block.start, block.stop),
        ms=seconds * 1000,
        ids=tuple(ids),
        guesses=tuple(guesses),
        samples=tuple(canvas.samples),
        text=answer.text,
        completion_tokens=answer.completion_tokens,
        finish_reason=answer.finish_reason,
        cached_tokens=cached_tokens,
        predicted_tokens=sum(slot < answer.completion_tokens for slot in canvas.predicted),
        unused=frozenset(slot for slot, token in enumerate(ids if canvas.plan.gaps else ()) if token == canvas.mask_id),
        gaps=tuple("".join(filter(None, tokens[gap.start : gap.stop])).strip(" ") for gap in gaps),
        likelihoods=canvas.likelihoods,
        seed=canvas.plan.seed,
        prompt_logprobs=canvas.prompt_logprobs,
    )
