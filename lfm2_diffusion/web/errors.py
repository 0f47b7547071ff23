"""Every failure as a status and a sentence, in OpenAI's format under /v1 and in ours elsewhere."""

from dataclasses import dataclass
from typing import Any

from flask import Response, g, jsonify, request
from werkzeug.exceptions import HTTPException, NotFound

from lfm2_diffusion.engine.job import Code, Job, ServiceError
from lfm2_diffusion.engine.scheduler import log_failure
from lfm2_diffusion.errors import PromptTooLong, RequestError

STATUSES: dict[Code, int] = {
    "invalid_request": 400,
    "overloaded": 429,
    "disconnected": 499,
    "unread": 499,
    "internal": 500,
    "loading": 503,
    "unavailable": 503,
    "shutdown": 503,
    "deadline": 504,
}
HTTP_CODES = {401: "invalid_api_key", 403: "cross_site", 405: "method_not_allowed", 413: "too_large"}
OPENAI_ROUTES = "/v1/chat/completions, /v1/completions, /v1/responses and /v1/models"
OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 422: "validation_error", 429: "rate_limit_error"}


@dataclass(frozen=True)
class Failure:
    status: int
    code: str
    message: str
    field: str | None = None
    openai_code: str | None = None  # where OpenAI has a more telling one

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        match error:
            case PromptTooLong():
                return cls(400, "invalid_request", str(error), error.field, "context_length_exceeded")
            case RequestError():
                return cls(400, "invalid_request", str(error), error.field or None)
            case ServiceError():
                return cls(STATUSES[error.code], error.code, str(error))
            case NotFound():
                return cls(
                    404,
                    "not_found",
                    f"This server has no such route. Of OpenAI's, it has {OPENAI_ROUTES}. /openapi.json lists all.",
                )
            case HTTPException(code=int(status), description=str(message)):
                return cls(status, HTTP_CODES.get(status, "invalid_request"), message)
        log_failure(error)
        return cls(500, "internal", "The server failed on this request.")

    def native(self) -> dict[str, Any]:
        return {"error": self.message, "code": self.code} | ({"field": self.field} if self.field else {})

    def openai(self) -> dict[str, Any]:
        kind = OPENAI_TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        param = "extra_args" if self.field == "read" else self.field  # as vLLM names it
        return {"error": {"message": self.message, "type": kind, "param": param, "code": self.openai_code or self.code}}


def respond(error: Exception) -> Response:
    failure = Failure.of(error)
    g.outcome = failure.code
    response = jsonify(failure.openai() if request.path.startswith("/v1/") else failure.native())
    response.status_code = failure.status
    if isinstance(error, HTTPException):
        response.headers.extend(header for header in error.get_headers() if header[0] != "Content-Type")
    elif isinstance(error, ServiceError) and error.retry_seconds:
        response.headers["Retry-After"] = error.retry_seconds
    return response


def cut_short(job: Job, error: Exception) -> Failure:
    """The failure of a stream, whose status is already sent."""
    job.outcome = job.outcome or "internal"
    return Failure.of(error)
