"""Frames as OpenAI's replies, whole and streamed."""

import secrets
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from lfm2_diffusion.decoding.frame import Frame
from lfm2_diffusion.decoding.plan import Plan
from lfm2_diffusion.engine.engine import Engine
from lfm2_diffusion.engine.job import Job, Place, Step
from lfm2_diffusion.web.encoding import json_line
from lfm2_diffusion.web.errors import cut_short
from lfm2_diffusion.web.lines import prediction_usage
from lfm2_diffusion.web.openai.bodies import Body, ChatBody
from lfm2_diffusion.web.openai.logprobs import LogprobsWriter
from lfm2_diffusion.web.openai.tools import new_call_id, prompt_tokens, thought_tokens, tool_of

MASK = "░"  # in a `diffusing` frame, a slot with no guess yet


class Reply:
    def __init__(self, engine: Engine, body: Body, plans: Sequence[Plan]) -> None:
        self._body, self._plans = body, plans
        self._config, self._tokenizer = engine.config, engine.tokenizer
        self._chat = isinstance(body, ChatBody)
        self._id = ("chatcmpl-" if self._chat else "cmpl-") + secrets.token_hex(12)
        self._created = int(time.time())
        self._call_ids = [new_call_id() for _ in plans]

    def whole(self, steps: Iterable[Step]) -> bytes:
        """Each choice is encoded as it ends: as objects, logprobs take ten times the memory."""
        choices, last_frames = {}, {}
        for index, frame in steps:
            text, slots = self._shown(index, frame)
            tool = tool_of(frame)
            message = {"content": None, "tool_calls": [self._call(index, tool, text)]} if tool else {"content": text}
            content = (
                {"message": {"role": "assistant"} | message | _reasoning(frame.reasoning)}
                if self._chat
                else {"text": text}
            )
            choice = self._choice(index, content, self._logprobs(index, frame, range(slots))) | self._ending(frame)
            choices[index], last_frames[index] = json_line(choice).rstrip(), frame
        before, _, after = json_line(self._envelope([]) | {"usage": self._usage(last_frames)}).rpartition(b"[]")
        return b"".join([before, b"[", b",".join(choices[index] for index in sorted(choices)), b"]", after])

    def stream(self, job: Job) -> Iterator[bytes]:
        """Server-sent events."""
        try:
            last_frames, is_opened = {}, False
            thought: dict[int, int] = {}  # by choice, the characters that have been sent
            sent: dict[int, tuple[str, int]] = {}  # by choice: its text, and slots with logprobs
            for event in job.events():
                if isinstance(event, Place):
                    if event.ahead:
                        yield b": queue %d\n\n" % event.ahead
                    continue
                index, frame = event
                is_undecided = self._body.offers_tools and not (frame.decision or frame.finish_reason)
                if self._chat and not (is_opened or self._body.diffusing) and (frame.reasoning or not is_undecided):
                    # As OpenAI's client needs them: in order, and alone, or it counts their logprobs twice.
                    is_opened = True
                    yield from (_event(self._opening(choice)) for choice in range(len(self._plans)))
                if news := frame.reasoning[thought.get(index, 0) :]:
                    thought[index] = len(frame.reasoning)
                    yield _event(self._envelope([self._choice(index, {"delta": _reasoning(news)}, None)]))
                if is_undecided:
                    continue
                if self._body.diffusing:
                    yield _event(self._diffusing(index, frame))
                elif (settled := self._shown(index, frame)) != sent.get(index):
                    if index not in sent and (tool := tool_of(frame)):
                        yield _event(self._call_delta(index, self._call(index, tool, ""), None))
                    text, slots = sent.get(index, ("", 0))
                    logprobs = self._logprobs(index, frame, range(slots, settled[1])) if settled[1] > slots else None
                    if (news := settled[0][len(text) :]) or logprobs:
                        if tool_of(frame):
                            yield _event(self._call_delta(index, {"function": {"arguments": news}}, logprobs))
                        else:
                            yield _event(self._delta(index, news, logprobs, with_role=False))
                    sent[index] = settled
                if frame.finish_reason:
                    # No content, not even "": a client that replaces text would blank the answer.
                    content: dict[str, Any] = {"delta": {}} if self._chat else {"text": ""}
                    yield _event(self._envelope([self._choice(index, content, None) | self._ending(frame)]))
                    last_frames[index] = frame
            if self._body.stream_options.include_usage:
                yield _event(self._envelope([]) | {"usage": self._usage(last_frames)})
        except Exception as error:
            yield _event(cut_short(job, error).openai())
        yield b"data: [DONE]\n\n"

    def _echoed(self, index: int) -> Sequence[int]:
        return self._plans[index].prompt.ids if self._body.echoes else ()

    def _shown(self, index: int, frame: Frame) -> tuple[str, int]:
        """What is settled, after any echo of the prompt. That waits until it is scored."""
        (text, slots), echoed = self._settled(frame), self._echoed(index)
        if self._plans[index].sampling.prompt_logprobs and len(frame.prompt_logprobs) < len(echoed) - 1:
            return "", 0
        return b"".join(self._tokenizer.spell_out(echoed)).decode(errors="ignore") + text, len(echoed) + slots

    def _settled(self, frame: Frame) -> tuple[str, int]:
        """The text that will not change, and the slots that it comes from."""
        if self._body.length == 0:
            return "", 0
        if not self._body.vllm_xargs.diffusion_read_only:
            return frame.text, frame.completion_tokens - frame.unused_slots
        if not frame.finish_reason:
            return "", 0
        slots = min(self._body.length or len(frame.ids), len(frame.ids))
        return self._tokenizer.decode([token for token in frame.ids[:slots] if token is not None]), slots

    def _diffusing(self, index: int, frame: Frame) -> dict[str, Any]:
        if frame.finish_reason:
            text, slots = self._shown(index, frame)
            chunk = self._delta(index, text, self._logprobs(index, frame, range(slots)), with_role=True)
        else:
            chunk = self._delta(index, self._draft(frame, self._plans[index]), None, with_role=True)
        # A full canvas may still need a pass, so only the last frame reaches 1.
        progress = 1.0 if frame.finish_reason else min(1 - frame.ids.count(None) / len(frame.ids), 0.999)
        return chunk | {"diffusion_meta": {"diffusion_content": True, "diffusion_progress": round(progress, 3)}}

    def _draft(self, frame: Frame, plan: Plan) -> str:
        """The canvas up to the end of the active block, with the model's guesses in its masks."""
        pieces = []
        for slot in range(frame.reasoning_tokens, frame.block[1]):
            if frame.ids[slot] in plan.stopping.ids:
                break
            token, guess = frame.tokens[slot], frame.guesses[slot]
            pieces.append(token if token is not None else guess if guess is not None else MASK)
        text = "".join(pieces)
        for stop in plan.stopping.stops + plan.stopping.markers:
            text = text.partition(stop)[0]
        return text.lstrip() if self._chat else text

    def _opening(self, index: int) -> dict[str, Any]:
        """What may yet be a call has no content."""
        delta = {"role": "assistant"} | ({} if self._body.offers_tools else {"content": ""})
        return self._envelope([self._choice(index, {"delta": delta}, None)])

    def _delta(self, index: int, text: str, logprobs: dict[str, Any] | None, *, with_role: bool) -> dict[str, Any]:
        delta = ({"role": "assistant"} if with_role else {}) | {"content": text}
        return self._envelope([self._choice(index, {"delta": delta} if self._chat else {"text": text}, logprobs)])

    def _call(self, index: int, tool: str, arguments: str) -> dict[str, Any]:
        return {"id": self._call_ids[index], "type": "function", "function": {"name": tool, "arguments": arguments}}

    def _call_delta(self, index: int, call: dict[str, Any], logprobs: dict[str, Any] | None) -> dict[str, Any]:
        return self._envelope([self._choice(index, {"delta": {"tool_calls": [{"index": 0} | call]}}, logprobs)])

    @staticmethod
    def _choice(index: int, content: dict[str, Any], logprobs: object) -> dict[str, Any]:
        return {"index": index, **content, "logprobs": logprobs, "finish_reason": None}

    def _ending(self, frame: Frame) -> dict[str, Any]:
        reason = "tool_calls" if tool_of(frame) and frame.finish_reason == "stop" else frame.finish_reason
        reason = "length" if self._body.length == 0 else reason
        return {"finish_reason": reason} | ({"scores": frame.scores} if frame.scores else {})

    def _logprobs(self, index: int, frame: Frame, slots: range) -> dict[str, Any] | None:
        if self._body.listed_tokens is None:
            return None
        logprobs = LogprobsWriter(self._body, self._tokenizer)
        return logprobs.chat(frame, slots) if self._chat else logprobs.completion(frame, slots, self._echoed(index))

    def _usage(self, last_frames: Mapping[int, Frame]) -> dict[str, Any]:
        """A prompt counts once, however many choices it has."""
        firsts = range(0, len(self._plans), self._body.samples)
        prompts = {index: prompt_tokens(self._plans[index], last_frames[index]) for index in firsts}
        prompt = sum(prompts.values())
        cached = sum(min(last_frames[index].cached_tokens, tokens) for index, tokens in prompts.items())
        completion = sum(self._settled(frame)[1] + thought_tokens(frame) for frame in last_frames.values())
        details = {**prediction_usage((self._plans[index], frame) for index, frame in last_frames.items())}
        if reasoning := sum(frame.reasoning_tokens + thought_tokens(frame) for frame in last_frames.values()):
            details["reasoning_tokens"] = reasoning
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        } | ({"completion_tokens_details": details} if details else {})

    def _envelope(self, choices: list[dict[str, Any]]) -> dict[str, Any]:
        chat_kind = "chat.completion.chunk" if self._body.stream else "chat.completion"
        kind = chat_kind if self._chat else "text_completion"
        envelope = {"id": self._id, "object": kind, "created": self._created, "model": self._config.name}
        return envelope | {"choices": choices} | ({"usage": None} if self._body.stream_options.include_usage else {})


def _reasoning(text: str) -> dict[str, str]:
    """Under the names of vLLM and of llama.cpp."""
    return {"reasoning": text, "reasoning_content": text} if text else {}


def _event(value: object) -> bytes:
    return b"data: " + json_line(value) + b"\n"
