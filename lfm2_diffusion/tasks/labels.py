"""Labels and their examples, as a caller gives them."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints, model_validator

from lfm2_diffusion.errors import RequestError
from lfm2_diffusion.fields import NullIsDefault
from lfm2_diffusion.structured.spec import MAX_LABEL_CHARACTERS, MAX_LABELS, Label

MAX_EXAMPLES = 512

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


def _as_list(given: object) -> object:
    """An object has each label's description under its name."""
    if isinstance(given, str):
        from lfm2_diffusion.tasks.typed.labels import read_labels

        given = read_labels(given)
    if isinstance(given, dict):
        return [{"name": name, "description": description} for name, description in given.items()]
    return given


def _distinct(labels: tuple[DescribedLabel, ...]) -> tuple[DescribedLabel, ...]:
    return tuple({label.name: label for label in labels}.values())


DescribedLabels = Annotated[
    tuple[DescribedLabel, ...],
    Field(min_length=1, max_length=MAX_LABELS, fail_fast=True),
    BeforeValidator(_as_list, json_schema_input_type=list[Label | DescribedLabel] | dict[str, Any] | str),
    AfterValidator(_distinct),
]
