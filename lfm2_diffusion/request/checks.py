"""The checks on a request's fields. They raise `RequestError`, which names the field."""

from collections.abc import Iterable, Sequence

from lfm2_diffusion.errors import PromptTooLong, RequestError
from lfm2_diffusion.models.config import ModelConfig
from lfm2_diffusion.request.request import Request
from lfm2_diffusion.text.chat import clean, has_piled_marks
from lfm2_diffusion.text.tokenizer import Tokenizer

# Text past this many characters per allowed token is refused without being tokenised.
MAX_CHARACTERS_PER_TOKEN = 32
MAX_PILED_MARKS = 256  # normalising takes time in the square of their number


def encode(tokenizer: Tokenizer, field: str, text: str, limit: int) -> tuple[int, ...]:
    refuse_huge(field, len(text), limit)
    ids = tokenizer.encode(text) if text else []
    if len(ids) > limit:
        raise RequestError(field, f"The {field} has {len(ids)} tokens; the limit is {limit}.")
    return tuple(ids)


def cleaned(field: str, text: str) -> str:
    if has_piled_marks(text, MAX_PILED_MARKS):
        raise RequestError(field, f"A character has more than the limit of {MAX_PILED_MARKS} combining marks.")
    return clean(text)


def refuse_huge(field: str, characters: int, limit: int) -> None:
    if characters > limit * MAX_CHARACTERS_PER_TOKEN:
        error = PromptTooLong if field == "prompt" else RequestError
        raise error(field, f"The {field} has {characters} characters; the limit is {limit} tokens.")


def check_ids(config: ModelConfig, field: str, ids: Iterable[int]) -> None:
    for token in ids:
        if not 0 <= token < config.vocab_size:
            raise RequestError(field, f"Token id {token} is not from 0 to {config.vocab_size - 1}.")


def in_use(request: Request, names: Sequence[str]) -> dict[str, object]:
    """The named fields that are not at their neutral value."""
    given = request.model_dump(include=set(names), exclude_defaults=True)
    return {name: value for name, value in given.items() if value}


def refuse(request: Request, names: Sequence[str], cause: str) -> None:
    for name in in_use(request, names):
        raise RequestError(name, f"{cause}, so {name} cannot be honoured. Leave it out.")
