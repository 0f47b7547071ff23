"""Labels for several texts."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

from pydantic import Field, ValidationInfo, field_validator
from typing_extensions import TypedDict  # pydantic cannot read the standard one before Python 3.12

from lfm2_diffusion.decoding.frame import Frame
from lfm2_diffusion.decoding.plan import Plan
from lfm2_diffusion.request.request import Request
from lfm2_diffusion.tasks import choice, wording
from lfm2_diffusion.tasks.choice import Choice, Guide, Scores
from lfm2_diffusion.tasks.labels import (
    MAX_EXAMPLES,
    DescribedLabels,
    LabelledText,
    Text,
    in_order,
    plain,
    with_labels_meant,
)
from lfm2_diffusion.tasks.layout import Layout, Planning
from lfm2_diffusion.tasks.planner import Planner
from lfm2_diffusion.tasks.texts import MAX_TEXTS, AboutTexts, blaming

USUAL_QUESTION = "What is this text about?"


class Classified(TypedDict):
    label: str
    scores: dict[str, float]


class Classification(AboutTexts[Scores]):
    """The body of `POST /api/classify`."""

    question: Text = Field(default=USUAL_QUESTION, description="What is asked of each text.")
    labels: DescribedLabels = Field(description="Names, objects with a name and a description, or a typed list.")
    texts: tuple[Text, ...] = Field(min_length=1, max_length=MAX_TEXTS, fail_fast=True)
    examples: tuple[LabelledText, ...] = Field(
        default=(), max_length=MAX_EXAMPLES, fail_fast=True, description="Texts with their right labels."
    )

    @field_validator("examples", mode="before", json_schema_input_type=list[LabelledText] | str)
    @classmethod
    def _from_typed_lines(cls, given: object, info: ValidationInfo) -> object:
        if not (isinstance(given, str) and "labels" in info.data):
            return given
        from lfm2_diffusion.tasks.typed.labels import read_examples

        names = [label.name for label in info.data["labels"]]
        return read_examples(given, [*names, *map(plain, names)])

    @property
    def guide(self) -> Guide:
        """Raises `RequestError`."""
        return Guide(self.labels, with_labels_meant(self.examples, [label.name for label in self.labels]))

    def understood(self) -> dict[str, object]:
        return {"examples": len(self.examples)}

    def planner_of_texts(self, planner: Planner) -> Callable[[str], Plan[Scores]]:
        names = [label.name for label in in_order(self.labels)]

        def planner_with(examples: Sequence[LabelledText]) -> Callable[[str], Plan[Scores]]:
            quiz = wording.of_question(planner.config.wording, self.question, names, examples)

            def lay_out(planning: Planning, task: Choice | None) -> Layout[Scores]:
                planning.need_grammars("labels")
                [message] = planning.encoder.messages(planning.request)
                task = task or choice.of_quiz(planning, "labels", quiz, Guide(self.labels, examples))
                return choice.lay_out_text(planning, task, quiz, message.content.strip())

            def plan_for(text: str, task: Choice | None) -> Plan[Scores]:
                return planner.plan(
                    Request(prompt=text, cache_salt=self.cache_salt), lay_out=partial(lay_out, task=task)
                )

            return partial(plan_for, task=cast(Choice, plan_for("?", None).task))

        with blaming("question"):
            plan_for = planner_with(())
        with blaming("examples"):
            return planner_with(self.guide.examples) if self.examples else plan_for

    def result(self, last_frame: Frame[Scores]) -> Classified:
        shares = last_frame.result or {}
        scores = {label.name: shares[label.name] for label in self.labels}
        return Classified(label=max(shares, key=shares.__getitem__), scores=scores)
