"""What both ways to choose a tool share: the choice, and the grammar of a call's arguments."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from lfm2_diffusion.backends.passes import Traits
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.decoder import Passes
from lfm2_diffusion.decoding.frame import Decision
from lfm2_diffusion.decoding.params import DecodeParams
from lfm2_diffusion.decoding.plan import Handover, Plan
from lfm2_diffusion.decoding.ranking import Ids, Listed, Question, rank
from lfm2_diffusion.decoding.scheme import Scheme
from lfm2_diffusion.request.prompt import Framing
from lfm2_diffusion.structured.spec import Form, GrammarSpec, written
from lfm2_diffusion.tasks import generate
from lfm2_diffusion.tasks.calibration import Calibrated, against, unpenalized
from lfm2_diffusion.tasks.dispatch import refuse_rivals
from lfm2_diffusion.tasks.layout import LayOut, Layout, Planning
from lfm2_diffusion.text.detokenizer import StoppingCriteria

ONLY_FOR_ANSWERS = ("stop", "stop_token_ids", "response_format", "structured_outputs")

PlanFor = Callable[[LayOut[Any]], Plan[Any]]  # of the request and its chat
Scores = dict[str | None, float]  # by tool, with None for a plain answer


class Declared(NamedTuple):
    name: str
    description: str
    parameters: dict[str, Any]


@dataclass(frozen=True)
class ChooseTool(Calibrated[None]):
    branches: Mapping[str | None, Plan[Any]]  # by name, so that the caller's order breaks no tie
    question: Question

    @abstractmethod
    def scores(self, by_answer: Mapping[Ids, float]) -> Scores: ...

    @abstractmethod
    def hand_over(self, tool: str | None, params: DecodeParams) -> Handover: ...

    def series(self, params: DecodeParams) -> None:
        """None, as each chat may have a next turn."""

    def run(self, scheme: Scheme, canvas: Canvas, traits: Traits) -> Passes[Handover]:
        scores, question = Scores(), self.question
        if len(self.branches) > 1:
            if self.calibration:
                [priors] = yield from self.calibration.priors(scheme, canvas.params)
                question = against(question, priors)
            [ranking] = yield from rank(scheme.scorer(unpenalized(canvas.params)), [question])
            assert isinstance(question.answers, Listed)
            scores = self.scores(
                dict(zip(question.answers.answers, (node.score for node in ranking.by_path()), strict=True))
            )
        return self.hand_over(max(self.branches, key=lambda one: scores.get(one, 0.0)), canvas.params)


def decided(tool: str | None, plan: Plan[Any], params: DecodeParams, thought_tokens: int = 0) -> Handover:
    task = generate.Generate(plan.task.grammar.past(_lead(tool))) if tool and plan.task.grammar else plan.task
    return Handover(task, plan.following(params), Decision(tool, len(plan.prompt.ids) - thought_tokens, thought_tokens))


def spec_of(tools: Sequence[Declared], closing: str = "") -> GrammarSpec:
    """All the tools share one grammar and its limits."""
    forms = (Form(written("tools", tool.parameters), f"{_lead(tool.name)} ", closing=closing) for tool in tools)
    return GrammarSpec("tools", forms=tuple(forms))


def lay_out_call(planning: Planning, spec: GrammarSpec, framing: Framing, spared: Collection[str]) -> Layout[None]:
    """The prompt ends in the tool's name, so the answer is its arguments."""
    refuse_rivals(planning, spec, spared)
    ends = frozenset(planning.config.eos_token_ids)
    stopping = StoppingCriteria(ids=ends, trim="spaces", closing=spec.forms[0].closing)
    return replace(generate.under_grammar(planning, spec), framing=framing, stopping=stopping)


def lay_out_choice(task: ChooseTool, framing: Framing) -> Layout[None]:
    listed = task.question.answers
    assert isinstance(listed, Listed)
    return Layout(
        task=task,
        slots=(None,),
        stopping=StoppingCriteria(),
        framing=framing,
        longest=max(map(len, listed.answers)),
        neutral_prompts=task.calibration.prompts if task.calibration else (),
        scored_tokens=sum(map(len, listed.answers)),
    )


def with_room_for(first: Plan[Any], later: Collection[Plan[Any]]) -> Plan[Any]:
    """Its KV cache serves whichever of them takes over."""
    plans = [first, *later]
    positions = max(plan.positions for plan in plans)
    room = positions - max(plan.positions - plan.room for plan in plans)
    return replace(first, canvas=(None,) * max(len(plan.canvas) for plan in plans), positions=positions, room=room)


def _lead(name: str) -> str:
    """It begins a tool's part of the grammar."""
    return f"{name}:"
