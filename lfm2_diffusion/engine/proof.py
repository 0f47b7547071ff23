"""Questions that any working chat model answers: what tells a checkpoint that runs from one that writes junk."""

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from lfm2_diffusion.decoding.frame import Frame
from lfm2_diffusion.engine.engine import Engine
from lfm2_diffusion.request.request import Request

KNOWN = {
    "What is the capital of France?": "paris",
    "What colour is grass?": "green",
    "What is the opposite of hot?": "cold|cool",
    "What is 2 + 3?": "5|five",
}
KNOWN_GAPS = {  # for a model that cannot chat
    "The capital of France is ___.": "paris",
    "Fresh grass is ___ in colour.": "green",
    "The opposite of hot is ___.": "cold|cool",
}


class Trial(NamedTuple):
    question: str
    answer: str
    right: bool


def trials(engine: Engine) -> Iterator[Trial]:
    config = engine.config
    for question, known in (KNOWN if config.chats else KNOWN_GAPS).items():
        request = Request(prompt=question, max_tokens=config.max_tokens) if config.chats else Request(template=question)
        answer = own_answer(engine, request).text
        yield Trial(question, answer, bool(re.search(rf"\b({known})\b", answer, re.IGNORECASE)))


def own_answer(engine: Engine, request: Request) -> Frame:
    """By diffusion if the model has it, and without a thought, whatever the settings ask of visitors."""
    planner = replace(
        engine.planner, default_mode=engine.config.scheme.modes[0], max_prompt_tokens=engine.config.max_model_len
    )
    return deque(engine.run(planner.plan(request.model_copy(update={"reasoning_effort": "none"}))), maxlen=1).pop()
