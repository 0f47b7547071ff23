"""Labels and their examples as people type them, to the API's form. The functions raise `ValueError`."""

from collections.abc import Sequence

import regex

from lfm2_diffusion.tasks.typed.lists import as_json, lines_of, split, unbulleted, unfenced, unquoted, unwrapped

# By precedence: the first that gives two labels is used, so a label may hold the later ones.
_SEPARATORS = (
    r"(?<![,;])\n",
    r"[;\uff1b|\t]\n?",
    r",\s+(?:or|and)\s|(?<!\d),|,(?!\d)|[\uff0c、\n]|(?<=,\s\S{1,256})\sor\s(?=\S+$)",
    r",(?!\d{3}(?!\d))",
    r"\s(?:or|and)\s|/",
)
_JOINT = r"\s?(?:-{1,3}>|={1,3}>?|→|[:,;|\t]|\s[-\u2013\u2014]\s)\s?"  # between an example's text and its label


def read_labels(typed: str) -> object:
    if isinstance(given := as_json(source := unfenced(typed)), list | dict):
        return given
    lines = "\n".join(map(unbulleted, lines_of(unwrapped(source))))
    is_wrapped = bool(regex.search(r"[,;]\n", lines))  # lines that end in a comma are one list
    ways = (split(lines, separator) for separator in _SEPARATORS[is_wrapped:])
    if not (items := next((items for items in ways if len(set(items)) > 1), None)):
        raise ValueError("give two labels or more, with commas between them or one a line")
    halves = [(item, "") if item != unquoted(item) else item.partition(": ")[::2] for item in dict.fromkeys(items)]
    if len({name for name, _ in halves}) < len(halves):  # as in "bug: minor, bug: major"
        halves = [(item, "") for item in items]
    return [{"name": unquoted(name), "description": description} for name, description in halves]


def read_examples(typed: str, labels: Sequence[str]) -> object:
    """One a line, with one of `labels` at either end."""
    if isinstance(given := as_json(source := unfenced(typed)), list):
        return given
    label = r"""["'“]?(?P<label>\L<labels>)["'”]?"""
    forms = (rf"(?P<text>.+?){_JOINT}{label}\.?", rf"{label}{_JOINT}(?P<text>.+)", rf"(?P<text>.+?)\s?\({label}\)")
    pattern, examples = regex.compile(f"(?i){'|'.join(forms)}", labels=labels), list[object]()
    for number, line in enumerate(lines_of(source), 1):
        if found := pattern.fullmatch(unbulleted(line)):
            examples.append({"text": unquoted(found["text"].strip()), "label": found["label"]})
        elif isinstance(example := as_json(line), dict):
            examples.append(example)
        else:
            raise ValueError(f"example {number} names none of the labels. Write it as: some text -> {labels[0]}")
    return examples
