"""Random outlines of chats: the text that is given, and the places where the base model writes."""

import random
import re
import tomllib
from enum import IntEnum
from pathlib import Path

import torch
from tokenizers import Tokenizer
from torch import Tensor

from training.network import END

DEFAULT_SYSTEM = "Answer the question directly and concisely."
TURNS = 8


class Write(IntEnum):
    """A place in a script where the model writes until its turn ends. Negative, so as never to be a token id."""

    QUESTION = -1
    MESSAGE = -2
    ANSWER = -3


def header(role: str) -> str:
    return f"<|im_start|>{role}\n"


def turn(role: str, text: str) -> str:
    return f"{header(role)}{text}<|im_end|>\n"


class Scripts:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.pieces: list[str] = tokenizer.decode_batch([[token] for token in range(tokenizer.get_vocab_size())])
        lists = tomllib.loads(Path(__file__).with_name("openings.toml").read_text())
        self.choices = {name: re.split(r"[|\n]", text.strip()) for name, text in lists.items()} | {
            "word": [piece[1:] for piece in self.pieces if re.fullmatch(r" [a-z]{5,}(?<!ly)(?<!ed)", piece)],
            "name": [piece[1:] for piece in self.pieces if re.fullmatch(r" [A-Z][a-z]{4,}", piece)],
            "number": [str(number) for number in (*range(2, 100), *range(2, 21), *range(10, 500, 10))],
        }

    def pick(self, name: str) -> str:
        return re.sub(r"\{(\w+)\}", lambda field: self.pick(field[1]), random.choice(self.choices[name]))

    def outline(self) -> list[tuple[str, Write]]:
        (system,) = random.choices([DEFAULT_SYSTEM, self.pick("systems"), None], [65, 27, 8])
        before = turn("system", system) if system else ""
        steps = []
        for index in range(TURNS):
            (kind,) = random.choices(["questions", "messages", "follow_ups"], [80, 20, 50 if index else 0])
            opening = before + header("user") + self.pick(kind)
            steps += [(opening, Write.MESSAGE if kind == "messages" else Write.QUESTION)]
            steps += [("\n" + header("assistant"), Write.ANSWER)]
            before = "\n"
        return steps

    def draw(self, count: int, length: int) -> Tensor:
        """[count, length] of token ids and `Write` places, padded with END."""
        outlines = [self.outline() for _ in range(count)]
        texts = list({text for outline in outlines for text, _ in outline})
        ids = {text: encoding.ids for text, encoding in zip(texts, self.tokenizer.encode_batch(texts), strict=True)}
        rows = [[token for text, place in outline for token in (*ids[text], place.value)] for outline in outlines]
        return torch.tensor([(row + [END] * length)[:length] for row in rows])
