"""The flags that `chat` and `batch` share, as a request."""

from argparse import Namespace

from pydantic import ValidationError

from lfm2_diffusion.cli import REQUEST_OPTIONS
from lfm2_diffusion.errors import RequestError
from lfm2_diffusion.request.request import Request
from lfm2_diffusion.settings import SettingError, flag_name
from lfm2_diffusion.structured.spec import StructuredOutputs

SHAPE_FLAGS = {"json": "schema", "regex": "regex", "grammar": "grammar", "choice": "choice"}


def shared_options(arguments: Namespace) -> Request:
    try:
        spec = {name: given for name, flag in SHAPE_FLAGS.items() if (given := getattr(arguments, flag)) is not None}
        options = {name: getattr(arguments, name) for name in REQUEST_OPTIONS}
        return Request.model_validate(
            options | {"structured_outputs": StructuredOutputs.model_validate(spec) if spec else None}
        )
    except ValidationError as error:
        problem = error.errors()[0]
        field = str(problem["loc"][0])
        raise SettingError(
            f"{flag_name(SHAPE_FLAGS.get(field, field))}: {problem['msg']}, not {problem['input']!r}."
        ) from None


def checked(text: str) -> str:
    """Python hands over bytes that are not UTF-8 as lone surrogates."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RequestError("prompt", "The prompt is not UTF-8: save it in that encoding.") from None
    if not text.strip():
        raise RequestError("prompt", "The prompt is empty: give it as an argument or on standard input.")
    return text
