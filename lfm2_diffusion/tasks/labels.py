"""Labels and their examples, as a caller gives them: in JSON, or as people type them."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import regex
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints, model_validator

from lfm2_diffusion.errors import RequestError
from lfm2_diffusion.fields import NullIsDefault
from lfm2_diffusion.structured.spec import MAX_LABEL_CHARACTERS, MAX_LABELS, Label
from lfm2_diffusion.tasks.lists import as_json, lines_of, split, unbulleted, unfenced, unquoted, unwrapped

MAX_EXAMPLES = 512

# By precedence: the first that gives two labels is used, so a label may hold the later ones.
_SEPARATORS = (
    r"(?<![,;])\n",
    r"[;\uff1b|\t]\n?",
    r",\s+(?:or|and)\s|(?<!\d),|,(?!\d)|[\uff0c、\n]|(?<=,\s\S{1,256})\sor\s(?=\S+$)",
    r",(?!\d{3}(?!\d))",
    r"\s(?:or|and)\s|/",
)
_JOINT = r"\s?(?:-{1,3}>|={1,3}>?|→|[:,;|\t]|\s[-\u2013\u2014]\s)\s?"  # between an example's text and its label

Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class LabelledText(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    text: Text
    label: Label


class DescribedLabel(NullIsDefault):
    model_config = ConfigDict(frozen=True, extra="forbid")

    name: Label
    description: Annotated[str, StringConstraints(strip_whitespace=True, max_length=MAX_LABEL_CHARACTERS)] = ""

    @model_validator(mode="before")
    @classmethod
    def _from_a_name(cls, given: object) -> object:
        return {"name": given} if isinstance(given, str) else given


def plain(label: str) -> str:
    """Letter case and a closing full stop say nothing."""
    return label.strip().removesuffix(".").lower() or label


def label_meant(given: str, labels: Sequence[str]) -> str | None:
    return given if given in labels else next((label for label in labels if plain(label) == plain(given)), None)


def in_order(labels: Iterable[DescribedLabel]) -> list[DescribedLabel]:
    """In which they are scored, so that the caller's decides nothing."""
    return sorted(labels, key=lambda label: (plain(label.name), label.name))


def with_labels_meant(examples: Iterable[LabelledText], labels: Sequence[str]) -> list[LabelledText]:
    """Raises `RequestError`."""
    meant = []
    for place, example in enumerate(examples):
        if not (label := label_meant(example.label, labels)):
            raise RequestError("examples", f"examples.{place}.label: {example.label!r} is not one of the labels.")
        meant.append(LabelledText(text=example.text, label=label))
    return meant


def read_examples(typed: str, labels: Sequence[str]) -> object:
    """One a line, with its label at either end. Raises `ValueError`."""
    if isinstance(given := as_json(source := unfenced(typed)), list):
        return given
    label = r"""["'“]?(?P<label>\L<labels>)["'”]?"""
    forms = (rf"(?P<text>.+?){_JOINT}{label}\.?", rf"{label}{_JOINT}(?P<text>.+)", rf"(?P<text>.+?)\s?\({label}\)")
    pattern, examples = regex.compile(f"(?i){'|'.join(forms)}", labels=[*labels, *map(plain, labels)]), list[object]()
    for number, line in enumerate(lines_of(source), 1):
        if found := pattern.fullmatch(unbulleted(line)):
            examples.append({"text": unquoted(found["text"].strip()), "label": found["label"]})
        elif isinstance(example := as_json(line), dict):
            examples.append(example)
        else:
            raise ValueError(f"example {number} names none of the labels. Write it as: some text -> {labels[0]}")
    return examples


def _as_list(given: object) -> object:
    """An object has each label's description under its name."""
    if isinstance(given, str):
        source = unfenced(given)
        given = found if isinstance(found := as_json(source), list | dict) else _typed(source)
    if isinstance(given, dict):
        return [{"name": name, "description": description} for name, description in given.items()]
    return given


def _typed(source: str) -> list[dict[str, str]]:
    lines = "\n".join(map(unbulleted, lines_of(unwrapped(source))))
    is_wrapped = bool(regex.search(r"[,;]\n", lines))  # lines that end in a comma are one list
    ways = (split(lines, separator) for separator in _SEPARATORS[is_wrapped:])
    if not (items := next((items for items in ways if len(set(items)) > 1), None)):
        raise ValueError("give two labels or more, with commas between them or one a line")
    halves = [(item, "") if item != unquoted(item) else item.partition(": ")[::2] for item in dict.fromkeys(items)]
    if len({name for name, _ in halves}) < len(halves):  # as in "bug: minor, bug: major"
        halves = [(item, "") for item in items]
    return [{"name": unquoted(name), "description": description} for name, description in halves]


def _distinct(labels: tuple[DescribedLabel, ...]) -> tuple[DescribedLabel, ...]:
    return tuple({label.name: label for label in labels}.values())


DescribedLabels = Annotated[
    tuple[DescribedLabel, ...],
    Field(min_length=1, max_length=MAX_LABELS, fail_fast=True),
    BeforeValidator(_as_list, json_schema_input_type=list[Label | DescribedLabel] | dict[str, Any] | str),
    AfterValidator(_distinct),
]
