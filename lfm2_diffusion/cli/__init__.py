"""The `lfm2-diffusion` command."""

import argparse
import importlib
import os
import sys
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path

from lfm2_diffusion.errors import LoadError, RequestError
from lfm2_diffusion.request.request import Request
from lfm2_diffusion.settings import SettingError, Settings, flag_name, variable_name

MODEL_SETTINGS = ("model", "backend", "kernel", "threads", "cache_dir")
REQUEST_OPTIONS = (
    *("max_tokens", "steps", "block_size", "temperature", "top_p", "top_k", "min_p", "repetition_penalty"),
    *("loop_penalty", "threshold", "tolerance", "order", "seed", "stop", "reasoning_effort", "noise"),
)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser().parse_args(argv)
    try:
        settings = Settings.read(
            {name: value for name, value in vars(arguments).items() if name in Settings.model_fields}
        )
        # Only the chosen command is imported: `serve` must fork before torch is.
        importlib.import_module(f"{__name__}.{arguments.command}").run(settings, arguments)
    except (SettingError, LoadError, RequestError) as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0


def parser() -> argparse.ArgumentParser:
    whole = argparse.ArgumentParser("lfm2-diffusion", description="Run and watch a masked-diffusion language model.")
    whole.add_argument("--version", action="version", version=f"%(prog)s {version('lfm2-diffusion')}")
    commands = whole.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, settings: Iterable[str]) -> argparse.ArgumentParser:
        # An abbreviation that works today would break when a flag is added.
        subparser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        for field in settings:
            info = Settings.model_fields[field]
            default = "" if info.default in (None, ()) else f" (default: {info.default})"
            subparser.add_argument(flag_name(field), help=f"{info.description}{default} [{variable_name(field)}]")
        return subparser

    command("serve", "Serve the page and the API.", Settings.model_fields)

    chat = command("chat", "Chat in the terminal. Piped, it prints the answer alone.", (*MODEL_SETTINGS, "mode"))
    chat.add_argument("prompt", nargs="*", help="answer this and exit (default: read standard input)")
    chat.add_argument("--json", action="store_true", help="print the lines of /api/generate, which the page opens")

    batch = command(
        "batch", "Answer a file of prompts. Run it again to go on.", (*MODEL_SETTINGS, "mode", "max_answers")
    )
    kinds = "JSONL of our requests or in OpenAI's batch format (.jsonl), CSV (.csv, .tsv), or a prompt a line"
    batch.add_argument("source", metavar="IN", type=Path, help=kinds)
    batch.add_argument("target", metavar="OUT", type=Path, help="a table (.csv, .tsv) or JSONL, in the rows' order")
    batch.add_argument("--column", help="the column or JSON field of the prompts")
    batch.add_argument("--fields", help="extract these from each row, such as 'name, amount: number', or from a file")
    batch.add_argument("--locale", help="for --fields: how the texts write numbers and dates, such as de-DE")
    batch.add_argument("--examples", type=Path, help="for labels or fields: JSONL or CSV of texts and right answers")
    batch.add_argument(
        "--truth", action="append", default=[], metavar="[FIELD=]COLUMN", help="true labels or values, to report on"
    )
    _add_request_options(chat)
    _add_request_options(batch).add_argument(
        "--labels", help="choose among these, such as 'billing, shipping', or a file"
    )

    convert = command("convert", "Teach a model to chat by diffusion. Run it again to go on.", MODEL_SETTINGS[1:])
    convert.add_argument(
        "base", metavar="BASE", help="a causal chat model or an encoder: a preset, a Hub id or a folder"
    )
    convert.add_argument("out", metavar="OUT", type=Path, help="the folder to write, which --model then takes")
    convert.add_argument("--minutes", type=float, default=30, help="how long it takes in all (default: 30)")
    convert.add_argument("--prompts", type=Path, help="a file as batch reads it (default: the model writes its own)")
    convert.add_argument("--column", help="the column or JSON field of those prompts")
    convert.add_argument(
        "--answers", metavar="COLUMN", help="for an encoder: the column or JSON field of their answers"
    )
    convert.add_argument("--teacher", metavar="MODEL", help="for an encoder: who writes its chats (default: smol)")
    convert.add_argument("--system", help="the converted model's system message, for chats that have none")

    command("models", "List the models that have a short name.", ())
    check = command("check", "Show that a model works here: known answers, and fidelity to float32.", MODEL_SETTINGS)
    bench = command("bench", "Time the model on this machine.", MODEL_SETTINGS)
    for reporting in (check, bench):
        reporting.add_argument("--json", action="store_true", help="print JSON")

    command(
        "prepare", "Fetch and calibrate the model, so that the next start is quick.", ("model", "threads", "cache_dir")
    )
    return whole


def _add_request_options(parser: argparse.ArgumentParser) -> argparse._MutuallyExclusiveGroup:
    """Returns the group of the flags that shape an answer."""
    parser.add_argument("--system", help="a system message")
    spec = parser.add_mutually_exclusive_group()
    spec.add_argument("--schema", help="answer in JSON of this JSON Schema")
    spec.add_argument("--regex", help="answer with a match of this")
    spec.add_argument("--grammar", help="answer in this Lark or GBNF grammar")
    spec.add_argument("--choice", action="append", metavar="LABEL", help="answer with one of these; give it for each")
    for option in REQUEST_OPTIONS:
        action = "append" if option == "stop" else "store"
        parser.add_argument(flag_name(option), action=action, help=Request.model_fields[option].description)
    return spec
