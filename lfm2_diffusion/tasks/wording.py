"""From a question, a text and labels to the prompts that ask for a label, in the model's own `Wording`."""

import random
import re
from collections.abc import Callable, Sequence
from itertools import chain, zip_longest
from typing import NamedTuple

from lfm2_diffusion.models.wording import Wording
from lfm2_diffusion.request.prompt import Framing
from lfm2_diffusion.tasks.labels import LabelledText, plain
from lfm2_diffusion.text.chat import Message, Turn

MAX_SHOWN_EXAMPLES, MAX_PRIOR_TEXTS = 48, 12
MAX_ANSWERS = 4  # labels, if yes and no are to be read as answers

CATCH_ALL = re.compile(
    r"others?|none( of (these|them|the above))?|n/a|unknown|misc(ellaneous)?|(some|any)thing else|neither|unrelated"
)
ANSWERS = {"yes": "Yes", "true": "Yes", "no": "No", "false": "No"}
_IDENTIFIER = re.compile(r"\S*[^\W_]_+[^\W_]\S*|[A-Z]?[a-z]{2,}(?:[A-Z][a-z]+)+")


class Quiz(NamedTuple):
    framing: Callable[[str], Framing]  # of a text
    prior_texts: Sequence[str]
    spellings: Sequence[str]  # by label, as it follows the prompt
    closing: str  # follows a label
    has_answers: bool = False  # such as yes and no, which say nothing of a text's subject
    unaided: "Quiz | None" = None  # the same without its examples


def of_question(wording: Wording, question: str, labels: Sequence[str], examples: Sequence[LabelledText]) -> Quiz:
    # A run of one label would make that the likeliest next, and the order that they came in should not matter.
    shown = _in_turn(labels, examples)[:MAX_SHOWN_EXAMPLES]
    random.Random(0).shuffle(shown)
    unaided = of_question(wording, question, labels, ()) if shown else None
    if answers := as_answers(labels):
        prefill, spellings, closing = replying(wording, question, answers)
        said = [(one.text, prefill + spellings[labels.index(one.label)] + closing.strip()) for one in shown]
        framing = text_first(wording, "", said, prefill)
        return Quiz(framing, wording.neutral_texts, spellings, closing, has_answers=True, unaided=unaided)
    prefill, spellings, closing = answering(wording.label_answer, question, labels)
    spelt = dict(zip(labels, spellings, strict=True))

    def asked(text: str) -> Turn:
        return "user", wording.label_request.format(question=question, text=text).lstrip()

    turns = [turn for one in shown for turn in (asked(one.text), ("assistant", prefill + spelt[one.label] + closing))]
    return Quiz(
        lambda text: Framing(turns=(*turns, asked(text)), prefill=prefill, is_direct=True),
        _prior_texts(labels, shown) if shown else wording.neutral_texts_for_labels,
        spellings,
        closing,
        unaided=unaided,
    )


def of_chat(
    wording: Wording, messages: Sequence[Message], labels: Sequence[str], examples: Sequence[LabelledText]
) -> tuple[Quiz, str]:
    """With its text. A chat that is a question and a text is asked as such. In any other, the last message is that."""
    answers = as_answers(labels)
    match [(message.role, message.content.strip()) for message in messages]:
        case [("system", question), ("user", text)] if not answers or question.endswith("?"):
            pass
        case [("user", content)] if parts := re.fullmatch(r"(.+[?:])\s*\n\s*((?s:.+))", content):
            question, text = parts.groups()
        case [("user", content)] if parts := re.fullmatch(r"((?s:.+))\n\s*(\S.*\?)", content):
            question, text = parts[2], parts[1].strip()
        case [*earlier, ("user", text)] if examples:
            question = "\n\n".join(content for _, content in earlier)
        case turns:
            last = max((place for place, (role, _) in enumerate(turns) if role == "user"), default=len(turns) - 1)
            prefill, spellings, closing = ("", answers, ".") if answers else answering(wording.label_answer, "", labels)

            def framing(text: str) -> Framing:
                changed = (*turns[:last], (turns[last][0], text), *turns[last + 1 :])
                return Framing(turns=changed, prefill=prefill, is_direct=True)

            neutral = [f'"{one}"' for one in wording.neutral_texts_for_labels]
            return Quiz(framing, neutral, spellings, closing, bool(answers)), turns[last][1]
    return of_question(wording, question, labels, examples), text


def text_first(
    wording: Wording, instructions: str, examples: Sequence[tuple[str, str]] = (), question: str = ""
) -> Callable[[str], Framing]:
    """The question follows the text, as the start of the model's own turn."""
    turns = [("system", f"{wording.yes_no_system} {instructions}".strip())]
    for text, said in (*wording.yes_no_examples, *examples):
        turns += [("user", f'Text: "{text}"'), ("assistant", said)]
    return lambda text: Framing(turns=(*turns, ("user", f'Text: "{text}"')), prefill=question, is_direct=True)


def catch_all(labels: Sequence[str]) -> int | None:
    """The place of the label that stands for all that the others leave out, if there is one such."""
    places = [place for place, words in enumerate(in_words(labels)) if CATCH_ALL.fullmatch(plain(words))]
    return places[0] if len(places) == 1 and len(labels) > 1 else None


def in_words(names: Sequence[str]) -> list[str]:
    """`card_arrival` and `CardArrival` as "card arrival"."""
    spelt = [
        re.sub(r"_+|(?<=[a-z])(?=[A-Z])", " ", name).strip().lower() if _IDENTIFIER.fullmatch(name) else name
        for name in names
    ]
    return _unless_alike(names, spelt)


def ended(spellings: Sequence[str], closing: str) -> list[str]:
    """An answer that begins another is scored with its closing, or it could never be the less likely."""
    return [one + closing * any(other != one and other.startswith(one) for other in spellings) for one in spellings]


def answering(form: str, question: str, labels: Sequence[str]) -> tuple[str, list[str], str]:
    """What comes before a label, each label's spelling, and what follows. A space goes with the word after it."""
    before, _, closing = form.partition("{label}")
    space, words = " " * before.endswith(" "), in_words([label.removesuffix(".") or label for label in labels])
    spellings = [space + one for one in _unless_alike(labels, [*map(plain, words)])]
    return before.format(question=question).strip(), spellings, closing


def replying(wording: Wording, question: str, answers: Sequence[str]) -> tuple[str, list[str], str]:
    """As `answering`, for yes and no. They keep their capital where they begin a sentence."""
    before, _, closing = wording.yes_no_answer.partition("{label}")
    lead = before.format(question=question).strip()
    return lead, [" " * bool(lead) + (one if lead == question.strip() else one.lower()) for one in answers], closing


def as_answers(labels: Sequence[str]) -> list[str] | None:
    """By label, as it would answer a question, if yes and no are among a few."""
    answers = [ANSWERS.get(plain(label), plain(label).capitalize()) for label in labels]
    return answers if {"Yes", "No"} <= {*answers} and len({*answers}) == len(labels) <= MAX_ANSWERS else None


def _unless_alike(names: Sequence[str], spelt: Sequence[str]) -> list[str]:
    """Names that would be spelt alike stay as they are."""
    return [words if spelt.count(words) == 1 else name for name, words in zip(names, spelt, strict=True)]


def _in_turn(labels: Sequence[str], examples: Sequence[LabelledText]) -> list[LabelledText]:
    """One of each label, then a second of each, and so on."""
    by_label: dict[str, list[LabelledText]] = {label: [] for label in labels}
    for example in sorted(examples, key=lambda one: one.text):
        by_label[example.label].append(example)
    return [*filter(None, chain(*zip_longest(*by_label.values())))]


def _prior_texts(labels: Sequence[str], shown: Sequence[LabelledText]) -> list[str]:
    """Examples bias the model after a neutral text too, so the prior is its mean after a text of each label."""
    texts = {example.label: example.text for example in shown}
    return [texts.get(label, "") for label in sorted(labels, key=lambda label: label not in texts)][:MAX_PRIOR_TEXTS]
