"""Labels for several texts."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

from pydantic import Field
from typing_extensions import TypedDict  # pydantic cannot read the standard one before Python 3.12

from lfm2_diffusion.decoding.frame import Frame
from lfm2_diffusion.decoding.plan import Plan
from lfm2_diffusion.errors import RequestError
from lfm2_diffusion.request.request import Request
from lfm2_diffusion.structured.spec import Labels
from lfm2_diffusion.tasks import choice, wording
from lfm2_diffusion.tasks.choice import Scores
from lfm2_diffusion.tasks.layout import Layout, Planning
from lfm2_diffusion.tasks.planner import Planner
from lfm2_diffusion.tasks.texts import MAX_TEXTS, AboutTexts, blaming
from lfm2_diffusion.tasks.wording import MAX_EXAMPLES, LabelledText, Text


class Classified(TypedDict):
    label: str
    scores: dict[str, float]


class Classification(AboutTexts[Scores]):
    """The body of `POST /api/classify`."""

    question: Text = Field(description="What is asked of each text.")
    labels: Labels
    texts: tuple[Text, ...] = Field(min_length=1, max_length=MAX_TEXTS, fail_fast=True)
    examples: tuple[LabelledText, ...] = Field(
        default=(), max_length=MAX_EXAMPLES, fail_fast=True, description="Texts with their right labels."
    )

    def planner_of_texts(self, planner: Planner) -> Callable[[str], Plan[Scores]]:
        check_examples(self.examples, self.labels)
        labels = sorted(self.labels)

        def lay_out(planning: Planning, examples: Sequence[LabelledText]) -> Layout[Scores]:
            planning.need_grammars("labels")
            [message] = planning.encoder.messages(planning.request)
            quiz = wording.of_text(planning.config.wording, self.question, message.content, labels, examples)
            return choice.lay_out_quiz(planning, "labels", labels, quiz, examples)

        def plan_for(text: str, examples: Sequence[LabelledText] = self.examples) -> Plan[Scores]:
            request = Request(prompt=text, cache_salt=self.cache_salt)
            return planner.plan(request, lay_out=partial(lay_out, examples=examples))

        with blaming("question"):
            plan_for("?", ())
        with blaming("examples"):
            plan_for("?")
        return plan_for

    def result(self, last_frame: Frame[Scores]) -> Classified:
        shares = last_frame.result or {}
        return Classified(label=max(shares, key=shares.__getitem__), scores={one: shares[one] for one in self.labels})


def check_examples(examples: Iterable[LabelledText], labels: Sequence[str]) -> None:
    for place, example in enumerate(examples):
        if example.label not in labels:
            raise RequestError("examples", f"examples.{place}.label: {example.label!r} is not one of the labels.")
