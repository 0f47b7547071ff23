"""Fields from several texts."""

import re
from collections.abc import Callable

from pydantic import Field, field_validator

from lfm2_diffusion.decoding.frame import Frame
from lfm2_diffusion.decoding.plan import Plan
from lfm2_diffusion.tasks.extract.fields import Extracted, FilledText, Source, WantedFields
from lfm2_diffusion.tasks.planner import Planner
from lfm2_diffusion.tasks.texts import MAX_TEXTS, AboutTexts

MAX_EXAMPLES = 128  # all are shown, and so many short ones fit in a prompt


class Extraction(AboutTexts[Extracted]):
    """The body of `POST /api/extract`."""

    texts: tuple[Source, ...] = Field(min_length=1, max_length=MAX_TEXTS, fail_fast=True)
    fields: WantedFields = Field(
        description="Names, objects with a name and a type, a flat JSON Schema, or a typed list."
    )
    examples: tuple[FilledText, ...] = Field(
        default=(), max_length=MAX_EXAMPLES, fail_fast=True, description="Texts with their right values."
    )

    locale: str | None = Field(default=None, max_length=32, description="Such as de-DE, to read numbers and dates by.")

    @field_validator("locale")
    @classmethod
    def _is_known(cls, given: str) -> str:
        from babel import Locale, UnknownLocaleError

        try:
            return str(Locale.parse(re.sub(r"\..*|[^\w-]", "", given).replace("-", "_")))
        except (ValueError, UnknownLocaleError):
            raise ValueError(f"{given!r} is no known locale: give one such as en-GB or de") from None

    def understood(self) -> dict[str, object]:
        return {"fields": [field.model_dump(exclude_none=True) for field in self.fields]}

    def planner_of_texts(self, planner: Planner) -> Callable[[str], Plan[Extracted]]:
        from lfm2_diffusion.tasks.extract import planning  # its libraries would slow every start

        return planning.planner_of_texts(planner, self.fields, self.examples, self.locale, self.cache_salt)

    def result(self, last_frame: Frame[Extracted]) -> Extracted:
        assert last_frame.result
        return last_frame.result
