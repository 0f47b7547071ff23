"""`lfm2-diffusion chat`"""

import json
import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import closing, suppress

from lfm2_diffusion.cli.options import checked, shared_options
from lfm2_diffusion.cli.status import showing_progress
from lfm2_diffusion.cli.terminal import animate, print_plain
from lfm2_diffusion.decoding.frame import Frame
from lfm2_diffusion.engine.engine import Engine
from lfm2_diffusion.engine.loading import load_engine
from lfm2_diffusion.errors import RequestError
from lfm2_diffusion.request.request import Request
from lfm2_diffusion.settings import Settings
from lfm2_diffusion.text.chat import Message
from lfm2_diffusion.text.detokenizer import stripped


def run(settings: Settings, arguments: Namespace) -> None:
    options = shared_options(arguments).model_copy(update={"details": arguments.json})
    history = [Message(role="system", content=checked(arguments.system))] if arguments.system else []
    prompt = None
    if arguments.prompt or not sys.stdin.isatty():
        prompt = checked(" ".join(arguments.prompt) or sys.stdin.buffer.read().decode(errors="surrogateescape"))
    with showing_progress() as report:
        engine = load_engine(settings, report)
    if prompt is None:
        _converse(engine, options, history)
    else:
        _answer(engine, options, [*history, Message(role="user", content=stripped(prompt))])


def _converse(engine: Engine, options: Request, history: list[Message]) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401  (gives `input` its line editing)
    print(f"{engine.config.name}. Ctrl-C stops an answer, and Ctrl-D leaves.", file=sys.stderr)
    with suppress(EOFError):
        while True:
            if not (typed := input("> ")).strip():
                continue
            try:
                question = Message(role="user", content=stripped(checked(typed)))
                history += [question, Message(role="assistant", content=_answer(engine, options, [*history, question]))]
            except RequestError as error:
                print(error, file=sys.stderr)
            except KeyboardInterrupt:
                print("Stopped.", file=sys.stderr)
    print(file=sys.stderr)


def _answer(engine: Engine, options: Request, messages: Sequence[Message]) -> str:
    """With `details`, as NDJSON. With `noise`, the last message is the text to restore."""
    given = {"canvas": (messages[-1].content,)} if options.noise else {"messages": tuple(messages)}
    request = options.model_copy(update=given)
    if request.details:
        last = _print_lines(engine, request)
    else:
        animated = sys.stdout.isatty()
        with closing(engine.generate(request) if animated else engine.run(engine.plan(request))) as frames:
            last = (animate if animated else print_plain)(frames)
    if last.finish_reason == "length":
        print(f"Cut off at {len(last.ids)} tokens: --max-tokens allows more.", file=sys.stderr)
    return last.text


def _print_lines(engine: Engine, request: Request) -> Frame:
    """In ASCII, so that no character of the model's reaches a terminal."""
    from lfm2_diffusion.web.lines import done_line, first_line, frame_line  # brings Flask with it

    plan, piece = engine.plan(request, shows_canvas=True), engine.tokenizer.piece
    print(json.dumps(first_line(frame_line(engine.first_frame(plan), True, piece), engine, request, plan)))
    with closing(engine.run(plan)) as frames:
        for frame in frames:
            print(json.dumps(frame_line(frame, True, piece)), flush=True)
    print(json.dumps(done_line(frame, plan)))
    return frame
