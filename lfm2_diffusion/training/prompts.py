"""The prompts that a model is trained on: ones that it writes itself, or the user's."""

import random
import re
import tomllib
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import NamedTuple, Protocol

from lfm2_diffusion.decoding.frame import Frame
from lfm2_diffusion.decoding.plan import Plan
from lfm2_diffusion.engine.engine import Engine
from lfm2_diffusion.errors import RequestError
from lfm2_diffusion.request.prompt import Raw
from lfm2_diffusion.request.request import Request
from lfm2_diffusion.text.chat import Message

HELD_OUT = 8
OPENINGS = Path(__file__).with_name("openings.toml")
QUESTION_TOKENS, MESSAGE_TOKENS = 24, 72  # the most that the model adds to an opening of each kind
MESSAGE_SHARE, OTHER_SYSTEM_SHARE, FOLLOW_UP_SHARE = 0.15, 0.2, 0.14
MOST_EARLIER_TURNS = 5
AT_ONCE = 16  # turns, which share their batches
REPEAT_TEMPERATURE = 0.7  # so that a prompt which comes again gets another answer


class Asked(NamedTuple):
    ids: Sequence[int]  # for the model that wrote or encoded it
    temperature: float = 0.0
    messages: tuple[Message, ...] = ()  # for any other

    @property
    def has_answer(self) -> bool:
        return bool(self.messages) and self.messages[-1].role == "assistant"


class Prompts(Protocol):
    held_out: Sequence[Asked]

    def stream(self, start: int) -> Iterator[Asked]:
        """Endless. `start` is how many earlier runs have used."""

    def answered(self, messages: tuple[Message, ...]) -> None:
        """A chat that a later prompt may go on with."""
        return


class GivenPrompts(Prompts):
    def __init__(self, prompts: Sequence[Asked], held_out: int = HELD_OUT) -> None:
        distinct = list(dict.fromkeys(prompts))
        if len(distinct) < 2 * HELD_OUT:
            raise RequestError("", f"There are {len(distinct)} different prompts: give at least {2 * HELD_OUT}.")
        random.Random(0).shuffle(distinct)
        held_out = min(held_out, max(len(distinct) // 10, HELD_OUT))
        self.held_out, self._rest = distinct[:held_out], distinct[held_out:]

    def stream(self, start: int) -> Iterator[Asked]:
        for turn in count(start):
            epoch, place = divmod(turn, len(self._rest))
            yield self._rest[place]._replace(temperature=REPEAT_TEMPERATURE if epoch else 0.0)


class _Opening(NamedTuple):
    before: tuple[Message, ...]
    text: str
    is_question: bool  # which ends with its first sentence

    @property
    def max_tokens(self) -> int:
        return QUESTION_TOKENS if self.is_question else MESSAGE_TOKENS

    def completed_by(self, written: str) -> str:
        text = self.text + written
        sentence = re.match(r"(?s).*?[?.](?=\s)|.*", text) if self.is_question else None
        return sentence[0] if sentence else text


class OwnPrompts(Prompts):
    """The model writes the user's turn too, from a few random words that open it."""

    def __init__(self, engine: Engine, system: str | None, held_out: int = HELD_OUT) -> None:
        self._engine, self._system = engine, system
        self._answered = deque[tuple[Message, ...]](maxlen=AT_ONCE)
        lists = tomllib.loads(OPENINGS.read_text(encoding="utf-8"))
        self._lists = {name: re.split(r"[|\n]", text.strip()) for name, text in lists.items()}
        self._lists["number"] = [str(number) for number in (*range(2, 100), *range(2, 21), *range(10, 500, 10))]
        pieces = [engine.tokenizer.decode([token]) for token in range(engine.config.vocab_size)]
        for name, pattern in {"word": r" [a-z]{5,}(?<!ly)(?<!ed)", "name": r" [A-Z][a-z]{4,}"}.items():
            self._lists[name] = [piece[1:] for piece in pieces if re.fullmatch(pattern, piece)] or self._lists["topic"]
        try:
            engine.planner.chat.encode([("system", "Hi"), ("user", "Hi")], {})
        except RequestError:  # this template has no system turn
            self._lists["systems"] = [""]
        self.held_out = self._write(random.Random("held out"), held_out)

    def stream(self, start: int) -> Iterator[Asked]:
        rng = random.Random(start)
        while True:
            yield from self._write(rng, AT_ONCE)

    def answered(self, messages: tuple[Message, ...]) -> None:
        if len(messages) <= MOST_EARLIER_TURNS and not any(one.messages == messages[:-1] for one in self.held_out):
            self._answered.append(messages)

    def about(self, text: str, rng: random.Random) -> Asked:
        """A task on `text`."""
        parts = rng.sample([self._pick("about", rng), text], 2)
        system = (Message(role="system", content=self._system),) if self._system else ()
        return self._encoded(system, "\n\n".join(parts))

    def _write(self, rng: random.Random, number: int) -> list[Asked]:
        openings = [self._opening(rng) for _ in range(number)]
        frames = self._engine.finish_all([self._plan(opening, rng) for opening in openings])
        return [self._asked(opening, frame) for opening, frame in zip(openings, frames, strict=True)]

    def _opening(self, rng: random.Random) -> _Opening:
        if self._answered and rng.random() < FOLLOW_UP_SHARE:
            return _Opening(self._answered.pop(), self._pick("follow_ups", rng), is_question=True)
        system = self._pick("systems", rng) if rng.random() < OTHER_SYSTEM_SHARE else self._system
        is_question = rng.random() >= MESSAGE_SHARE
        text = self._pick("questions" if is_question else "messages", rng)
        return _Opening((Message(role="system", content=system),) if system else (), text, is_question)

    def _pick(self, name: str, rng: random.Random) -> str:
        return re.sub(r"\{(\w+)\}", lambda field: self._pick(field[1], rng), rng.choice(self._lists[name]))

    def _plan(self, opening: _Opening, rng: random.Random) -> Plan:
        turns = [*((turn.role, turn.content) for turn in opening.before), ("user", opening.text)]
        ids = self._engine.planner.chat.encode(turns, {}, continue_final_message=True)
        request = Request(
            mode="ar",
            max_tokens=opening.max_tokens,
            stop=("\n",) if opening.is_question else (),
            temperature=1,
            min_p=0.02,
            seed=rng.getrandbits(31),
        )
        return self._engine.plan(request, Raw(tuple(ids)))

    def _asked(self, opening: _Opening, frame: Frame | Exception) -> Asked:
        if isinstance(frame, Exception):
            raise frame
        return self._encoded(opening.before, opening.completed_by(frame.text))

    def _encoded(self, before: tuple[Message, ...], text: str) -> Asked:
        messages = (*before, Message(role="user", content=text))
        return Asked(
            self._engine.plan(Request(messages=messages, max_tokens=1, reasoning_effort="none")).prompt.ids,
            messages=messages,
        )
