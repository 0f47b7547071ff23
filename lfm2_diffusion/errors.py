"""The errors whose messages are written for people."""


class LoadError(Exception):
    """The model cannot start. The message is one sentence with the cause and the mend."""


class RequestError(ValueError):
    """The request cannot be served as it stands."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


class PromptTooLong(RequestError):
    """A client can mend this one by shortening the chat."""
