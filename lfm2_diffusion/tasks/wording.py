"""From a question, a text and labels to the prompts that ask for a label, in the model's own `Wording`."""

import random
import re
from collections.abc import Sequence
from typing import Annotated, NamedTuple

from pydantic import BaseModel, ConfigDict, StringConstraints

from lfm2_diffusion.models.wording import Wording
from lfm2_diffusion.request.prompt import Framing
from lfm2_diffusion.structured.spec import Label
from lfm2_diffusion.text.chat import Message, Turn

MAX_EXAMPLES = 512

CATCH_ALL = re.compile(
    r"others?|none( of (these|them|the above))?|n/a|unknown|misc(ellaneous)?|(some|any)thing else|neither|unrelated",
    re.IGNORECASE,
)
ANSWERS = ({"yes": "Yes", "no": "No"}, {"true": "Yes", "false": "No"})
_IDENTIFIER = re.compile(r"\S*[^\W_]_+[^\W_]\S*|[A-Z]?[a-z]{2,}(?:[A-Z][a-z]+)+")

Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class LabelledText(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    text: Text
    label: Label


class Quiz(NamedTuple):
    framing: Framing
    neutral: Sequence[Framing]  # the same with each neutral text
    spellings: Sequence[str]  # by label, as it follows the prompt
    closing: str  # follows a label


def of_text(
    wording: Wording, question: str, text: str, labels: Sequence[str], examples: Sequence[LabelledText] = ()
) -> Quiz:
    # A run of one label would make that the likeliest next, and the order that they came in should not matter.
    shuffled = sorted(examples, key=lambda one: (one.text, one.label))
    random.Random(0).shuffle(shuffled)
    if answers := _as_answers(labels):
        return _yes_or_no(wording, question, text, dict(zip(labels, answers, strict=True)), shuffled)
    form = wording.label_answer_after_examples if examples else wording.label_answer
    prefill, spellings, closing = _answering(form, question, labels)
    spelt = dict(zip(labels, spellings, strict=True))

    def asked(text: str) -> Turn:
        return "user", wording.label_request.format(question=question, text=text).lstrip()

    shown = [
        turn for one in shuffled for turn in (asked(one.text), ("assistant", prefill + spelt[one.label] + closing))
    ]
    texts = (text, *wording.neutral_texts_for_labels)
    real, *neutral = (Framing(turns=(*shown, asked(one)), prefill=prefill, is_direct=True) for one in texts)
    return Quiz(real, neutral, spellings, closing)


def of_chat(
    wording: Wording, messages: Sequence[Message], labels: Sequence[str], examples: Sequence[LabelledText] = ()
) -> Quiz:
    """A chat that is a question and a text is asked as such. In any other, the last message is the text."""
    answers = _as_answers(labels)
    match [(message.role, message.content) for message in messages]:
        case [("system", question), ("user", text)] if not answers or question.endswith("?"):
            return of_text(wording, question, text, labels, examples)
        case [("user", content)] if parts := re.fullmatch(r"(.+[?:])\s*\n\s*((?s:.+))", content):
            return of_text(wording, parts[1], parts[2], labels, examples)
        case [("user", content)] if parts := re.fullmatch(r"((?s:.+))\n\s*(\S.*\?)", content):
            return of_text(wording, parts[2], parts[1].strip(), labels, examples)
        case [*earlier, ("user", text)] if examples:
            return of_text(wording, "\n\n".join(content for _, content in earlier), text, labels, examples)
        case turns:
            last = max((place for place, (role, _) in enumerate(turns) if role == "user"), default=len(turns) - 1)
            prefill, spellings, closing = (
                ("", answers, ".") if answers else _answering(wording.label_answer, "", labels)
            )
            framing = Framing(prefill=prefill, is_direct=True)
            neutral = [
                framing._replace(turns=(*turns[:last], (turns[last][0], f'"{one}"'), *turns[last + 1 :]))
                for one in wording.neutral_texts_for_labels
            ]
            return Quiz(framing, neutral, spellings, closing)


def catch_all(labels: Sequence[str]) -> int | None:
    """The place of the label that stands for all that the others leave out, if there is one such."""
    places = [place for place, words in enumerate(in_words(labels)) if CATCH_ALL.fullmatch(words.strip())]
    return places[0] if len(places) == 1 and len(labels) > 1 else None


def in_words(names: Sequence[str]) -> list[str]:
    """`card_arrival` and `CardArrival` as "card arrival". Names that would then read alike stay as they are."""
    spelt = [
        re.sub(r"_+|(?<=[a-z])(?=[A-Z])", " ", name).strip().lower() if _IDENTIFIER.fullmatch(name) else name
        for name in names
    ]
    return [words if spelt.count(words) == 1 else name for name, words in zip(names, spelt, strict=True)]


def ended(spellings: Sequence[str], closing: str) -> list[str]:
    """An answer that begins another is scored with its closing, or it could never be the less likely."""
    return [one + closing * any(other != one and other.startswith(one) for other in spellings) for one in spellings]


def _answering(form: str, question: str, labels: Sequence[str]) -> tuple[str, list[str], str]:
    """What comes before a label, each label's spelling, and what follows. A space goes with the word after it."""
    before, _, closing = form.partition("{label}")
    space = " " * before.endswith(" ")
    return before.format(question=question).strip(), [space + words for words in in_words(labels)], closing


def _as_answers(labels: Sequence[str]) -> list[str] | None:
    lowered = [label.strip().lower() for label in labels]
    return next(([*map(pair.__getitem__, lowered)] for pair in ANSWERS if sorted(lowered) == sorted(pair)), None)


def _yes_or_no(
    wording: Wording, question: str, text: str, answers: dict[str, str], examples: Sequence[LabelledText]
) -> Quiz:
    """The question follows the text, as the start of the model's own turn."""
    shown = [*wording.yes_no_examples, *((one.text, f"{question} {answers[one.label]}".strip()) for one in examples)]
    turns = [turn for text, said in shown for turn in (("user", f'Text: "{text}"'), ("assistant", said))]
    real, *neutral = (
        Framing(
            turns=(("system", wording.yes_no_system), *turns, ("user", f'Text: "{one}"')),
            prefill=question,
            is_direct=True,
        )
        for one in (text, *wording.neutral_texts)
    )
    return Quiz(real, neutral, [f" {answer}" if question else answer for answer in answers.values()], "\n")
