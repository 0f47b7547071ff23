"""Labels for several texts, corrected for the model's bias towards a label (arXiv 2102.09690)."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, cast

from pydantic import BaseModel, ConfigDict, Field, StringConstraints
from typing_extensions import TypedDict  # pydantic cannot read the standard one before Python 3.12

from lfm2_diffusion.decoding.frame import Frame, Likelihoods
from lfm2_diffusion.decoding.plan import Plan
from lfm2_diffusion.errors import RequestError
from lfm2_diffusion.structured.spec import GrammarSpec, Labels
from lfm2_diffusion.tasks.dispatch import lay_out_structured
from lfm2_diffusion.tasks.planner import Planner
from lfm2_diffusion.tasks.request import MAX_SALT_LENGTH, Request

MAX_TEXTS = 64
NO_TEXT = "N/A"  # what the model makes of this is its bias

Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class Classified(TypedDict):
    label: str
    scores: dict[str, float]


class Classification(BaseModel):
    """The body of `POST /api/classify`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    question: Text = Field(description="What is asked of each text.")
    labels: Labels
    texts: tuple[Text, ...] = Field(min_length=1, max_length=MAX_TEXTS, fail_fast=True)
    cache_salt: str = Field(default="", max_length=MAX_SALT_LENGTH)

    def plans(self, planner: Planner) -> list[Plan]:
        """The first finds the bias. Raises `RequestError`."""
        lay_out, plans = partial(lay_out_structured, spec=GrammarSpec("labels", labels=self.labels)), []
        for place, text in enumerate((NO_TEXT, *self.texts)):
            request = Request(prompt=f"{self.question}\n\n{text}", cache_salt=self.cache_salt)
            try:
                plans.append(planner.plan(request, lay_out=lay_out))
            except RequestError as error:
                if error.field == "labels":
                    raise
                field, where = ("texts", f"texts.{place - 1}") if place else ("question", "question")
                raise RequestError(field, f"{where}: {error}") from None
        return plans

    def results(self, last_frames: Sequence[Frame]) -> list[Classified]:
        """From those of `plans`. No text's result depends on another."""
        bias, *found = (cast(Likelihoods, frame.result) for frame in last_frames)
        corrected = (Likelihoods({label: one[label] - bias[label] for label in self.labels}).shares() for one in found)
        return [Classified(label=max(sorted(scores), key=scores.__getitem__), scores=scores) for scores in corrected]
