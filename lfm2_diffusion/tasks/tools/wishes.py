"""Tools for a model that knows none. It says what the user wants, which is scored as a label is."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any, cast

from lfm2_diffusion.backends.passes import Traits
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.decoder import Passes
from lfm2_diffusion.decoding.distributions import log_sum
from lfm2_diffusion.decoding.params import DecodeParams
from lfm2_diffusion.decoding.plan import Handover, Plan, Task
from lfm2_diffusion.decoding.ranking import Ids, Listed, Question
from lfm2_diffusion.decoding.scheme import Scheme
from lfm2_diffusion.request.checks import cleaned
from lfm2_diffusion.request.prompt import Framing
from lfm2_diffusion.structured.spec import Form, GrammarSpec, written
from lfm2_diffusion.tasks.calibration import Calibration
from lfm2_diffusion.tasks.dispatch import lay_out_request
from lfm2_diffusion.tasks.extract.fields import Extracted, fields_like
from lfm2_diffusion.tasks.extract.request import Extraction
from lfm2_diffusion.tasks.layout import Layout, Planning
from lfm2_diffusion.tasks.planner import Planner
from lfm2_diffusion.tasks.tools import calls
from lfm2_diffusion.tasks.tools.calls import ChooseTool, Declared, PlanFor, Scores
from lfm2_diffusion.text.chat import Turn, calls_in

CALL_MARGIN = 0.5  # nats by which a tool must beat a plain answer: a needless call does more harm than a missed one
MAX_PURPOSE_WORDS, MAX_PURPOSE_CHARACTERS = 12, 128

_THEN = r"[,;.]? (?:and )?(?:then|after that|afterwards),? "
_STEP = rf"{_THEN}|,? and (?:also )?|[.?!;] +"  # between the things that a message asks for


@dataclass(frozen=True)
class ByWish(ChooseTool):
    wishes: Mapping[str, Sequence[Ids]]  # by tool, its name and its purpose
    plain: Sequence[Ids]
    arguments: Callable[[str], Plan[Any] | None]  # of a tool: the plan that finds which optional ones it has

    def scores(self, by_answer: Mapping[Ids, float]) -> Scores:
        """A wish stays the same once it is met, so that of a tool which has been called counts for a plain answer."""
        scores: Scores = {name: fmean(by_answer[ids] for ids in own) for name, own in self.wishes.items()}
        met = [score for name, score in scores.items() if name not in self.branches]
        return scores | {None: max([log_sum(by_answer[ids] for ids in self.plain) + CALL_MARGIN, *met])}

    def hand_over(self, tool: str | None, params: DecodeParams) -> Handover:
        if tool and (plan := self.arguments(tool)):
            return Handover(plan.task, plan.following(params))
        return calls.decided(tool, self.branches[tool], params)


@dataclass(frozen=True)
class ChooseArguments(Task[None]):
    """An optional argument is there if the user states it, which is decided as for a field."""

    tool: Declared
    extract: Task[Extracted]
    plan_call: Callable[[Declared], Plan[Any]]

    def run(self, scheme: Scheme, canvas: Canvas, traits: Traits) -> Passes[Handover]:
        values = cast(Extracted, (yield from self.extract.run(scheme, Canvas(canvas.params), traits)))["values"]
        schema = self.tool.parameters
        required = [
            *dict.fromkeys([*schema.get("required", ()), *(name for name in values if values[name] is not None)])
        ]
        kept = {name: own for name, own in schema["properties"].items() if name in required or name not in values}
        narrowed = schema | {"properties": kept, "required": required, "additionalProperties": False}
        return calls.decided(self.tool.name, self.plan_call(self.tool._replace(parameters=narrowed)), canvas.params)


def plan(
    plan_for: PlanFor, planner: Planner, tools: Sequence[Declared], turns: Sequence[Turn], may_answer: bool
) -> Plan[Any]:
    """Raises `RequestError`."""

    def plan_call(tool: Declared, spec: GrammarSpec | None = None) -> Plan[Any]:
        spared = calls.ONLY_FOR_ANSWERS if may_answer else ()
        return plan_for(partial(_lay_out_call, tool=tool, spec=spec or calls.spec_of([tool]), spared=spared))

    def arguments(name: str) -> Plan[Any] | None:
        """It is planned only for the tool that is chosen. Where the chat is too long for it, the grammar decides."""
        [tool] = (tool for tool in tools if tool.name == name)
        fields, said = fields_like(tool.parameters), "\n".join(turn[1] for turn in turns if turn[0] == "user")
        if any(field.name not in tool.parameters.get("required", ()) for field in fields):
            with suppress(ValueError):
                [reading] = Extraction(texts=(said,), fields=fields).plans(planner)
                return replace(cast(Plan[Any], reading), task=ChooseArguments(tool, reading.task, plan_call))
        return None

    spec = calls.spec_of(tools)
    asked = max((place for place, turn in enumerate(turns) if turn[0] == "user"), default=len(turns) - 1)
    called = [call["function"]["name"] for turn in turns[asked:] for call in calls_in(turn)]
    wanted = _still_wanted(turns[asked][1], len(called))
    branches: dict[str | None, Plan[Any]] = {None: plan_for(lay_out_request)} if may_answer else {}
    planned = {tool.name: plan_call(tool, spec) for tool in tools}
    left = [name for name in planned if name not in called and (wanted or not may_answer)]
    for name in left or (() if may_answer else planned):
        branches[name] = planned[name]
    choice = partial(_lay_out_choice, branches=branches, tools=tools, asked=asked, wanted=wanted, arguments=arguments)
    return calls.with_room_for(plan_for(choice), branches.values())


def _still_wanted(message: str, calls_made: int) -> str:
    """Each call meets one step of the message."""
    if not calls_made:
        return re.split(_THEN, message, maxsplit=1, flags=re.IGNORECASE)[0] or message
    steps = re.split(_STEP, message.strip(), maxsplit=calls_made, flags=re.IGNORECASE)
    return steps[-1][:1].upper() + steps[-1][1:] if len(steps) > calls_made else ""


def _lay_out_call(planning: Planning, tool: Declared, spec: GrammarSpec, spared: Collection[str]) -> Layout:
    form = Form(written("tools", tool.parameters), f"{tool.name} ", tool.description)
    shown = GrammarSpec("tools", forms=(form,), wish="Answer with a call of this form:\n")
    hint = shown.hint() if planning.request.show_schema else ""
    return calls.lay_out_call(planning, spec, Framing(hint=hint, prefill=tool.name, is_direct=True), spared)


def _lay_out_choice(
    planning: Planning,
    branches: Mapping[str | None, Plan[Any]],
    tools: Sequence[Declared],
    asked: int,
    wanted: str,
    arguments: Callable[[str], Plan[Any] | None],
) -> Layout:
    def encoded(wishes: Sequence[str]) -> tuple[Ids, ...]:
        return tuple(tuple(planning.tokenizer.encode(f" {cleaned('tools', wish)}")) for wish in wishes if wish)

    *earlier, (role, text) = [
        (one.role, one.content) for one in planning.encoder.messages(planning.request)[: asked + 1]
    ]
    wording = planning.config.wording
    real, *neutral = (
        Framing(turns=(*earlier, (role, one)), prefill=wording.wish, is_direct=True)
        for one in (wanted or text, *wording.neutral_texts)
    )
    wishes = {tool.name: encoded([_in_words(tool.name), _purpose(tool.description)]) for tool in tools}
    plain = encoded(wording.plain_wishes if None in branches else ())
    answers = tuple(dict.fromkeys(ids for group in (*wishes.values(), plain) for ids in group))
    question = Question(Listed(answers), closing=tuple(planning.tokenizer.encode(".")))
    calibration = Calibration(tuple(map(planning.prompt_ids, neutral)), (question,), planning.priors)
    task = ByWish(branches, question, wishes, plain, arguments, calibration=calibration if len(branches) > 1 else None)
    return calls.lay_out_choice(task, real)


def _in_words(name: str) -> str:
    return re.sub(r"[_.-]+|(?<=[a-z])(?=[A-Z])", " ", name).strip().lower() or name


def _purpose(description: str) -> str:
    """The start of its first sentence, as it would go on after "to"."""
    sentence = re.split(r"[.!?:;](?:\s|$)|\n", description.strip()[:MAX_PURPOSE_CHARACTERS], maxsplit=1)[0]
    words = " ".join(sentence.split()[:MAX_PURPOSE_WORDS])
    return words[:1].lower() + words[1:]
