"""Runs the decoder that a plan asks for, makes a frame after each pass, and stops it once the answer has ended."""

import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace

from lfm2_diffusion.decoding import autoregressive, bidirectional, causal_prefix, read, speculative, uniform_noise
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.frame import Frame
from lfm2_diffusion.decoding.plan import Plan
from lfm2_diffusion.models.card import Card
from lfm2_diffusion.models.model import Context, Model
from lfm2_diffusion.text.answer import Answer, AnswerReader, slot_texts

# Changes the canvas, and yields after each pass. It need not look for the answer's end.
Decoder = Callable[[Context, Card, Canvas], Iterator[None]]


def first_frame(model: Model, plan: Plan) -> Frame:
    unread = Answer(tuple(slot_texts(model.tokenizer, plan.canvas)), "", 0, None)
    return _frame(model, Canvas(plan, model.card.mask_id), unread, 0, 0.0)


def run(model: Model, plan: Plan) -> Generator[Frame, None, None]:
    card, reading = model.card, plan.read.read_only
    canvas = Canvas(plan, card.mask_id)
    if reading:
        reader = AnswerReader(model.tokenizer)
    else:
        reader = AnswerReader(model.tokenizer, plan.end_ids, card.end_markers, plan.stop, plan.trim)
        if (given := reader.read(canvas.ids)).finish_reason:
            yield _frame(model, canvas, given, 0, 0.0)
            return

    seconds, resumed = 0.0, time.perf_counter()
    with model.context(len(canvas.sequence()), plan.read.bidirectional_spans) as context:
        for step, _ in enumerate(_decoder(card, plan)(context, card, canvas), start=1):
            answer = reader.read(canvas.ids)
            if reading and not all(canvas.choices):
                answer = replace(answer, finish_reason=None)
            seconds += time.perf_counter() - resumed
            frame = _frame(model, canvas, answer, step, seconds)
            if frame.finish_reason:
                break
            yield frame
            canvas.revealed.clear()
            resumed = time.perf_counter()
    yield frame  # with the cache given back, as a caller need not ask for more after the last frame


def _decoder(card: Card, plan: Plan) -> Decoder:
    if card.noise:
        return uniform_noise.denoise
    if plan.read.read_only:
        return read.read
    if plan.mode == "diffusion":
        return bidirectional.denoise if card.scheme == "bidirectional" else causal_prefix.denoise
    return autoregressive.write if plan.mode == "ar" else speculative.write


def _frame(model: Model, canvas: Canvas, answer: Answer, step: int, seconds: float) -> Frame:
    ids = tuple(canvas.drafts.get(slot, token) for slot, token in enumerate(canvas.ids))
    tokens = tuple(slot_texts(model.tokenizer, ids)) if canvas.drafts else answer.tokens
    guesses = (
        model.tokenizer.decode([choice.id]) if choice and token is None else None
        for token, choice in zip(tokens, canvas.choices, strict=True)
    )
    return Frame(
        step=step,
        tokens=tokens,
        revealed=tuple(sorted(canvas.revealed)),
        block=(canvas.block.start, canvas.block.stop),
        ms=seconds * 1000,
        ids=ids,
        guesses=tuple(guesses),
        choices=tuple(canvas.choices),
        text=answer.text,
        completion_tokens=answer.completion_tokens,
        finish_reason=answer.finish_reason,
    )
