"""From fields and examples to a plan for each text. The functions raise `RequestError`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

from lfm2_diffusion.decoding.causal.scoring import MAX_BRANCH_ROWS
from lfm2_diffusion.decoding.plan import Plan
from lfm2_diffusion.errors import RequestError
from lfm2_diffusion.request.checks import cleaned, refuse_huge
from lfm2_diffusion.request.request import Request
from lfm2_diffusion.tasks.extract import wording
from lfm2_diffusion.tasks.extract.fields import FilledText, Item, WantedField
from lfm2_diffusion.tasks.extract.spans import MAX_SPAN_TOKENS, Passage
from lfm2_diffusion.tasks.extract.task import Extract, Form, Line
from lfm2_diffusion.tasks.extract.values import Converter
from lfm2_diffusion.tasks.extract.wording import Record
from lfm2_diffusion.tasks.layout import Layout, Planning
from lfm2_diffusion.tasks.planner import Planner
from lfm2_diffusion.tasks.scoring import Baseline, Ids
from lfm2_diffusion.tasks.texts import blaming
from lfm2_diffusion.text.detokenizer import StoppingCriteria


def planner_of_texts(
    planner: Planner, fields: Sequence[WantedField], examples: Sequence[FilledText], cache_salt: str
) -> Callable[[str], Plan]:
    with blaming("examples"):
        refuse_huge("prompt", sum(len(one.text) for one in examples), planner.max_prompt_tokens)
    records = [_record(fields, example, f"examples.{place}") for place, example in enumerate(examples)]

    def plan_for(text: str, form: Form | None) -> Plan:
        lay_out = partial(_lay_out, fields=fields, records=records, form=form)
        return planner.plan(Request(prompt=text, cache_salt=cache_salt), lay_out=lay_out)

    with blaming("examples" if examples else "fields"):
        return partial(plan_for, form=cast(Extract, plan_for("?", None).task).form)


def _lay_out(planning: Planning, fields: Sequence[WantedField], records: Sequence[Record], form: Form | None) -> Layout:
    planning.need_grammars("fields")
    form, text = form or _form(planning, fields, records), planning.request.prompt or ""
    refuse_huge("prompt", len(text), planning.max_prompt_tokens)
    [message] = planning.encoder.messages(planning.request)
    framing = wording.framing(message.content, records)
    planning.prompt_ids(framing)  # a text that is too long is refused before it is taken apart
    return Layout(
        task=Extract(form, Passage(text, planning.tokenizer), Converter(text)),
        slots=(None,),
        stopping=StoppingCriteria(ids=planning.stop_ids),
        framing=framing,
        longest=max(len(line.lead) + max([MAX_SPAN_TOKENS, *map(len, line.options)]) + 1 for line in form.lines),
        longest_prompt=max(map(len, form.blanks)),
        scored_rows=MAX_BRANCH_ROWS,
    )


def _form(planning: Planning, fields: Sequence[WantedField], records: Sequence[Record]) -> Form:
    def ids_of(text: str) -> Ids:
        return tuple(planning.tokenizer.encode(cleaned("fields", text)))

    lines = (
        Line(field, ids_of(wording.lead(subject)), tuple(ids_of(f" {one}") for one in _ended(wording.spellings(field))))
        for field, subject in zip(fields, wording.subjects(fields), strict=True)
    )
    ends = (*ids_of("\n")[:1], *planning.config.closing_ids[:1], *planning.config.eos_token_ids)
    return Form(
        lines=tuple(lines),
        null_ids=ids_of(f" {wording.NULL}"),
        end_ids=tuple(dict.fromkeys(ends)),
        separator_ids=ids_of(wording.SEPARATOR),
        blanks=tuple(planning.prompt_ids(wording.framing(blank, records)) for blank in wording.BLANKS),
        baseline=Baseline(),
    )


def _ended(spellings: Sequence[str]) -> list[str]:
    """An option that begins another is scored with the end of its line."""
    return [one + "\n" * any(other != one and other.startswith(one) for other in spellings) for one in spellings]


def _record(fields: Sequence[WantedField], example: FilledText, path: str) -> Record:
    for name in sorted(example.values.keys() - {field.name for field in fields}):
        raise RequestError("examples", f"{path}.values: {name[:80]!r} is not one of the fields.")
    text, said = cleaned("examples", example.text).strip(), {}
    converter, on_one_line = Converter(text), " ".join(text.split())
    for field, subject in zip(fields, wording.subjects(fields), strict=True):
        given = example.values.get(field.name)
        items = given if isinstance(given, list) else [] if given in (None, "") else [given]
        try:
            if len(items) > 1 and not field.is_list:
                raise ValueError("It has several values, but is no list.")
            spelt = [_as_written(field, item, on_one_line, converter) for item in items if item is not None]
        except ValueError as error:
            raise RequestError("examples", f"{path}.values.{field.name}: {error}") from None
        said[subject] = f"{wording.SEPARATOR} ".join(spelt) or wording.NULL
    return text, said


def _as_written(field: WantedField, item: Item, text: str, converter: Converter) -> str:
    """An example must show the model a span, though it may give the number or the date that this stands for."""
    if field.options:
        spellings = dict(zip(field.options, wording.spellings(field), strict=True))
        loosely = {str(name).casefold(): spelt for option, spelt in spellings.items() for name in (option, spelt)}
        if not (spelt := spellings.get(item) or loosely.get(str(item).strip().casefold())):
            raise ValueError(f"It is not one of {str(list(field.options))[:200]}.")
        return spelt
    if written := converter.written(field.kind, item):
        return " ".join(written.split())
    wanted = " ".join(cleaned("examples", str(item)).split())
    if wanted.casefold() not in text.casefold():
        raise ValueError(f"{wanted[:80]!r} is not in the text. A value is a span of it, so give that.")
    return wanted
