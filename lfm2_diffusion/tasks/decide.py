"""Typed decisions: several questions about one state, in the protocol of `POST /v1/systemone`.

The state is read once. Each question follows it as a lead, and its alternatives are scored as labels are.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BeforeValidator, ConfigDict, Field, StringConstraints, model_validator

from lfm2_diffusion.backends.passes import Traits
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.decoder import Passes
from lfm2_diffusion.decoding.distributions import shares
from lfm2_diffusion.decoding.plan import Plan
from lfm2_diffusion.decoding.ranking import Ids, rank
from lfm2_diffusion.decoding.scheme import Scheme
from lfm2_diffusion.errors import RequestError
from lfm2_diffusion.fields import NullIsDefault
from lfm2_diffusion.request.checks import encode
from lfm2_diffusion.request.request import MAX_SALT_LENGTH, Request
from lfm2_diffusion.structured.spec import MAX_LABEL_CHARACTERS, MAX_LABELS
from lfm2_diffusion.tasks import wording
from lfm2_diffusion.tasks.calibration import Calibrated, Calibration
from lfm2_diffusion.tasks.label_scores import LabelScorer
from lfm2_diffusion.tasks.labels import DescribedLabel, in_order, label_meant
from lfm2_diffusion.tasks.layout import Layout, Planning
from lfm2_diffusion.tasks.planner import Planner
from lfm2_diffusion.tasks.texts import blaming
from lfm2_diffusion.text.detokenizer import StoppingCriteria

MAX_QUESTIONS, MAX_QUESTION_TOKENS, MAX_DEPENDENCIES = 64, 256, 8
NOUL = {"true": "yes", "false": "no"}


def in_text(content: object) -> str:
    """An object of plain values is a line for each, which a small model reads better than JSON."""
    if isinstance(content, dict) and not any(isinstance(value, dict | list) for value in content.values()):
        return "\n".join(f"{name}: {value}" for name, value in content.items())
    if content is None or isinstance(content, str):
        return (content or "").strip()
    return json.dumps(content, ensure_ascii=False)


Content = Annotated[str, BeforeValidator(in_text, json_schema_input_type=str | dict[str, Any] | list[Any])]
Id = Annotated[str, StringConstraints(pattern=r"^[^:\n]+$", max_length=MAX_LABEL_CHARACTERS)]
Answers = dict[str, dict[str, Any] | None]  # by id; None for a question that `ask_if` skipped


class AskedQuestion(NullIsDefault):
    model_config = ConfigDict(frozen=True, extra="forbid")

    type: Literal["noul", "choice", "score"]
    instructions: Content = ""
    criteria: dict[str, Any] | list[Any] = Field(
        default={}, description="By name its description, or a score's levels."
    )
    depends_on: tuple[str, ...] = Field(default=(), description="Questions whose answers it is shown.")
    ask_if: dict[str, list[str | int] | str | int] = Field(default={}, description="By id, the answers that it needs.")
    alone: bool = Field(default=False, description="No question ever sees another that it does not name.")

    @model_validator(mode="after")
    def _has_alternatives(self) -> Self:
        if isinstance(self.criteria, list) != (self.type == "score"):
            raise ValueError(f"the criteria of a {self.type} are {'a list' if self.type == 'score' else 'an object'}")
        if self.type == "noul" and (self.criteria.keys() - NOUL.keys() or not self.text):  # type: ignore[union-attr]
            raise ValueError("a noul needs instructions or criteria, and its criteria are true and false")
        if not 2 <= len(self.described) <= MAX_LABELS:
            raise ValueError(f"it needs from 2 to {MAX_LABELS} criteria, each of them different")
        if any(not name or max(len(name), len(said)) > MAX_LABEL_CHARACTERS for name, said in self.described.items()):
            raise ValueError(f"a criterion needs a name, and may have {MAX_LABEL_CHARACTERS} characters")
        if len(self.needs) > MAX_DEPENDENCIES:
            raise ValueError(f"it depends on {len(self.needs)} questions; the limit is {MAX_DEPENDENCIES}")
        return self

    @property
    def needs(self) -> list[str]:
        return sorted({*self.depends_on, *self.ask_if})

    @property
    def described(self) -> dict[str, str]:
        """Its alternatives, each with its description."""
        if isinstance(self.criteria, list):
            levels = dict.fromkeys(map(in_text, self.criteria), "")
            return levels if len(levels) == len(self.criteria) else {}
        criteria = dict.fromkeys(NOUL.values()) if self.type == "noul" else self.criteria
        return {name: in_text(description) for name, description in criteria.items()}

    @property
    def text(self) -> str:
        """A noul may be a statement, and its criteria say what counts as yes and as no."""
        if self.type != "noul" or isinstance(self.criteria, list):
            return self.instructions
        said = {answer: text for name, answer in NOUL.items() if (text := in_text(self.criteria.get(name)))}
        asked = self.instructions or said.pop("yes", "")
        asked = asked if asked.endswith("?") or not asked else f'Is it true that "{asked.removesuffix(".")}"?'
        meanings = [f"{answer.capitalize()} means: {text.removesuffix('.')}." for answer, text in said.items()]
        return " ".join([*meanings, asked]) if asked else ""

    def alternative(self, answer: str | int) -> str | None:
        """That an answer in `ask_if` stands for: a name, a level's number, or true or false."""
        names, given = [*self.described], str(answer)
        if self.type == "noul":
            given = {**NOUL, "1": "yes", "0": "no"}.get(given.lower(), given)
        levels = {str(level): name for level, name in enumerate(names) if self.type == "score"}
        return label_meant(given, names) or levels.get(given)

    def answer(self, found: Mapping[str, float]) -> dict[str, Any]:
        found, confidence = {name: found[name] for name in self.described}, max(found.values())
        if self.type == "noul":
            return {"type": "noul", "noul": found["yes"]}
        if self.type == "choice":
            return {"type": "choice", "choice": _best(found), "probabilities": found, "confidence": confidence}
        return {
            "type": "score",
            "score": sum(level * share for level, share in enumerate(found.values())),
            "legend": {str(level): criterion for level, criterion in enumerate(self.criteria)},
            "probabilities": {str(level): share for level, share in enumerate(found.values())},
            "confidence": confidence,
        }


class Planned(NamedTuple):
    asked: AskedQuestion
    scorer: LabelScorer  # its question has the lead
    said: Mapping[str, Ids]  # by alternative, in the scorer's order: the line that tells a later question of it
    needs: Mapping[str, set[str | None]]  # `ask_if`


@dataclass(frozen=True)
class Decide(Calibrated[Answers]):
    questions: Mapping[str, Planned]  # each after those that it needs
    state: str = field(repr=False)

    def run(self, scheme: Scheme, canvas: Canvas, traits: Traits) -> Passes[Answers]:
        assert self.calibration
        priors = dict(zip(self.questions, (yield from self.calibration.priors(scheme, canvas.params)), strict=True))
        scorer, found = scheme.scorer(canvas.params), dict[str, dict[str, float]]()
        while due := {
            name: one
            for name, one in self.questions.items()
            if name not in found and found.keys() >= {*one.asked.needs}
        }:
            best = {name: _best(own) for name, own in found.items() if own}
            found |= {name: {} for name in due}
            due = {name: one for name, one in due.items() if all(best.get(at) in own for at, own in one.needs.items())}
            questions = [one.scorer.against(priors[name]) for name, one in due.items()]
            for place, one in enumerate(due.values()):
                earlier = (
                    token for name in one.asked.needs if name in best for token in self.questions[name].said[best[name]]
                )
                questions[place] = questions[place]._replace(lead=(*earlier, *questions[place].lead))
            for (name, one), ranking in zip(due.items(), (yield from rank(scorer, questions)), strict=True):
                found[name] = dict(zip(one.said, shares(one.scorer.logits(ranking, self.state)), strict=True))
        canvas.end()
        return {name: one.asked.answer(found[name]) if found[name] else None for name, one in self.questions.items()}


class Questionnaire(NullIsDefault):
    """The body of `POST /v1/systemone`. What would change an answer and is not supported is refused by name."""

    model_config = ConfigDict(frozen=True, extra="ignore")

    state: Content = Field(min_length=1)
    questions: dict[Id, AskedQuestion] = Field(min_length=1, max_length=MAX_QUESTIONS)
    instructions: Content = Field(default="", description="Context for all the questions.")
    ask: tuple[str, ...] | None = Field(default=None, min_length=1, description="Only these, and those that they need.")
    cache_salt: str = Field(default="", max_length=MAX_SALT_LENGTH)

    @model_validator(mode="before")
    @classmethod
    def _is_supported(cls, given: object) -> object:
        neutral = {"think": 0, "steps": 1, "sequential": False, "chunk_prompt": "own", "images": [], "assets": {}}
        for name, value in neutral.items() if isinstance(given, dict) else ():
            if given.get(name) not in (None, value):  # type: ignore[attr-defined]
                raise RequestError(name, f"{name} is not supported, and would change the answers: leave it out")
        return given

    def plan(self, planner: Planner) -> Plan[Answers]:
        """Raises `RequestError`."""
        with blaming("state"):
            return planner.plan(Request(prompt=self.state, cache_salt=self.cache_salt), lay_out=self._lay_out)

    def answers(self, found: Answers) -> Answers:
        return {name: found[name] for name in self.questions if name in found}

    def _lay_out(self, planning: Planning) -> Layout[Answers]:
        planning.need_grammars("questions")
        words, names = planning.config.wording, self._in_turn()
        if (count := sum(len(self.questions[name].described) for name in names)) > MAX_LABELS:
            raise RequestError(
                "questions", f"The questions have {count} alternatives in all; the limit is {MAX_LABELS}."
            )
        planned = {name: self._planned(planning, name) for name in names}
        framing = wording.text_first(words, self.instructions)
        with blaming("instructions"):
            neutral = tuple(planning.prompt_ids(framing(text)) for text in words.neutral_texts)
        calibration = Calibration(neutral, tuple(one.scorer.question for one in planned.values()), planning.priors)
        lines = {name: max(map(len, one.said.values())) + max(one.scorer.lengths) for name, one in planned.items()}
        lengths = {name: sum(lines[own] for own in (name, *one.asked.needs)) for name, one in planned.items()}
        return Layout(
            task=Decide(planned, self.state, calibration=calibration),
            slots=(None,),
            stopping=StoppingCriteria(ids=planning.stop_ids),
            framing=framing(self.state),
            longest=max(lengths.values()),
            neutral_prompts=neutral,
            scored_tokens=sum(lengths[name] * len(one.scorer.lengths) for name, one in planned.items()),
        )

    def _in_turn(self) -> list[str]:
        """Those that are asked, each after those that it needs. The caller's order decides nothing."""
        needs, wanted = dict[str, Sequence[str]](), [("ask", name) for name in self.ask or self.questions]
        for path, name in wanted:
            if name not in self.questions:
                raise RequestError(path.partition(".")[0], f"{path}: There is no question {name[:80]!r}.")
            if name not in needs:
                needs[name] = self.questions[name].needs
                wanted += [(f"questions.{name}", other) for other in needs[name]]
        try:
            return [*TopologicalSorter(dict(sorted(needs.items()))).static_order()]
        except CycleError as cycle:
            raise RequestError(
                "questions", f"The questions depend on each other: {' -> '.join(cycle.args[1])}."
            ) from None

    def _planned(self, planning: Planning, name: str) -> Planned:
        def ids_of(text: str) -> Ids:
            return encode(planning.tokenizer, "questions", text, MAX_QUESTION_TOKENS)

        asked = self.questions[name]
        labels = in_order([DescribedLabel(name=one, description=said) for one, said in asked.described.items()])
        names = [label.name for label in labels]
        lead, spellings, closing = wording.answering(planning.config.wording.decision_answer, asked.text, names)
        if answers := wording.as_answers(names):
            lead, spellings, closing = wording.replying(planning.config.wording, asked.text, answers)
        quiz = wording.Quiz(wording.text_first(planning.config.wording, ""), (), spellings, closing, bool(answers))
        scorer = LabelScorer.of(planning, "questions", quiz, labels, lead=ids_of(lead))
        said = [scorer.question.lead + ids_of(f"{spelling}{closing.strip()}\n") for spelling in spellings]
        needs = {
            other: {*map(self.questions[other].alternative, given if isinstance(given, list) else [given])}
            for other, given in asked.ask_if.items()
        }
        for other in (other for other, own in needs.items() if None in own):
            known = ", ".join(self.questions[other].described)[:200]
            raise RequestError("questions", f"questions.{name}.ask_if: The answers of {other!r} are {known}.")
        return Planned(asked, scorer, dict(zip(names, said, strict=True)), needs)


def _best(found: Mapping[str, float]) -> str:
    return max(sorted(found), key=found.__getitem__)
