"""The chats that an encoder learns from. It cannot write yet, so a teacher answers the prompts that have no answer."""

import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from lfm2_diffusion.engine.engine import Engine
from lfm2_diffusion.models.model import Model
from lfm2_diffusion.request.request import Request
from lfm2_diffusion.text.chat import Message
from lfm2_diffusion.training.canvases import padding_id
from lfm2_diffusion.training.chats import Chat
from lfm2_diffusion.training.prompts import Asked, Prompts

ANSWER_TOKENS, AT_ONCE = 192, 32
BRIEF = Message(role="system", content="Answer the question directly and concisely.")  # only the teacher sees it
LEAST_TEMPERATURE, MIN_P = 0.3, 0.2
MOST_TOKENS = 1024  # of a chat: the rest of its answer is not learnt


@dataclass(frozen=True)
class Teacher:
    student: Model  # in the chat format that it is to learn
    engine: Callable[[], Engine]  # loaded when a prompt has no answer
    prompts: Prompts

    def __call__(self, asked: Iterable[Asked], rng: random.Random, is_short: bool = False) -> Iterator[Chat]:
        asked = iter(asked)
        while batch := list(islice(asked, AT_ONCE)):
            yield from (self._chat(one.messages, True) for one in batch if one.has_answer)
            if unanswered := [one for one in batch if not one.has_answer]:
                yield from self._answered(unanswered, rng)

    def _answered(self, asked: list[Asked], rng: random.Random) -> Iterator[Chat]:
        engine = self.engine()
        requests = (
            Request(
                reasoning_effort="none",
                messages=one.messages if one.messages[0].role == "system" else (BRIEF, *one.messages),
                max_tokens=ANSWER_TOKENS,
                temperature=max(one.temperature, LEAST_TEMPERATURE),
                min_p=MIN_P,
                seed=rng.getrandbits(31),
                mode="ar" if "ar" in engine.config.scheme.modes else None,
            )
            for one in asked
        )
        for one, frame in zip(asked, engine.finish_all([engine.plan(request) for request in requests]), strict=True):
            if isinstance(frame, Exception):
                raise frame
            messages = (*one.messages, Message(role="assistant", content=frame.text.strip() or "."))
            if has_ended := frame.finish_reason == "stop":
                self.prompts.answered(messages)
            yield self._chat(messages, has_ended)

    def _chat(self, messages: tuple[Message, ...], has_ended: bool) -> Chat:
        """An answer that has ended is followed by its closing, and one token of padding."""
        config, (*turns, last) = self.student.config, messages
        prompt = self.student.chat.encode([(turn.role, turn.content.strip()) for turn in turns], {})
        words = self.student.tokenizer.encode(last.content.strip())
        room = max(MOST_TOKENS - len(prompt), ANSWER_TOKENS)
        has_ended = has_ended and len(words) <= room
        end = [*config.closing_ids, padding_id(config)] * has_ended
        return Chat(prompt, words[:room] + end, has_ended, likeliest=[])
