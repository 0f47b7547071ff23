"""What a batch's flags ask of every row. The functions raise `RequestError` and `OSError`."""

import os
import re
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from lfm2_diffusion.cli.batch.rows import TABLES, read_rows
from lfm2_diffusion.cli.options import checked, shared_options
from lfm2_diffusion.errors import RequestError
from lfm2_diffusion.request.request import Request
from lfm2_diffusion.structured.spec import StructuredOutputs
from lfm2_diffusion.tasks.choice import Guide
from lfm2_diffusion.tasks.classify import USUAL_QUESTION, Classification
from lfm2_diffusion.tasks.extract.fields import WantedField
from lfm2_diffusion.tasks.extract.request import Extraction
from lfm2_diffusion.web.body import validate

LABEL = "label"


class Defaults(NamedTuple):
    """A row's own fields win over the options."""

    options: Request
    system: str | None
    guide: Guide | None = None  # to the options' `choice`
    extraction: Extraction | None = None  # each row's text stands in for its own

    @property
    def labels(self) -> Sequence[str]:
        return (self.options.structured_outputs and self.options.structured_outputs.choice) or ()

    @property
    def fields(self) -> Sequence[WantedField]:
        return self.extraction.fields if self.extraction else ()


def read_defaults(arguments: Namespace) -> Defaults:
    defaults = Defaults(shared_options(arguments), checked(arguments.system) if arguments.system else None)
    labels = arguments.choice if arguments.labels is None else _typed_or_saved("--labels", arguments.labels)
    if arguments.fields is not None:
        if labels is None and (defaults.system or defaults.options.model_fields_set):
            raise RequestError("", "--fields writes no text, so leave out --system and the flags of a request.")
        asked = {"texts": ["?"], "fields": _typed_or_saved("--fields", arguments.fields), "locale": arguments.locale}
        names = [field.name for field in validate(Extraction, asked).fields]
        examples = _examples(arguments.examples, "values", names, may_lack=labels is not None)
        defaults = defaults._replace(extraction=validate(Extraction, asked | {"examples": examples}))
    elif arguments.locale or (arguments.examples and labels is None):
        raise RequestError(
            "", "--locale needs --fields." if arguments.locale else "--examples needs --choice or --fields."
        )
    if arguments.labels is not None or (labels and arguments.examples):
        examples = _examples(arguments.examples, LABEL, (), may_lack=bool(defaults.extraction))
        guide = validate(Classification, {"texts": ["?"], "labels": labels, "examples": examples}).guide
        defaults = defaults._replace(guide=guide)
    if arguments.labels is not None:
        spec = StructuredOutputs.model_validate({"choice": [label.name for label in guide.labels]})
        options = defaults.options.model_copy(update={"structured_outputs": spec})
        defaults = defaults._replace(options=options, system=defaults.system or USUAL_QUESTION)
    if arguments.examples and not any(part and part.examples for part in (defaults.guide, defaults.extraction)):
        raise RequestError("", f"{arguments.examples.name} has no examples with a label or with values.")
    return defaults


@contextmanager
def naming_lines(examples: Path | None) -> Iterator[None]:
    """An error about an example then names its line in the file."""
    try:
        yield
    except RequestError as error:
        if not examples or not (path := re.match(r"examples\.(\d+)(?:\.values)?(?:\.|: )", str(error))):
            raise
        line = [*_example_rows(examples)][int(path[1])]
        raise RequestError("", f"{examples.name}, line {line}: {str(error)[path.end() :]}") from None


def _typed_or_saved(flag: str, given: str) -> str:
    is_file = os.path.isfile(given)  # noqa: PTH113  # `Path.is_file` raises for a long text
    if not (is_file or re.fullmatch(r"[^,:\n]+\.(?:json|txt|md)", given)):
        return checked(given) if given.strip() else given
    try:
        return Path(given).read_text(encoding="utf-8-sig")
    except UnicodeError:
        raise RequestError("", f"{given}, the file of {flag}, is not UTF-8: save it in that encoding.") from None


def _examples(path: Path | None, key: str, fields: Sequence[str], may_lack: bool) -> list[dict[str, Any]]:
    """Each with its text, and its label or its values. With `may_lack`, the file may have only the other of those."""
    rows = [*_example_rows(path).values()] if path else []
    if path and path.suffix.lower() in TABLES:
        lacking = [name for name in fields or [key] if rows and name.casefold() not in rows[0]]
        if lacking and not (may_lack and len(lacking) == len(fields or [key])):
            raise RequestError("", f"{path.name} has no column {lacking[0]!r}, only {[*rows[0]]}.")
        if fields and not lacking:
            rows = [row | {key: {name: row[name.casefold()] for name in fields}} for row in rows]
    if may_lack and not any(key in row for row in rows):
        return []
    return [{name: row[name] for name in ("text", key) if name in row} for row in rows]


def _example_rows(path: Path) -> dict[int, dict[str, Any]]:
    """By line. JSONL has them as the API does, and a table has a column `text`."""
    is_table, rows = path.suffix.lower() in TABLES, {}
    for row in read_rows(path, "text" if is_table else None):
        if row.fault:
            raise RequestError("", f"{path.name}, line {row.line}: {row.fault}")
        rows[row.line] = {column.name.strip().casefold(): cell for column, cell in row.cells.items()}
    return rows
