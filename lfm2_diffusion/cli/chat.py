"""`lfm2-diffusion chat`"""

import sys
from argparse import Namespace
from collections.abc import Iterable
from contextlib import closing, suppress

from pydantic import ValidationError

from lfm2_diffusion.cli import REQUEST_OPTIONS
from lfm2_diffusion.cli.status import showing_progress
from lfm2_diffusion.cli.terminal import animate, print_plain
from lfm2_diffusion.decoding.request import Message, Request
from lfm2_diffusion.engine.engine import Engine
from lfm2_diffusion.engine.loading import load_engine
from lfm2_diffusion.errors import RequestError
from lfm2_diffusion.settings import SettingError, Settings, flag_name
from lfm2_diffusion.shapes.spec import StructuredOutputs

SHAPE_OPTIONS = ("json", "regex", "grammar", "choice")


def run(settings: Settings, arguments: Namespace) -> None:
    options = _options(arguments)
    history = [Message(role="system", content=_checked(arguments.system))] if arguments.system else []
    prompt = None
    if arguments.prompt or not sys.stdin.isatty():
        prompt = _checked(" ".join(arguments.prompt) or sys.stdin.buffer.read().decode(errors="surrogateescape"))
    with showing_progress() as report:
        engine = load_engine(settings, report)
    if prompt is None:
        _converse(engine, options, history)
    else:
        _answer(engine, options, [*history, Message(role="user", content=prompt)])


def _converse(engine: Engine, options: Request, history: list[Message]) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401  (gives `input` its line editing)
    print(f"{engine.card.name}. Ctrl-C stops an answer, and Ctrl-D leaves.", file=sys.stderr)
    with suppress(EOFError):
        while True:
            if not (typed := input("> ")).strip():
                continue
            try:
                question = Message(role="user", content=_checked(typed))
                history += [question, Message(role="assistant", content=_answer(engine, options, [*history, question]))]
            except RequestError as error:
                print(error, file=sys.stderr)
            except KeyboardInterrupt:
                print("Stopped.", file=sys.stderr)
    print(file=sys.stderr)


def _answer(engine: Engine, options: Request, messages: Iterable[Message]) -> str:
    length = options.max_tokens or engine.card.open_ended_tokens
    request = options.model_copy(update={"messages": tuple(messages), "max_tokens": length})
    with closing(engine.generate(request)) as frames:
        last = (animate if sys.stdout.isatty() else print_plain)(frames)
    if last.finish_reason == "length":
        print(f"Cut off at {length} tokens: --max-tokens allows more.", file=sys.stderr)
    return last.text


def _options(arguments: Namespace) -> Request:
    try:
        shape = StructuredOutputs.model_validate({name: getattr(arguments, name) for name in SHAPE_OPTIONS})
        options = {name: getattr(arguments, name) for name in REQUEST_OPTIONS}
        return Request.model_validate(options | {"structured_outputs": shape})
    except ValidationError as error:
        problem = error.errors()[0]
        raise SettingError(
            f"{flag_name(str(problem['loc'][0]))}: {problem['msg']}, not {problem['input']!r}."
        ) from None


def _checked(text: str) -> str:
    """Python hands over bytes that are not UTF-8 as lone surrogates."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RequestError("prompt", "The prompt is not UTF-8: save it in that encoding.") from None
    if not text.strip():
        raise RequestError("prompt", "The prompt is empty: give it as an argument or on standard input.")
    return text
