"""Fields from several texts."""

from collections.abc import Callable

from pydantic import Field

from lfm2_diffusion.decoding.frame import Frame
from lfm2_diffusion.decoding.plan import Plan
from lfm2_diffusion.tasks.extract.fields import Extracted, FilledText, Source, WantedFields
from lfm2_diffusion.tasks.planner import Planner
from lfm2_diffusion.tasks.texts import MAX_TEXTS, AboutTexts
from lfm2_diffusion.tasks.wording import MAX_EXAMPLES


class Extraction(AboutTexts[Extracted]):
    """The body of `POST /api/extract`."""

    texts: tuple[Source, ...] = Field(min_length=1, max_length=MAX_TEXTS, fail_fast=True)
    fields: WantedFields = Field(description="Names, objects with a name and a type, or a flat JSON Schema.")
    examples: tuple[FilledText, ...] = Field(
        default=(), max_length=MAX_EXAMPLES, fail_fast=True, description="Texts with their right values."
    )

    def planner_of_texts(self, planner: Planner) -> Callable[[str], Plan[Extracted]]:
        from lfm2_diffusion.tasks.extract import planning  # its libraries would slow every start

        return planning.planner_of_texts(planner, self.fields, self.examples, self.cache_salt)

    def result(self, last_frame: Frame[Extracted]) -> Extracted:
        assert last_frame.result
        return last_frame.result
