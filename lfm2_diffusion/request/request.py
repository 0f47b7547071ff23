"""What a caller asks for. The planner checks it against the model and fills in the defaults."""

from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, StrictInt
from pydantic.json_schema import SkipJsonSchema

from lfm2_diffusion.decoding.orders import OrderName, Ranking, Remasking
from lfm2_diffusion.decoding.params import CacheUse
from lfm2_diffusion.fields import NullIsDefault
from lfm2_diffusion.request.gaps import Gap
from lfm2_diffusion.settings import Mode
from lfm2_diffusion.structured.spec import GrammarSpec, ResponseFormat, StructuredOutputs
from lfm2_diffusion.text.chat import Message

MAX_MESSAGES = 512
MAX_STOPS = 16
MAX_STOP_LENGTH = 256
MAX_CANVAS_ITEMS = 4096
MAX_SALT_LENGTH = 1024
MAX_STEPS = 4096
MAX_BLOCK_SIZE = 256
MAX_TEMPERATURE = 2.0
MAX_BIASES = 1024

Order = OrderName | SkipJsonSchema[Ranking]


def _no_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number, not a boolean")
    return value


Integer = Annotated[int, BeforeValidator(_no_boolean)]
Number = Annotated[float, BeforeValidator(_no_boolean)]
Stops = Annotated[
    tuple[Annotated[str, Field(max_length=MAX_STOP_LENGTH)], ...],
    Field(max_length=MAX_STOPS, fail_fast=True),
    BeforeValidator(lambda value: (value,) if isinstance(value, str) else value, str | list[str]),
]


class Options(NullIsDefault):
    """How to write: the fields that every protocol has under the same names."""

    model_config = ConfigDict(allow_inf_nan=False)

    steps: Integer | None = Field(default=None, ge=1, le=MAX_STEPS, description="The pace of denoising, in passes.")
    block_size: Integer | None = Field(default=None, ge=1, le=MAX_BLOCK_SIZE, description="Slots worked on at a time.")
    temperature: Number = Field(default=0.0, ge=0, le=MAX_TEMPERATURE, description="0 takes the likeliest token.")
    top_p: Number = Field(default=1.0, ge=0, le=1, description="Sample among the likeliest tokens with this share.")
    top_k: Integer = Field(default=0, ge=-1, description="Sample among so many likeliest tokens. 0 and -1 are off.")
    min_p: Number = Field(
        default=0.0, ge=0, le=1, description="Sample among tokens with this share of the best's chance."
    )
    repetition_penalty: Number = Field(
        default=1.0, ge=0.01, le=100, description="Shrinks the logits of tokens in the prompt or the answer."
    )
    frequency_penalty: Number = Field(default=0.0, ge=-2, le=2, description="Off a logit, for each use in the answer.")
    presence_penalty: Number = Field(default=0.0, ge=-2, le=2, description="Off the logit of a token in the answer.")
    loop_penalty: Number | None = Field(
        default=None,
        ge=0,
        le=4,
        description="How hard an answer is steered out of a repeat. By default 1, or 0 if you set temperature 0.",
    )
    logit_bias: dict[int, Annotated[Number, Field(ge=-100, le=100)]] | None = Field(
        default=None, max_length=MAX_BIASES, description="By token id, what is added to its logit."
    )
    min_tokens: Integer = Field(default=0, ge=0, description="The answer does not end within so many slots.")
    ignore_eos: bool = Field(default=False, description="The model's own ways to end do not end the answer.")
    threshold: Number | None = Field(
        default=None, ge=0, le=1, description="Guesses this sure are revealed together. 1 turns that off."
    )
    tolerance: Number | None = Field(
        default=None,
        ge=0,
        le=1,
        description="A guess with under this share of the best token's probability is corrected: 0 never, 1 as `ar`.",
    )
    seed: Integer | None = Field(default=None, ge=-(2**63), lt=2**64, description="Drawn when left out, or -1.")
    stop: Stops = Field(default=(), description="Text that ends the answer and is left out of it.")
    mode: Mode | None = None
    order: Order = Field(default="confidence", description="Which slots of a block are revealed first.")
    cache: CacheUse = Field(
        default="block", description="`none` recomputes what an approximate cache holds. By default the model's."
    )
    cache_salt: str = Field(
        default="",
        max_length=MAX_SALT_LENGTH,
        description="Requests with the same salt reuse each other's prompt. By default, at most one caller's do.",
    )
    response_format: ResponseFormat = Field(default=ResponseFormat(), description="JSON, of a schema if one is given.")
    structured_outputs: StructuredOutputs = StructuredOutputs()
    canvas: tuple[StrictInt | str | Gap | None, ...] | None = Field(
        default=None,
        max_length=MAX_CANVAS_ITEMS,
        fail_fast=True,
        description="The answer to start from: fixed text and token ids, null for one mask, an object for a gap.",
    )
    closed: bool | None = Field(
        default=None, description="The canvas is the whole answer. By default it is unless `max_tokens` leaves it open."
    )
    grow: bool | None = Field(
        default=None,
        description="A model that sees all its masks is shown only some at a time, as for a default length.",
    )
    noise: Number = Field(
        default=0.0, ge=0, le=1, description="This share of the canvas's fixed tokens is masked, by the seed."
    )
    plain: bool = Field(default=False, description="Diffusion with no verification, rule, threshold, guard or cache.")
    template: str | None = Field(default=None, description="A canvas as text, in which ___ is a gap.")
    continue_final_message: bool = Field(default=False, description="Goes on with the last message, the assistant's.")
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = Field(
        default=None, description="With `none`, a model that can think answers at once. With any other, it thinks."
    )
    show_schema: bool = Field(default=True, description="Tells the model of the schema, ahead of the last message.")

    def grammar_specs(self) -> list[GrammarSpec]:
        return [spec for spec in (self.response_format.spec(), self.structured_outputs.spec()) if spec]

    @classmethod
    def bounds(cls, name: str) -> tuple[float, float]:
        """The least and the greatest value of a numeric field."""
        rules = cls.model_fields[name].metadata
        low, high = (next(getattr(rule, side) for rule in rules if hasattr(rule, side)) for side in ("ge", "le"))
        return low, high


class Request(Options):
    """One answer to write: the body of `POST /api/generate`. What is left out takes the model's default."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    prompt: str | None = Field(default=None, description="One user turn. Give this or `messages`.")
    messages: tuple[Message, ...] | None = Field(
        default=None, max_length=MAX_MESSAGES, fail_fast=True, description="A chat."
    )
    max_tokens: Integer | None = Field(
        default=None, ge=1, description="Slots on the canvas. By default, room for a whole answer."
    )
    prediction: str = Field(default="", description="Text that much of the answer will repeat. It is used as drafts.")
    remask: SkipJsonSchema[Remasking | None] = None
    model: str = Field(default="", description="Any name. Frame 0 names the model that answers.")
    stream: bool = Field(default=True, description="With false, the reply is the `done` object alone.")
    details: bool = Field(default=False, description="Adds ids, confidence, guesses and alternatives to frames.")
    delta: bool = Field(default=False, description="After frame 0, NDJSON lines hold only the slots that changed.")

    def with_defaults(self, defaults: Mapping[str, object]) -> Self:
        """For the fields that the caller has not set."""
        return self.model_copy(
            update={name: one for name, one in defaults.items() if name not in self.model_fields_set}
        )
