"""What a batch's flags ask of every row. The functions raise `RequestError` and `OSError`."""

from argparse import Namespace
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lfm2_diffusion.cli.batch.rows import TABLES, read_rows
from lfm2_diffusion.cli.batch.tables import PROMPT
from lfm2_diffusion.cli.options import checked, shared_options
from lfm2_diffusion.errors import RequestError
from lfm2_diffusion.request.request import Request
from lfm2_diffusion.tasks.classify import Classification, check_examples
from lfm2_diffusion.tasks.extract.request import Extraction
from lfm2_diffusion.tasks.wording import LabelledText
from lfm2_diffusion.web.body import parse_object, validate


class Defaults(NamedTuple):
    """A row's own fields win over the options."""

    options: Request
    system: str | None
    labelled: Sequence[LabelledText] = ()  # examples for the options' `choice`
    extraction: Extraction | None = None  # each row's text stands in for its own


def read_defaults(arguments: Namespace) -> Defaults:
    defaults = Defaults(shared_options(arguments), checked(arguments.system) if arguments.system else None)
    if arguments.fields is not None:
        if defaults.system or defaults.options.model_fields_set:
            raise RequestError("", "--fields writes no text, so leave out --system and the flags of a request.")
        asked = {"texts": ["?"], "fields": _fields(arguments.fields)}
        extraction = validate(Extraction, asked)
        if arguments.examples:
            rows = _examples(arguments.examples, [field.name for field in extraction.fields], nested="values")
            extraction = validate(Extraction, asked | {"examples": rows})
        return defaults._replace(extraction=extraction)
    if not arguments.examples:
        return defaults
    if not arguments.choice:
        raise RequestError("", "--examples needs --choice or --fields.")
    asked = {"question": "?", "texts": ["?"], "labels": arguments.choice}
    labelled = validate(Classification, asked | {"examples": _examples(arguments.examples, ["label"])}).examples
    check_examples(labelled, arguments.choice)
    return defaults._replace(labelled=labelled)


def _fields(given: str) -> object:
    if not given.lstrip().startswith(("[", "{")):
        return [name for name in given.split(",") if name.strip()]
    return parse_object(b'{"fields": %s}' % given.encode(errors="surrogateescape"), "value of --fields")["fields"]


def _examples(path: Path, columns: Sequence[str], nested: str = "") -> list[dict[str, Any]]:
    """JSONL has them as the API does. A table has `text` and the columns, which may belong under a `nested` key."""
    is_table, by_line = path.suffix.lower() in TABLES, defaultdict[int, dict[str, Any]](dict)
    for column in ("text", *columns) if is_table else (None,):
        for row in read_rows(path, column):
            if row.fault:
                raise RequestError("", f"{path.name}, line {row.line}: {row.fault}")
            by_line[row.line] |= {column: row.fields.get(PROMPT)} if column else row.fields
    if not by_line:
        raise RequestError("", f"{path.name} has no examples.")
    if is_table and nested:
        return [{"text": row.get("text"), nested: {one: row.get(one) for one in columns}} for row in by_line.values()]
    return list(by_line.values())
