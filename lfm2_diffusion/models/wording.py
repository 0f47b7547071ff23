"""How labels, fields, tools and gaps are put to a model. The defaults suit a small chat model."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

NULL, UNKNOWN = "none", "unknown"  # for a field that the text does not state, and for such a boolean

FilledForm = tuple[str, Mapping[str, str]]  # a text, and by field its value


@dataclass(frozen=True, kw_only=True)
class Wording:
    # Texts that say nothing, after which answers are scored for their prior.
    neutral_texts: tuple[str, ...] = ("", "Hello, I have a question.")
    neutral_texts_for_labels: tuple[str, ...] = ("",)

    caches_examples: bool = True  # under full attention they then do not see the text

    # The labels are never listed, since that misleads a small model.
    label_request: str = '{question}\n\n"{text}"'
    label_answer: str = 'In a word, it is a text that belongs to the category "{label}".'
    decision_answer: str = '{question} It belongs to the category "{label}".'  # follows the text

    yes_no_system: str = "Answer each question about the text."
    yes_no_answer: str = "{question} {label}\n"  # follows the text
    # A text that gets both answers teaches the model to look at the question.
    yes_no_examples: tuple[tuple[str, str], ...] = (
        ("The printer is out of paper again.", "Is this about an animal? No\nIs this about office equipment? Yes"),
        (
            "Can someone show me how to reset this?",
            "Does the writer ask for help? Yes\nIs the writer telling a joke? No",
        ),
        ("We shivered in the snow all day.", "Were they cold? Yes\nWas it hot? No"),
        ("Slice the onions and fry them gently.", "Is this a job advert? No\nIs this from a recipe? Yes"),
    )

    field_system: str = f"Copy the value of each field from the text. If the text does not state it, write {NULL}."
    field_lead: str = "{field} in the text:"
    field_odds: float = -0.4  # nats for a span against null: a small model copies too eagerly
    shows_lengths: bool = False  # a value gets as many masks as it has tokens, as the model never learnt to end one
    field_examples: tuple[FilledForm, ...] = (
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
    boolean_lead: str = 'Does the text say "{field}"?'
    boolean_examples: tuple[FilledForm, ...] = (
        (
            "The car has been insured since May, but has no radio.",
            {"insured": "yes", "electric": UNKNOWN, "has radio": "no"},
        ),
        ("Our shop is closed today.", {"open": "no", "delivers": UNKNOWN}),
        ("Dr Lee accepts new patients.", {"parking": UNKNOWN, "takes patients": "yes"}),
    )

    wish: str = "The user wants me to"  # a tool's name or purpose goes on from this, or one of these:
    plain_wishes: tuple[str, ...] = ("answer a question", "chat", "write a text")

    fill_request: str = "Fill in the blank:"  # for gaps that come without a prompt


MASKED_CHAT = Wording(
    field_lead="{field}:",  # every view runs it again
    field_odds=2.0,  # masks behind a value leave its end open, which costs every span some of its probability
    yes_no_answer="{question} The answer is {label}.",
    yes_no_examples=(),  # a small bidirectional model copies their answers, whatever the text says
    neutral_texts_for_labels=(
        *Wording.neutral_texts,
        *("The train leaves the station at noon.", "Can you help me with this?"),
    ),
)
# For an encoder that has no chat format.
CLOZE = replace(
    MASKED_CHAT,
    label_request='"{text}"',
    label_answer="{question} Category: {label}.",
    decision_answer="{question} Category: {label}.",
    caches_examples=False,  # they would not see the closing [SEP] either, on which its attention rests
    shows_lengths=True,
    field_odds=0.0,
    fill_request="",
)
