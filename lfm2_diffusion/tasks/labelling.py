"""How the choice of a label is put to the model. The labels are never listed, since that misleads a small one."""

import random
import re
from collections.abc import Sequence
from typing import Annotated, NamedTuple

from pydantic import BaseModel, ConfigDict, StringConstraints

from lfm2_diffusion.request.prompt import Framing
from lfm2_diffusion.structured.spec import Label
from lfm2_diffusion.tasks.scoring import IDLE_TEXT, NO_TEXT, in_words
from lfm2_diffusion.text.chat import Message, Turn

MAX_EXAMPLES = 512

PREFILL = 'In a word, it is a text that belongs to the category "'
SHORT_PREFILL = 'In a word, it is "'  # where examples show what is meant
CATCH_ALL = re.compile(
    r"others?|none( of (these|them|the above))?|n/a|unknown|misc(ellaneous)?|(some|any)thing else|neither|unrelated",
    re.IGNORECASE,
)
ANSWERS = ({"yes": "Yes", "no": "No"}, {"true": "Yes", "false": "No"})
YES_NO_SYSTEM = "Answer each question about the text."
# A text that gets both answers teaches the model to look at the question.
YES_NO_EXAMPLES = {
    "The printer is out of paper again.": "Is this about an animal? No\nIs this about office equipment? Yes",
    "Can someone show me how to reset this?": "Does the writer ask for help? Yes\nIs the writer telling a joke? No",
    "We shivered in the snow all day.": "Were they cold? Yes\nWas it hot? No",
    "Slice the onions and fry them gently.": "Is this a job advert? No\nIs this from a recipe? Yes",
}

Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class LabelledText(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    text: Text
    label: Label


class Wording(NamedTuple):
    framing: Framing
    blanks: Sequence[Framing]
    spellings: Sequence[str]  # by label, as it would follow the prompt
    closing: str = ""  # ends a label that begins another


def of_text(question: str, text: str, labels: Sequence[str], examples: Sequence[LabelledText] = ()) -> Wording:
    # A run of one label would make that the likeliest next, and the order that they came in should not matter.
    shuffled = sorted(examples, key=lambda one: (one.text, one.label))
    random.Random(0).shuffle(shuffled)
    if answers := _as_answers(labels):
        return _yes_or_no(question, text, dict(zip(labels, answers, strict=True)), shuffled)
    spelt, prefill = dict(zip(labels, in_words(labels), strict=True)), SHORT_PREFILL if examples else PREFILL

    def asked(text: str) -> Turn:
        return "user", f'{question}\n\n"{text}"'.lstrip()

    shown = [turn for one in shuffled for turn in (asked(one.text), ("assistant", f'{prefill}{spelt[one.label]}".'))]
    real, blank = (Framing(turns=(*shown, asked(one)), prefill=prefill, is_direct=True) for one in (text, NO_TEXT))
    return Wording(real, [blank], [*spelt.values()], '".')


def of_chat(messages: Sequence[Message], labels: Sequence[str], examples: Sequence[LabelledText] = ()) -> Wording:
    """One that is a question and a text is asked as such. In any other, the last message is the text."""
    answers = _as_answers(labels)
    match [(message.role, message.content) for message in messages]:
        case [("system", question), ("user", text)] if not answers or question.endswith("?"):
            return of_text(question, text, labels, examples)
        case [("user", content)] if parts := re.fullmatch(r"(.+[?:])\s*\n\s*((?s:.+))", content):
            return of_text(parts[1], parts[2], labels, examples)
        case [("user", content)] if parts := re.fullmatch(r"((?s:.+))\n\s*(\S.*\?)", content):
            return of_text(parts[2], parts[1].strip(), labels, examples)
        case [*earlier, ("user", text)] if examples:
            return of_text("\n\n".join(content for _, content in earlier), text, labels, examples)
        case turns:
            last = max((place for place, (role, _) in enumerate(turns) if role == "user"), default=len(turns) - 1)
            blank = (*turns[:last], (turns[last][0], f'"{NO_TEXT}"'), *turns[last + 1 :])
            framing = Framing(prefill="" if answers else PREFILL, is_direct=True)
            return Wording(framing, [framing._replace(turns=blank)], answers or in_words(labels), '".')


def catch_all(labels: Sequence[str]) -> int | None:
    """The place of the label that stands for all that the others leave out, if there is one such."""
    places = [place for place, words in enumerate(in_words(labels)) if CATCH_ALL.fullmatch(words.strip())]
    return places[0] if len(places) == 1 and len(labels) > 1 else None


def _as_answers(labels: Sequence[str]) -> list[str] | None:
    lowered = [label.strip().lower() for label in labels]
    return next(([*map(pair.__getitem__, lowered)] for pair in ANSWERS if sorted(lowered) == sorted(pair)), None)


def _yes_or_no(question: str, text: str, answers: dict[str, str], examples: Sequence[LabelledText]) -> Wording:
    """The question follows the text, as the start of the model's own turn."""
    shown = [*YES_NO_EXAMPLES.items(), *((one.text, f"{question} {answers[one.label]}".strip()) for one in examples)]
    turns = [turn for text, said in shown for turn in (("user", f'Text: "{text}"'), ("assistant", said))]
    real, *blanks = (
        Framing(turns=(("system", YES_NO_SYSTEM), *turns, ("user", f'Text: "{one}"')), prefill=question, is_direct=True)
        for one in (text, NO_TEXT, IDLE_TEXT)
    )
    return Wording(real, blanks, [f" {answer}" if question else answer for answer in answers.values()])
