"""A task's part in planning: from a `Planning` it makes a `Layout`, and the planner does the rest."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeAlias

from lfm2_diffusion.decoding.frame import R
from lfm2_diffusion.decoding.plan import Task
from lfm2_diffusion.errors import RequestError
from lfm2_diffusion.models.config import ModelConfig
from lfm2_diffusion.request.prompt import Chat, Framing, PromptEncoder, Raw
from lfm2_diffusion.request.request import Request
from lfm2_diffusion.structured.grammar import Grammar
from lfm2_diffusion.structured.spec import GrammarSpec
from lfm2_diffusion.tasks.calibration import PriorCache
from lfm2_diffusion.text.detokenizer import StoppingCriteria
from lfm2_diffusion.text.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class Layout(Generic[R]):
    task: Task[R]
    slots: tuple[int | None, ...]  # None is open
    stopping: StoppingCriteria
    framing: Framing = field(default_factory=Framing)

    closed: bool = False  # it is a whole answer, and the model is shown so
    elastic: bool = False  # its slots are an upper limit: fewer fit after a long prompt, and unused ones cost nothing
    may_loop: bool = False  # the model writes on until it chooses to end
    longest: int | None = None  # the most tokens that follow the prompt in a pass, if not one for each slot
    neutral_prompts: Sequence[Sequence[int]] = ()  # which the task runs besides its own
    scored_tokens: int = 0  # of all the answers that it may score after one prompt
    has_gaps: bool = False
    needs_diffusion: bool = False  # on a model that has it
    settings: Mapping[str, object] = field(default_factory=dict)  # that frame 0 must tell besides the usual ones
    original: tuple[int | None, ...] = ()  # its slots before their noise
    shared_canvas: Sequence[object] = ()  # asks the same as the request's, without the words that it replaces

    tolerance: float | None = None  # by default, in place of the model's
    exact_steps: int | None = None  # in place of the request's `steps`
    start_ids: tuple[int | None, ...] = ()  # a seed that is denoised as one block, where the noise is tokens


@dataclass(frozen=True, kw_only=True)
class Planning:
    """One prompt of a request, and the model that is to answer it."""

    request: Request
    prompt: Chat | Raw
    stop_token_ids: Sequence[int]

    config: ModelConfig
    tokenizer: Tokenizer
    encoder: PromptEncoder
    max_prompt_tokens: int
    compile: Callable[[Sequence[GrammarSpec]], list[Grammar]]  # all the grammars of a layout, in one call
    priors: PriorCache

    @property
    def stop_ids(self) -> frozenset[int]:
        return frozenset((*(() if self.request.ignore_eos else self.config.eos_token_ids), *self.stop_token_ids))

    @property
    def padding_ids(self) -> frozenset[int]:
        return self.stop_ids.intersection(self.config.padding_ids).difference(self.stop_token_ids)

    @property
    def wants_room(self) -> bool:
        """Nothing sets the answer's length. Steps do, as room for a whole answer would spread them far too thin."""
        return not (self.request.max_tokens or self.request.steps or self.request.closed or self.prompt.suffix)

    @property
    def length(self) -> int:
        """Of free text, in slots."""
        usual = self.config.open_ended_tokens if self.wants_room else self.config.max_tokens
        return self.request.max_tokens or usual

    def prompt_ids(self, framing: Framing) -> tuple[int, ...]:
        """Of the prompt in another framing than the layout's."""
        return self.encoder.encode(self.prompt, self.request, framing, closed=False).ids

    def need_grammars(self, field: str) -> None:
        if not self.config.scheme.shapes:
            raise RequestError(field, f"This model has no masks, so it takes no grammar, label or gap in {field}.")

    def refuse_wide(self, field: str, slots: int) -> None:
        if slots > self.config.max_canvas:
            raise RequestError(field, f"The {field} has more than the limit of {self.config.max_canvas} slots.")

    def refuse_over_max_tokens(self, field: str, slots: int) -> None:
        if (max_tokens := self.request.max_tokens) and slots > max_tokens:
            raise RequestError(field, f"The {field} has {slots} slots, more than max_tokens ({max_tokens}).")


LayOut: TypeAlias = Callable[[Planning], Layout[R]]  # raises `RequestError`


def fixed_span(slots: Sequence[int | None]) -> range:
    """From the first fixed slot to the last."""
    fixed = [slot for slot, token in enumerate(slots) if token is not None]
    return range(fixed[0], fixed[-1] + 1) if fixed else range(0)
