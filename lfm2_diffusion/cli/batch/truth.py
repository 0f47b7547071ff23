"""How many of a batch's labels and values agree with the true ones, where its input has columns of those."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from lfm2_diffusion.cli.batch.defaults import LABEL, Defaults
from lfm2_diffusion.cli.batch.output import Line
from lfm2_diffusion.cli.batch.rows import Row
from lfm2_diffusion.cli.batch.tables import Column
from lfm2_diffusion.errors import RequestError
from lfm2_diffusion.tasks.extract.fields import WantedField
from lfm2_diffusion.tasks.extract.spans import Span
from lfm2_diffusion.tasks.extract.values import Converter
from lfm2_diffusion.tasks.labels import label_meant
from lfm2_diffusion.tasks.wording import ANSWERS

Truths = dict[WantedField | None, Column]  # by field; None stands for the label


def truth_columns(columns: Sequence[Column], defaults: Defaults, given: Sequence[str]) -> Truths:
    """Those that `--truth` names, and those that are called `label` or as a field is. Raises `RequestError`."""
    by_name = {column.name.strip().casefold(): column for column in columns}
    asked: dict[str, WantedField | None] = {field.name.casefold(): field for field in defaults.fields}
    asked |= {LABEL: None} if defaults.labels else {}
    truths = {field: by_name[name] for name, field in asked.items() if name in by_name}
    for pair in given:
        name, column = (part.strip().casefold() for part in (pair if "=" in pair else f"{LABEL}={pair}").split("=", 1))
        if name not in asked:
            raise RequestError(
                "", f"--truth {pair}: give the column of the labels, or FIELD=COLUMN for one of --fields."
            )
        if column not in by_name:
            raise RequestError("", f"--truth {pair}: the input has no such column, only {[*by_name]}.")
        truths[asked[name]] = by_name[column]
    return truths


def report(answered: Iterable[tuple[Row, Line]], truths: Truths, defaults: Defaults) -> Iterator[str]:
    """A row without any true value is left out. In the others, an empty cell says that a field is absent."""
    marks = defaultdict[tuple[str, str], list[bool]](list)
    locale = defaults.extraction.locale if defaults.extraction else None
    for row, line in answered:
        given = {field: row.cells.get(column) for field, column in truths.items()}
        if not any(str(value).strip() for value in given.values() if value is not None):
            continue
        own = {}
        for field, true in given.items():
            if field:
                found = line.get("values", {}).get(field.name)
                own["Fields", field.name] = _items(field, found, locale) == _items(field, true, locale)
            elif true is not None and (label := str(true).strip()):
                label = label_meant(label, defaults.labels) or label
                own["Labels", label] = line.get("text") == label
        for key, is_right in own.items():
            marks[key].append(is_right)
            marks[key[0], ""].append(is_right)
        if defaults.fields:
            marks["Whole rows", ""].append(all(own.values()))
    for (group, name), all_ in sorted(marks.items()):
        yield f"{f'  {name!r}' if name else group}: {sum(all_)} of {len(all_)} right ({sum(all_) / len(all_):.0%})"


def _items(field: WantedField, given: object, locale: str | None) -> list[str]:
    """In a form in which letter case, notation and order say nothing."""

    def plain(item: object) -> str:
        converter, span = Converter(text := " ".join(str(item).split()), locale), Span(0, len(text))
        if isinstance(item, str) and converter.can_be(field.kind, span):
            text = str(converter.value(field.kind, span).value)
        text = text.casefold().removesuffix(".0").removesuffix(".")
        return {**ANSWERS, "1": "Yes", "0": "No"}.get(text, text) if field.kind == "boolean" else text

    return sorted(map(plain, field.items(given)))
