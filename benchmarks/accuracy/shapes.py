"""What a schema costs in time, on the forms in `cases/`."""

import json
import tomllib
from functools import partial

from benchmarks.peers import llama_cpp
from benchmarks.prompts import CASES, MAX_TOKENS
from benchmarks.speed.modes import ours, race, total
from benchmarks.subject import Subject
from lfm2_diffusion.engine.timing import Figures
from lfm2_diffusion.request.request import Request

PLACES = ("a harbour", "a desert", "an orchard", "a library", "a glacier", "a market", "a railway", "an island")
STORIES = [f"Write a long story about {place}." for place in PLACES]
TYPES = {str: "string", int: "integer", float: "number", bool: "boolean"}


def forms() -> dict[str, dict[str, object]]:
    """By prompt, the right fields."""
    return {
        f"Extract the details from this text: {text}": dict(zip(form["fields"], values, strict=True))
        for form in tomllib.loads((CASES / "forms.toml").read_text(encoding="utf-8"))["form"]
        for text, *values in form["cases"]
    }


def schema_of(fields: dict[str, object]) -> dict[str, object]:
    properties = {name: {"type": TYPES[type(value)]} for name, value in fields.items()}
    return {"type": "object", "properties": properties, "required": list(fields), "additionalProperties": False}


def measure_forms(subject: Subject) -> Figures:
    """llama.cpp gets our prompt, with the schema's outline in it."""
    wanted = forms()

    def shaped(mode: str, prompt: str) -> Figures:
        return ours(subject, prompt, mode=mode, structured_outputs={"json": schema_of(wanted.get(prompt, {}))})

    def peer(url: str, prompt: str) -> Figures:
        schema = schema_of(wanted.get(prompt, {}))
        plan = subject.engine.plan(Request.model_validate({"prompt": prompt, "structured_outputs": {"json": schema}}))
        return llama_cpp.ask(url, plan.prompt.ids, MAX_TOKENS, json_schema=schema)

    contenders = {mode: partial(shaped, mode) for mode in ("ar", "speculative")}
    if subject.llama_server:
        contenders[llama_cpp.NAME] = partial(peer, subject.llama_cpp(llama_cpp.Setting()))
    figures = race(contenders, list(wanted)[: subject.prompts])
    for answers in figures.values():
        for answer, fields in zip(answers, wanted.values(), strict=False):
            answer |= marks(answer["text"], fields)
    return figures


def marks(text: str, fields: dict[str, object]) -> Figures:
    """A field is right if it is equal but for case."""
    try:
        found = json.loads(text.lower())
    except ValueError:
        found = {}
    right = sum(found.get(name) == value for name, value in json.loads(json.dumps(fields).lower()).items())
    return {"valid": found.keys() == fields.keys(), "right": right, "fields": len(fields)}


def forms_table(figures: Figures) -> list[list[str]]:
    rows = [["", "Valid", "Fields right", "Tokens a pass", "Seconds a form", "Time against `speculative`"]]
    for name, answers in figures.items():
        sums = {count: total(answers, count) for count in ("valid", "right", "fields", "tokens", "passes", "seconds")}
        row = [name, f"{sums['valid']} of {len(answers)}", f"{sums['right'] / sums['fields']:.1%}"]
        row += [f"{sums['tokens'] / sums['passes']:.2f}", f"{sums['seconds'] / len(answers):.2f}"]
        rows.append([*row, f"{sums['seconds'] / total(figures['speculative'], 'seconds'):.2f}x"])
    return rows


def measure_grammar(subject: Subject) -> Figures:
    """Passes of one row, free and inside a JSON string, where the grammar has the most tokens to sort."""
    schema = {"type": "object", "properties": {"story": {"type": "string", "minLength": 1000}}, "required": ["story"]}
    plain = partial(ours, subject, mode="ar", show_schema=False)
    contenders = {"Free": plain, "Under a schema": partial(plain, structured_outputs={"json": schema})}
    return race(contenders, STORIES[: subject.prompts])


def grammar_table(figures: Figures) -> list[list[str]]:
    ms = {name: 1000 * total(answers, "seconds") / total(answers, "passes") for name, answers in figures.items()}
    rows = [[name, f"{one:.1f}", f"{one / ms['Free']:.2f}x"] for name, one in ms.items()]
    return [["", "A pass, ms", "Against free"], *rows]
