"""From fields and examples to a plan for each text. The functions raise `RequestError`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, cast

from lfm2_diffusion.decoding.plan import Plan
from lfm2_diffusion.decoding.ranking import Ids, Listed, Question
from lfm2_diffusion.errors import RequestError
from lfm2_diffusion.models.wording import NULL, UNKNOWN, Wording
from lfm2_diffusion.request.checks import cleaned, refuse_huge
from lfm2_diffusion.request.prompt import Framing
from lfm2_diffusion.request.request import Request
from lfm2_diffusion.tasks.calibration import Calibration
from lfm2_diffusion.tasks.extract.fields import Extracted, FilledText, Item, WantedField
from lfm2_diffusion.tasks.extract.spans import MAX_SPAN_TOKENS
from lfm2_diffusion.tasks.extract.task import Extract, Form, Line
from lfm2_diffusion.tasks.extract.values import Converter
from lfm2_diffusion.tasks.layout import Layout, Planning
from lfm2_diffusion.tasks.planner import Planner
from lfm2_diffusion.tasks.texts import blaming
from lfm2_diffusion.tasks.wording import ended, in_words
from lfm2_diffusion.text.detokenizer import StoppingCriteria

SEPARATOR = ","  # between the items of a list
MAX_LIST_TOKENS = 512  # of a list's earlier items, which the model is shown


class Record(NamedTuple):
    text: str
    lines: str


def planner_of_texts(
    planner: Planner, fields: Sequence[WantedField], examples: Sequence[FilledText], locale: str | None, cache_salt: str
) -> Callable[[str], Plan[Extracted]]:
    with blaming("examples"):
        refuse_huge("prompt", sum(len(one.text) for one in examples), planner.max_prompt_tokens)
    wording = planner.config.wording
    records = _built_in(wording, any(field.type == "boolean" for field in fields))
    records += [_record(wording, fields, one, locale, f"examples.{place}") for place, one in enumerate(examples)]

    def plan_for(text: str, form: Form | None) -> Plan[Extracted]:
        lay_out = partial(_lay_out, fields=fields, records=records, locale=locale, form=form)
        return planner.plan(Request(prompt=text, cache_salt=cache_salt), lay_out=lay_out)

    with blaming("examples" if examples else "fields"):
        return partial(plan_for, form=cast(Extract, plan_for("?", None).task).form)


def _lay_out(
    planning: Planning, fields: Sequence[WantedField], records: Sequence[Record], locale: str | None, form: Form | None
) -> Layout[Extracted]:
    planning.need_grammars("fields")
    form, text = form or _form(planning, fields, records), planning.request.prompt or ""
    refuse_huge("prompt", len(text), planning.max_prompt_tokens)
    [message] = planning.encoder.messages(planning.request)
    framing = _framing(planning.config.wording, message.content.strip(), records)
    has_lists = any(field.is_list for field in fields)
    items = has_lists and min(2 * len(planning.tokenizer.encode(text)), MAX_LIST_TOKENS)
    return Layout(
        task=Extract(form, text, locale, planning.tokenizer, calibration=form.calibration),
        slots=(None,),
        stopping=StoppingCriteria(ids=planning.stop_ids),
        framing=framing,
        longest=form.longest + items,
        neutral_prompts=form.calibration.prompts,
        scored_tokens=form.scored_tokens,
    )


def _form(planning: Planning, fields: Sequence[WantedField], records: Sequence[Record]) -> Form:
    def ids_of(text: str) -> Ids:
        return tuple(planning.tokenizer.encode(cleaned("fields", text)))

    wording, lines, longest = planning.config.wording, [], 0
    for field, subject in _subjects(fields).items():
        lead, null = _lead(wording, subject, field.type == "boolean")
        answers = tuple(ids_of(f" {one}") for one in (null, *ended(_spellings(field), "\n")))
        lines.append(
            Line(field, Question(Listed(answers), ids_of(lead), ids_of("\n") if wording.shows_lengths else None))
        )
        longest = max(longest, len(ids_of(lead)) + max(MAX_SPAN_TOKENS, *map(len, answers)) + 1)
    ends = (*ids_of("\n")[:1], *planning.config.closing_ids[:1], *planning.config.eos_token_ids)
    neutral = tuple(planning.prompt_ids(_framing(wording, text, records)) for text in wording.neutral_texts)
    return Form(
        fields=fields,
        lines=tuple(lines),
        odds=wording.field_odds,
        longest=longest,
        end_ids=tuple(dict.fromkeys(ends)),
        separator_ids=ids_of(SEPARATOR),
        joining_ids=(*ids_of(SEPARATOR)[:1], *ids_of(" and")[:1]),
        calibration=Calibration(neutral, tuple(line.listed for line in lines), planning.priors),
    )


def _lead(wording: Wording, subject: str, is_boolean: bool) -> tuple[str, str]:
    """Of a field's line, with its word for null."""
    form, null = (wording.boolean_lead, UNKNOWN) if is_boolean else (wording.field_lead, NULL)
    return form.format(field=subject), null


def _built_in(wording: Wording, with_booleans: bool) -> list[Record]:
    return [
        Record(text, "\n".join(f"{_lead(wording, name, bool(is_boolean))[0]} {value}" for name, value in said.items()))
        for is_boolean, examples in enumerate((wording.field_examples, wording.boolean_examples * with_booleans))
        for text, said in examples
    ]


def _framing(wording: Wording, text: str, records: Sequence[Record]) -> Framing:
    """A text, and then a line for each field. Each line is asked apart from the others."""
    turns = [turn for one in records for turn in (("user", f'Text: "{one.text}"'), ("assistant", one.lines))]
    return Framing(turns=(("system", wording.field_system), *turns, ("user", f'Text: "{text}"')), is_direct=True)


def _subjects(fields: Sequence[WantedField]) -> dict[WantedField, str]:
    """What each field's line is about, in the order of their names."""
    fields = sorted(fields, key=lambda field: field.name)
    return {
        field: " ".join((f"{name} ({field.description})" if field.description else name).split())
        for field, name in zip(fields, in_words([field.name for field in fields]), strict=True)
    }


def _spellings(field: WantedField) -> list[str]:
    """By option."""
    return ["yes", "no"] if field.type == "boolean" else in_words([str(option) for option in field.options])


def _record(
    wording: Wording, fields: Sequence[WantedField], example: FilledText, locale: str | None, path: str
) -> Record:
    for name in sorted(example.values.keys() - {field.name for field in fields}):
        raise RequestError("examples", f"{path}.values: {name[:80]!r} is not one of the fields.")
    text, said = cleaned("examples", example.text).strip(), []
    converter, on_one_line = Converter(text, locale), " ".join(text.split())
    for field, subject in _subjects(fields).items():
        items = field.items(example.values.get(field.name))
        try:
            if len(items) > 1 and not field.is_list:
                raise ValueError("It has several values, but is no list.")
            spelt = [_as_written(field, item, on_one_line, converter) for item in items]
        except ValueError as error:
            raise RequestError("examples", f"{path}.values.{field.name}: {error}") from None
        lead, null = _lead(wording, subject, field.type == "boolean")
        said.append(f"{lead} {f'{SEPARATOR} '.join(spelt) or null}")
    return Record(text, "\n".join(said))


def _as_written(field: WantedField, item: Item, text: str, converter: Converter) -> str:
    """An example must show the model a span, though it may give the number or the date that this stands for."""
    if field.options:
        spellings = dict(zip(field.options, _spellings(field), strict=True))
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
