"""From a request to a plan. That takes no model work, and finds all that is wrong with the request."""

import math
import secrets
from dataclasses import dataclass

from lfm2_diffusion.decoding.card import Card
from lfm2_diffusion.decoding.plan import Plan
from lfm2_diffusion.decoding.request import MAX_STEPS, Extras, Message, Mode, Read, Request
from lfm2_diffusion.errors import RequestError
from lfm2_diffusion.text.answer import Ending
from lfm2_diffusion.text.chat import ChatFormat, clean, has_piled_marks
from lfm2_diffusion.text.tokenizer import Tokenizer

DETAIL_ALTERNATIVES = 5
# Text past this many characters per allowed token is refused without being tokenised.
MAX_CHARACTERS_PER_TOKEN = 32
MAX_PILED_MARKS = 256  # normalising takes time in the square of their number
# The middle ends where the model starts to write this much of the suffix itself.
SUFFIX_STOP_CHARACTERS = 24


@dataclass(frozen=True)
class Planner:
    card: Card
    tokenizer: Tokenizer
    chat: ChatFormat
    default_mode: Mode
    max_prompt_tokens: int
    context: int  # the model's, or less where the pool of caches is smaller

    def plan(self, request: Request, extras: Extras) -> Plan:
        """Raises `RequestError`."""
        card, read = self.card, extras.read or Read()
        self._check_ids("stop_token_ids", extras.stop_token_ids)
        self._check_ids("logprob_token_ids", extras.watched_ids)
        messages = _messages(request, self.max_prompt_tokens) if extras.raw_prompt is None else ()
        prompt_ids = self._prompt_ids(messages, extras)
        if extras.read and (read.read_only or read.canvas is not None or read.length):
            canvas = self._read_canvas(read, request.max_tokens)
        else:
            canvas = self._canvas(request)
        request = card.scheme.adjust(card, request, read, len(canvas))
        suffix_ids = self._encode("suffix", extras.suffix or "", self.max_prompt_tokens)
        if (total := len(prompt_ids) + len(suffix_ids) + len(canvas)) > self.context:
            raise RequestError("max_tokens", f"Prompt and answer take {total} tokens; the limit is {self.context}.")
        if any(not 0 <= start < stop <= len(prompt_ids) for start, stop in read.bidirectional_spans):
            raise RequestError("read", f"A bidirectional span must lie within the prompt's {len(prompt_ids)} tokens.")

        fixed = any(token is not None for token in canvas)
        # A canvas given in full is a whole answer, and the model is shown so.
        closed = fixed and request.canvas is not None and (canvas[-1] is not None or not request.max_tokens)
        suffix_stop = (extras.suffix or "")[:SUFFIX_STOP_CHARACTERS] if (extras.suffix or "").strip() else ""
        alternatives = DETAIL_ALTERNATIVES if request.details or fixed else 0
        tail_ids = suffix_ids or (card.closing_ids if closed else ())
        steps = self._steps(request, read, len(canvas))
        # Proofreading takes up to a pass a slot, so by default it yields to a smaller budget.
        tolerance = card.tolerance if steps >= len(canvas) and not extras.read else 0.0
        mode = self._mode(request, needs_diffusion=fixed or bool(suffix_ids) or extras.read is not None)
        spare = 0 if mode == "ar" else min(card.scheme.spare_positions, self.context - total)
        ending = Ending(
            ids=frozenset((*card.end_ids, *extras.stop_token_ids)),
            markers=card.end_markers,
            stops=tuple(stop for stop in (*request.stop, suffix_stop) if stop),
            trim="none" if extras.raw_prompt is not None else "tidy" if card.tidy and not fixed else "spaces",
        )
        return Plan(
            messages=messages,
            prompt_ids=prompt_ids,
            canvas=canvas,
            tail_ids=tail_ids,
            prediction_ids=self._encode("prediction", _clean("prediction", request.prediction), self.max_prompt_tokens),
            mode=mode,
            steps=steps,
            block_size=request.block_size or card.block_size,
            temperature=request.temperature,
            top_p=request.top_p,
            threshold=card.threshold if request.threshold is None else request.threshold,
            tolerance=tolerance if request.tolerance is None else request.tolerance,
            order=request.order,
            cache=request.cache,
            seed=secrets.randbits(31) if request.seed is None else request.seed,
            ending=Ending(when_full=False) if read.read_only else ending,
            alternatives=max(alternatives, extras.alternatives or 0),
            watched_ids=tuple(dict.fromkeys(extras.watched_ids)),
            constrained=read.constrained,
            read=read,
            positions=len(prompt_ids) + len(canvas) + len(tail_ids) + spare,
            cache_salt=request.cache_salt,
        )

    def _mode(self, request: Request, needs_diffusion: bool) -> Mode:
        mode = request.mode or ("diffusion" if needs_diffusion else self.default_mode)
        if mode not in self.card.scheme.modes:
            raise RequestError("mode", f"This model has no mode {mode}. It has: {', '.join(self.card.scheme.modes)}.")
        if needs_diffusion and mode != "diffusion":
            raise RequestError("mode", "A canvas, a suffix or a read needs the mode diffusion.")
        return mode

    def _steps(self, request: Request, read: Read, slots: int) -> int:
        usual = 1 if read.read_only else math.ceil(slots * self.card.steps_per_token)
        return min(read.max_steps or request.steps or usual, MAX_STEPS)

    def _prompt_ids(self, messages: tuple[Message, ...], extras: Extras) -> tuple[int, ...]:
        limit, raw = self.max_prompt_tokens, extras.raw_prompt
        if raw is None:
            ids = self.chat.encode([(message.role, message.content) for message in messages], extras.template_options)
            # A read lays out the whole turn itself.
            thought = list(self.card.empty_thought_ids)
            if not (extras.read or extras.template_options.get("enable_thinking") or ids[-len(thought) :] == thought):
                ids += thought
        elif isinstance(raw, str):
            _refuse_huge("prompt", len(raw), limit)
            ids = self.tokenizer.encode(raw, start_token=True)
        else:
            ids = list(raw)
            self._check_ids("prompt", raw)
        if not ids:
            raise RequestError("prompt", "empty prompt")
        if len(ids) > limit:
            raise RequestError("prompt", f"The prompt has {len(ids)} tokens; the limit is {limit}.")
        return tuple(ids)

    def _canvas(self, request: Request) -> tuple[int | None, ...]:
        limit = self.card.max_canvas
        if (request.max_tokens or 0) > limit:
            raise RequestError("max_tokens", f"max_tokens is {request.max_tokens}; the limit is {limit}.")
        _refuse_huge("canvas", sum(len(item) for item in request.canvas or () if isinstance(item, str)), limit)
        slots: list[int | None] = []
        for item in request.canvas or ():
            if isinstance(item, str):
                slots += self._encode("canvas", _clean("canvas", item), limit) if item else ()
            else:
                self._check_ids("canvas", () if item is None else (item,))
                slots.append(None if item == self.card.mask_id else item)
            if len(slots) > limit:
                raise RequestError("canvas", f"The canvas has more than the limit of {limit} slots.")
        length = request.max_tokens or len(slots) or self.card.max_tokens
        if len(slots) > length:
            raise RequestError("canvas", f"The canvas has {len(slots)} slots, more than max_tokens ({length}).")
        return (*slots, *[None] * (length - len(slots)))

    def _read_canvas(self, read: Read, max_tokens: int | None) -> tuple[int | None, ...]:
        width = read.length or len(read.canvas or ()) or self.card.block_size
        if width > (limit := self.card.scheme.widest_read(self.card)):
            raise RequestError("read", f"The canvas is {width} wide; the limit is {limit}.")
        if read.canvas is not None and len(read.canvas) != width:
            raise RequestError("read", f"The seed canvas has {len(read.canvas)} ids, but the canvas is {width} wide.")
        if any(not 0 <= slot < width for slot in read.pinned):
            raise RequestError("read", f"A pinned position must be from 0 to {width - 1}.")
        self._check_ids("read", read.canvas or ())
        slots = [None if token == self.card.mask_id else token for token in read.canvas or [self.card.mask_id] * width]
        slots = self.card.scheme.held(slots, read)
        length = width if read.read_only else min(max_tokens or width, self.card.max_canvas)
        return (*slots, *[None] * (length - width))[:length]

    def _encode(self, field: str, text: str, limit: int) -> tuple[int, ...]:
        _refuse_huge(field, len(text), limit)
        ids = self.tokenizer.encode(text)
        if len(ids) > limit:
            raise RequestError(field, f"The {field} has {len(ids)} tokens; the limit is {limit}.")
        return tuple(ids)

    def _check_ids(self, field: str, ids: tuple[int, ...]) -> None:
        for token in ids:
            if not 0 <= token < self.card.vocabulary:
                raise RequestError(field, f"Token id {token} is not from 0 to {self.card.vocabulary - 1}.")


def _messages(request: Request, limit: int) -> tuple[Message, ...]:
    if request.prompt is not None and request.messages is not None:
        raise RequestError("prompt", "Give prompt or messages, not both.")
    given = request.messages or (Message(role="user", content=request.prompt or ""),)
    _refuse_huge("prompt", sum(len(message.content.strip()) for message in given), limit)
    field = "prompt" if request.messages is None else "messages"
    messages = tuple(Message(role=message.role, content=_clean(field, message.content).strip()) for message in given)
    if not any(message.content for message in messages):
        raise RequestError(field, "empty prompt")
    return messages


def _clean(field: str, text: str) -> str:
    if has_piled_marks(text, MAX_PILED_MARKS):
        raise RequestError(field, f"A character has more than the limit of {MAX_PILED_MARKS} combining marks.")
    return clean(text)


def _refuse_huge(field: str, characters: int, limit: int) -> None:
    if characters > limit * MAX_CHARACTERS_PER_TOKEN:
        raise RequestError(field, f"The {field} has {characters} characters; the limit is {limit} tokens.")
