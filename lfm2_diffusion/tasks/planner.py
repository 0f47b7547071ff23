"""From a request to a plan. That takes no model work, and finds all that is wrong with the request."""

import math
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from lfm2_diffusion.decoding.plan import Plan
from lfm2_diffusion.decoding.prefill import PREFILL_CHUNK
from lfm2_diffusion.errors import PromptTooLong, RequestError
from lfm2_diffusion.models.config import ModelConfig
from lfm2_diffusion.tasks import sampling as steering
from lfm2_diffusion.tasks.checks import check_ids, cleaned, encode, refuse_huge
from lfm2_diffusion.tasks.layout import Layout, Layouts
from lfm2_diffusion.tasks.request import MAX_STEPS, Extras, Message, Mode, Read, Request
from lfm2_diffusion.text.chat import ChatTemplate
from lfm2_diffusion.text.detokenizer import StoppingCriteria, Trim
from lfm2_diffusion.text.tokenizer import Tokenizer

DETAIL_ALTERNATIVES = 5
UNVERIFIED_THRESHOLD = 0.9  # the least by default, where a model that is usually verified is not
DIFFUSION_FIELDS = {"steps", "threshold", "tolerance", "order"}  # no other mode has a use for them
FILL_PROMPT = "Fill in the blank:"  # for gaps without a prompt
# A middle of a fixed length ends where the model starts to write this much of the suffix itself.
SUFFIX_STOP_CHARACTERS = 24


@dataclass(frozen=True)
class Planner:
    config: ModelConfig
    tokenizer: Tokenizer
    chat: ChatTemplate
    default_mode: Mode | None
    max_prompt_tokens: int
    max_model_len: int  # the model's, or less where the pool of caches is smaller

    def plan(self, request: Request, extras: Extras) -> Plan:
        """Raises `RequestError`."""
        config, read, limit = self.config, extras.read or Read(), self.max_prompt_tokens
        check_ids(config, "stop_token_ids", extras.stop_token_ids)
        check_ids(config, "logprob_token_ids", extras.logprob_token_ids)
        layout = self._layouts.of(request, extras)
        messages = _messages(request, limit, FILL_PROMPT if layout.gaps else "") if extras.raw_prompt is None else ()
        prompt_ids = self._prompt_ids(messages, layout, extras, request.continue_final_message)
        canvas = layout.slots[: max(self.max_model_len - len(prompt_ids), 1)] if layout.elastic else layout.slots
        request = config.scheme.adjust(config, request, read, len(canvas))
        if layout.gaps:
            steering.refuse(request, steering.LENGTHS, "A gap finds its own end")
        if extras.prompt_logprobs and "ar" not in config.scheme.modes:
            raise RequestError("echo", "Only a model with the mode ar can give logprobs for a prompt.")
        suffix_ids = encode(self.tokenizer, "suffix", extras.suffix or "", limit)
        longest = max([len(canvas) - bool(layout.gaps), *(len(label.scored_ids) for label in layout.labels)])
        if (total := len(prompt_ids) + len(suffix_ids) + longest) > self.max_model_len:
            raise PromptTooLong(
                "max_tokens", f"Prompt and answer take {total} tokens; the limit is {self.max_model_len}."
            )
        self._check_spans(read.bidirectional_spans, len(prompt_ids))

        tail_ids = suffix_ids or (config.closing_ids if layout.closed else ())
        mode = self._mode(request, layout, extras)
        spare = 0 if mode == "ar" else min(config.scheme.spare_positions, self.max_model_len - total)
        block_size = request.block_size or config.block_size
        steps, block_steps = self._steps(request, read, len(canvas), block_size)
        order = request.order if "order" in request.model_fields_set else config.order
        tolerance, threshold = self._acceptance(request, layout, extras)
        stopping = StoppingCriteria(when_full=False) if read.read_only else self._ending(request, layout, extras)
        needs_runners_up = (layout.fixed and stopping.ids) or stopping.padding or order == "margin" or callable(order)
        grows = request.grow and config.scheme.lookahead == "canvas" and not (layout.fixed or tail_ids or extras.read)
        return Plan(
            messages=messages,
            prompt_ids=prompt_ids,
            canvas=canvas,
            tail_ids=tail_ids,
            prediction_ids=encode(self.tokenizer, "prediction", cleaned("prediction", request.prediction), limit),
            grammar=layout.grammar,
            labels=layout.labels,
            gaps=layout.gaps,
            mode=mode,
            steps=steps,
            block_steps=block_steps,
            block_size=block_size,
            temperature=request.temperature,
            top_p=request.top_p,
            top_k=min(max(request.top_k, 0), config.vocab_size),
            min_p=request.min_p,
            penalties=steering.penalties(config, request, prompt_ids),
            threshold=threshold,
            tolerance=tolerance,
            order=order,
            cache=request.cache if "cache" in request.model_fields_set else config.cache,
            grows=grows,
            seed=secrets.randbits(31) if request.seed is None or request.seed == -1 else request.seed,
            rare_settings=_rare_settings(request, layout, grows),
            stopping=stopping,
            all_but_ends=steering.all_but(stopping.ids, config.vocab_size) if stopping.min_tokens else None,
            prompt_logprobs=extras.prompt_logprobs,
            top_logprobs=max(
                DETAIL_ALTERNATIVES if request.details or needs_runners_up else 0, extras.top_logprobs or 0
            ),
            logprob_token_ids=tuple(dict.fromkeys(extras.logprob_token_ids)),
            constrained=read.constrained,
            read=read,
            positions=len(prompt_ids) + max(longest, len(canvas)) + len(tail_ids) + spare,
            cache_salt=request.cache_salt,
        )

    @cached_property
    def _layouts(self) -> Layouts:
        return Layouts(self.config, self.tokenizer, self.max_prompt_tokens)

    def _check_spans(self, spans: Sequence[tuple[int, int]], prompt_tokens: int) -> None:
        """Spans that overlap run as one pass, which cannot be cut to let others go on."""
        first = last = 0
        for start, stop in sorted(spans):
            if not 0 <= start < stop <= prompt_tokens:
                raise RequestError("read", f"A bidirectional span must lie within the prompt's {prompt_tokens} tokens.")
            first, last = first if start < last else start, max(last, stop)
            if last - first > PREFILL_CHUNK and self.config.scheme.lookahead == "block":
                raise RequestError(
                    "read", f"A bidirectional span has {last - first} tokens; the limit is {PREFILL_CHUNK}."
                )

    def _ending(self, request: Request, layout: Layout, extras: Extras) -> StoppingCriteria:
        config, suffix = self.config, extras.suffix or ""
        ids = frozenset((*(() if request.ignore_eos else config.eos_token_ids), *extras.stop_token_ids))
        if layout.grammar or layout.labels:  # nothing may cut or trim it
            return StoppingCriteria(ids=ids)
        suffix_stop = suffix[:SUFFIX_STOP_CHARACTERS] if suffix.strip() and not layout.gaps else ""
        as_it_is = extras.raw_prompt is not None or layout.gaps
        trim: Trim = (
            "end" if request.continue_final_message else "tidy" if config.tidy and not layout.fixed else "spaces"
        )
        return StoppingCriteria(
            ids=ids,
            padding=ids.intersection(config.padding_ids).difference(extras.stop_token_ids),
            min_tokens=request.min_tokens,
            markers=() if layout.gaps or request.ignore_eos else config.end_markers,  # a gap's grammar rules them out
            stops=tuple(stop for stop in (*request.stop, suffix_stop) if stop),
            trim="none" if as_it_is else trim,
            fixed=range(0) if extras.read else layout.fixed,
            gaps=() if extras.read else layout.open_runs,
        )

    def _mode(self, request: Request, layout: Layout, extras: Extras) -> Mode:
        needs_diffusion = bool(layout.fixed or layout.gaps or extras.suffix or extras.read)
        is_watched = extras.shows_canvas and not (layout.grammar or request.prediction)
        denoises = (
            is_watched
            or layout.closed
            or request.model_fields_set & DIFFUSION_FIELDS
            or "speculative" not in self.config.scheme.modes
        )
        usual: Mode = self.default_mode or ("diffusion" if denoises else "speculative")
        mode = request.mode or ("diffusion" if needs_diffusion else usual)
        if mode not in self.config.scheme.modes:
            raise RequestError("mode", f"This model has no mode {mode}. It has: {', '.join(self.config.scheme.modes)}.")
        if needs_diffusion and mode != "diffusion":
            raise RequestError("mode", "A canvas, a suffix or a read needs the mode diffusion.")
        return mode

    def _acceptance(self, request: Request, layout: Layout, extras: Extras) -> tuple[float, float]:
        """The tolerance and the threshold in force."""
        config, tolerance, threshold = self.config, request.tolerance, request.threshold
        if tolerance is None:
            # Under a grammar, a value must not be merely plausible.
            tolerance = 0.0 if extras.read else 1.0 if layout.grammar and config.tolerance else config.tolerance
        if threshold is None:
            leads_up_to_text = None in layout.slots[: layout.fixed.stop] or extras.suffix or layout.closed
            is_unverified = config.tolerance and (not tolerance or leads_up_to_text)
            threshold = max(config.threshold, UNVERIFIED_THRESHOLD) if is_unverified else config.threshold
        return tolerance, threshold

    def _steps(self, request: Request, read: Read, slots: int, block_size: int) -> tuple[int, int]:
        """The budget in force, and a block's share. Each block gets the same, and at least one."""
        usual = 1 if read.read_only else math.ceil(slots * self.config.steps_per_token)
        steps, blocks = min(read.max_steps or request.steps or usual, MAX_STEPS), math.ceil(slots / block_size)
        if steps >= slots:  # a short last block must not take steps from the full ones
            return steps, block_size
        share = math.ceil(steps / blocks)
        return steps if read.read_only or read.max_steps else min(share * blocks, slots - 1), share

    def _prompt_ids(
        self, messages: tuple[Message, ...], layout: Layout, extras: Extras, continue_final_message: bool
    ) -> tuple[int, ...]:
        limit, raw = self.max_prompt_tokens, extras.raw_prompt
        if continue_final_message:
            if not messages or messages[-1].role != "assistant" or layout.gaps:
                raise RequestError(
                    "continue_final_message",
                    "continue_final_message needs a last message of the assistant's, and no gap.",
                )
            ids = self.chat.encode(_turns(messages, layout), extras.chat_template_kwargs, continue_final_message=True)
        elif raw is None:
            ids = self.chat.encode(_turns(messages, layout), extras.chat_template_kwargs)
            # A read lays out the whole turn itself.
            thought = list(self.config.empty_thought_ids)
            if not (
                extras.read or extras.chat_template_kwargs.get("enable_thinking") or ids[-len(thought) :] == thought
            ):
                ids += thought
            ids += self.tokenizer.encode(layout.prefill)
        elif isinstance(raw, str):
            refuse_huge("prompt", len(raw), limit)
            ids = self.tokenizer.encode_raw(raw, extras.add_special_tokens)
        else:
            ids = list(raw)
            check_ids(self.config, "prompt", raw)
        if not ids:
            raise RequestError("prompt", "empty prompt")
        if len(ids) > limit:
            raise PromptTooLong("prompt", f"The prompt has {len(ids)} tokens; the limit is {limit}.")
        return tuple(ids)


def _rare_settings(request: Request, layout: Layout, grows: bool) -> dict[str, object]:
    settings = steering.in_use(request, (*steering.FIELDS, "continue_final_message")) | (
        {"grow": True} if grows else {}
    )
    # Frame 0 tells every length, so a canvas that was closed for want of one must say so.
    is_closed_anyway = bool(layout.gaps or (layout.fixed and layout.slots[-1] is not None))
    return settings | ({"closed": layout.closed} if layout.closed != is_closed_anyway else {})


def _messages(request: Request, limit: int, default: str) -> tuple[Message, ...]:
    if request.prompt is not None and request.messages is not None:
        raise RequestError("prompt", "Give prompt or messages, not both.")
    given = request.messages or (Message(role="user", content=(request.prompt or "").strip() or default),)
    refuse_huge("prompt", sum(len(message.content.strip()) for message in given), limit)
    refuse_huge("prompt", len(given[-1].content) * request.continue_final_message, limit)
    field = "prompt" if request.messages is None else "messages"
    messages = tuple(Message(role=message.role, content=cleaned(field, message.content).strip()) for message in given)
    if request.continue_final_message:  # how it ends tells the model how to go on
        messages = (*messages[:-1], Message(role=given[-1].role, content=cleaned(field, given[-1].content)))
    if not any(message.content for message in messages):
        raise RequestError(field, "empty prompt")
    return messages


def _turns(messages: tuple[Message, ...], layout: Layout) -> list[tuple[str, str]]:
    """With what the layout tells the model, around the user's last turn."""
    turns: list[tuple[str, str]] = [(message.role, message.content) for message in messages]
    if layout.hint or layout.form:
        asked = turns.pop()[1] if messages[-1].role == "user" else ""
        turns.append(("user", "\n\n".join(filter(None, (layout.hint, asked, layout.form)))))
    return turns
