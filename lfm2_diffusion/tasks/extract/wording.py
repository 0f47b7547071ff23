"""How fields are put to the model: a text, and then a line for each field. Each line is asked apart from the others."""

from collections.abc import Mapping, Sequence

from lfm2_diffusion.request.prompt import Framing
from lfm2_diffusion.tasks.extract.fields import WantedField
from lfm2_diffusion.tasks.scoring import IDLE_TEXT, NO_TEXT, in_words

Record = tuple[str, Mapping[str, str]]  # a text, and by subject what its line says

SYSTEM = "Copy the value of each field from the text. If the text does not state it, write none."
NULL, SEPARATOR = "none", ","
BLANKS = (NO_TEXT, IDLE_TEXT)
BUILT_IN: tuple[Record, ...] = (
    (
        "Maria Okafor, 34, joined Brightwell Labs as a chemist last spring.",
        {"company": "Brightwell Labs", "salary": NULL, "age": "34", "city": NULL},
    ),
    ("Thanks, that sounds good. Do you ship abroad?", {"order number": NULL, "name": NULL, "quantity": NULL}),
    (
        "please send 12 blue mugs to the leeds office by friday",
        {"deadline": "friday", "price": NULL, "quantity": "12", "product": "blue mugs"},
    ),
    (
        "The Falcon 7 drill costs $89.50 and ships from Ohio.",
        {"buyer": NULL, "price": "$89.50", "delivery day": NULL, "state": "Ohio"},
    ),
    ("it's Tom Reyes, call me on 555-0142", {"phone": "555-0142", "surname": "Reyes", "email": NULL}),
)


def subjects(fields: Sequence[WantedField]) -> list[str]:
    """What each field's line is about."""
    names = in_words([field.name for field in fields])
    described = (
        f"{name} ({field.description})" if field.description else name
        for name, field in zip(names, fields, strict=True)
    )
    return [" ".join(one.split()) for one in described]


def spellings(field: WantedField) -> list[str]:
    """By option."""
    return ["yes", "no"] if field.type == "boolean" else in_words([str(option) for option in field.options])


def lead(subject: str) -> str:
    return f"{subject} in the text:"


def framing(text: str, examples: Sequence[Record]) -> Framing:
    turns = [("system", SYSTEM)]
    for shown, said in (*BUILT_IN, *examples):
        lines = "\n".join(f"{lead(subject)} {value}" for subject, value in said.items())
        turns += [("user", f'Text: "{shown}"'), ("assistant", lines)]
    return Framing(turns=(*turns, ("user", f'Text: "{text}"')), is_direct=True)
