"""Messages to prompt ids, through a Jinja template. Only the template's own text can hold a control token."""

import json
import re
import unicodedata
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from lfm2_diffusion.errors import LoadError, RequestError
from lfm2_diffusion.text.tokenizer import CONTROL_SHAPE, REASONING_TAGS, Tokenizer

# Breaks up a typed control token on its way through the template. No valid text holds a lone surrogate.
_BREAK = "\udfff"


def clean(text: str) -> str:
    """Text as editors and keyboards vary it (line ends, a byte-order mark, split accents), in one form."""
    return unicodedata.normalize("NFC", re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff")))


def has_piled_marks(text: str, limit: int) -> bool:
    """Whether more than `limit` combining marks stand in a row."""
    marks = "".join(one for one in set(text) if unicodedata.combining(unicodedata.normalize("NFD", one)[0]))
    return bool(marks) and max(map(len, re.findall(f"[{marks}]+", text))) > limit


class ChatFormat:
    def __init__(
        self,
        tokenizer: Tokenizer,
        template: str,
        variables: Mapping[str, object] | None = None,
        default_system: str | None = None,
    ) -> None:
        self._tokenizer = tokenizer
        self._variables = variables or {}
        self._default_system = default_system
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        # What templates written for `transformers` expect to find.
        sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        sandbox.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        try:
            self._template = sandbox.from_string(template)
        except jinja2.TemplateError as error:
            raise LoadError(f"The chat template is not valid Jinja ({error}): fetch that file again.") from error

    def encode(self, turns: Sequence[tuple[str, str]], options: Mapping[str, object]) -> list[int]:
        """`turns` are (role, content), and `options` are variables of the template. Raises `RequestError`."""
        if self._default_system and turns[0][0] != "system":
            turns = [("system", self._default_system), *turns]
        messages = [
            {"role": role, "content": self._defuse(content, REASONING_TAGS if role == "assistant" else ())}
            for role, content in turns
        ]
        variables = {name: self._defuse(value) for name, value in options.items()}
        try:
            text = self._template.render(
                {**variables, **self._variables, "messages": messages, "add_generation_prompt": True}
            )
        except (jinja2.TemplateError, TypeError, ValueError, ArithmeticError) as error:
            if isinstance(error, RequestError):
                raise
            field = "chat_template_kwargs" if options else "messages"
            raise RequestError(field, f"The model's chat template cannot use these {field}.") from error
        return self._encode_rendered(text)

    def _defuse(self, value: object, spared: Sequence[str] = ()) -> object:
        if isinstance(value, dict):
            return {self._defuse(key): self._defuse(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._defuse(item) for item in value]
        if isinstance(value, str):
            return CONTROL_SHAPE.sub(lambda m: m[0] if m[0] in spared else m[0][0] + _BREAK + m[0][1:], value)
        return value

    def _encode_rendered(self, text: str) -> list[int]:
        ids: list[int] = []
        done = 0
        for match in CONTROL_SHAPE.finditer(text):
            if match[0] in self._tokenizer.control_ids:
                ids += [*self._encode_text(text[done : match.start()]), self._tokenizer.control_ids[match[0]]]
                done = match.end()
        return ids + self._encode_text(text[done:])

    def _encode_text(self, text: str) -> list[int]:
        return self._tokenizer.encode(text.encode(errors="ignore").decode())  # drops the breaks


def _refuse(reason: str) -> NoReturn:
    raise RequestError("messages", f"The model's chat template refuses these messages: {reason}")
