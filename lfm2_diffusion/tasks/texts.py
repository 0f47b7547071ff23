"""A request that asks the same of several texts. Each has a plan of its own, so no result depends on another."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Generic

from pydantic import ConfigDict, Field

from lfm2_diffusion.decoding.frame import Frame, R
from lfm2_diffusion.decoding.plan import Plan
from lfm2_diffusion.errors import RequestError
from lfm2_diffusion.fields import NullIsDefault
from lfm2_diffusion.request.request import MAX_SALT_LENGTH
from lfm2_diffusion.tasks.planner import Planner

MAX_TEXTS = 64


class AboutTexts(NullIsDefault, Generic[R]):
    model_config = ConfigDict(frozen=True, extra="forbid")

    texts: Sequence[str]
    cache_salt: str = Field(default="", max_length=MAX_SALT_LENGTH)

    @abstractmethod
    def planner_of_texts(self, planner: Planner) -> Callable[[str], Plan[R]]:
        """Both raise `RequestError`: this for what all the texts share, and what it returns for a text."""

    @abstractmethod
    def result(self, last_frame: Frame[R]) -> object: ...

    def understood(self) -> dict[str, object]:
        """What the reply tells of the request."""
        return {}

    def plans(self, planner: Planner) -> list[Plan[R]]:
        return [*self.each_plan(planner)]

    def each_plan(self, planner: Planner) -> Iterator[Plan[R]]:
        """Raises `RequestError`."""
        plan_for = self.planner_of_texts(planner)
        for place, text in enumerate(self.texts):
            with blaming(f"texts.{place}"):
                plan = plan_for(text)
            yield plan


@contextmanager
def blaming(path: str) -> Iterator[None]:
    """A fault of the prompt, which the caller never wrote, is told as one of that part of the request."""
    try:
        yield
    except RequestError as error:
        if error.field not in ("prompt", "messages", "max_tokens"):
            raise
        raise RequestError(path.partition(".")[0], f"{path}: {error}") from None
