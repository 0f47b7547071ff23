"""A request's body, from bytes to a checked model."""

import json
from typing import Any, TypeVar

from flask import g, request
from pydantic import BaseModel, ValidationError
from werkzeug.exceptions import RequestEntityTooLarge, UnsupportedMediaType

from lfm2_diffusion.errors import RequestError

GZIP = b"\x1f\x8b"
MAX_NESTING = 64
MAX_FIELD_NAME = 80  # an unknown field's name is quoted back

Model = TypeVar("Model", bound=BaseModel)


def body_limit(max_prompt_tokens: int) -> int:
    """In bytes. The longest prompt fits, even with every character escaped."""
    return max(2**20, 64 * max_prompt_tokens)


def read_body() -> dict[str, Any]:
    """The current request's JSON object. Its Content-Type is ignored, since `curl -d` sends a wrong one."""
    if (request.content_encoding or "identity").strip().lower() != "identity":
        raise UnsupportedMediaType("The body has a Content-Encoding, such as gzip: send it uncompressed.")
    limit = request.max_content_length or 0
    request.max_content_length = limit + 1  # a chunked body is cut at this silently
    if (request.content_length or 0) > limit or len(data := request.get_data(cache=False)) > limit:
        raise RequestEntityTooLarge(f"The body is larger than the limit of {limit} bytes.")
    g.body_bytes = len(data)
    return parse_object(data)


def parse_object(data: bytes, what: str = "body") -> dict[str, Any]:
    if data.startswith(GZIP):
        raise RequestError("", f"The {what} is in gzip: send it uncompressed.")
    too_deep = RequestError("", f"The {what} is nested deeper than the limit of {MAX_NESTING} levels.")
    try:
        body = json.loads(data)
        json.dumps(body, ensure_ascii=False).encode()  # fails on half a surrogate pair
    except RecursionError:
        raise too_deep from None
    except json.JSONDecodeError as error:
        raise RequestError("", f"The {what} is not JSON: see line {error.lineno}, column {error.colno}.") from None
    except UnicodeError:
        raise RequestError("", f"The {what} is not valid Unicode text in UTF-8.") from None
    except ValueError:
        raise RequestError("", f"The {what} holds a number with too many digits.") from None
    if not isinstance(body, dict):
        raise RequestError("", f"The {what} must be a JSON object.")

    level: list[Any] = [body]
    for _ in range(MAX_NESTING):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        level = [child for child in children if child and isinstance(child, dict | list)]
    if level:
        raise too_deep
    return body


def validate(model: type[Model], fields: dict[str, Any]) -> Model:
    """Raises `RequestError`, which names the first bad field."""
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        problem = error.errors(include_url=False, include_context=False, include_input=False)[0]
    path = _path(fields, problem["loc"], missing=problem["type"] == "missing")
    message = "This field is unknown" if problem["type"] == "extra_forbidden" else problem["msg"]
    message = message.removeprefix("Value error, ").replace("tuple", "list").replace("Tuple", "List")
    raise RequestError(path[0] if path else "", f"{'.'.join(path) or 'body'}: {message}.")


def _path(value: Any, location: tuple[int | str, ...], missing: bool) -> list[str]:
    """The part of pydantic's location that is in the body: it also names the branches of unions."""
    path = []
    for key in location:
        if (isinstance(value, dict) and key in value) or (isinstance(value, list) and key in range(len(value))):
            path.append(str(key)[:MAX_FIELD_NAME])
            value = value[key]  # type: ignore[index]
        elif isinstance(value, str) and isinstance(key, int):  # an item of a typed list
            path.append(str(key))
    return [*path, str(location[-1])] if missing else path
