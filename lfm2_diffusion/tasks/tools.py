"""A chat with tools. The model chooses one or none, and a plan that was made for that choice then takes over."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

from lfm2_diffusion.backends.passes import Traits
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.decoder import Passes
from lfm2_diffusion.decoding.distributions import log_complement, log_sum
from lfm2_diffusion.decoding.frame import Decision
from lfm2_diffusion.decoding.plan import Handover, Plan
from lfm2_diffusion.decoding.ranking import Ids, Listed, Question, rank
from lfm2_diffusion.decoding.scheme import Scheme
from lfm2_diffusion.request.checks import cleaned
from lfm2_diffusion.request.prompt import Framing, Offer
from lfm2_diffusion.structured.spec import Form, GrammarSpec, written
from lfm2_diffusion.tasks import generate
from lfm2_diffusion.tasks.calibration import Calibrated, Calibration, against, unpenalized
from lfm2_diffusion.tasks.dispatch import lay_out_request, refuse_rivals
from lfm2_diffusion.tasks.layout import LayOut, Layout, Planning
from lfm2_diffusion.text.chat import ChatTemplate, Turn
from lfm2_diffusion.text.detokenizer import StoppingCriteria

CALL_MARGIN = 0.5  # nats by which a tool must beat a plain answer: a needless call does more harm than a missed one
MAX_PURPOSE_WORDS, MAX_PURPOSE_CHARACTERS = 12, 128
ONLY_FOR_ANSWERS = ("stop", "stop_token_ids", "response_format", "structured_outputs")


class Declared(NamedTuple):
    name: str
    description: str
    parameters: dict[str, Any]


Scores = dict[str | None, float]  # by tool, with None for a plain answer


@dataclass(frozen=True)
class Wishes:
    """For a model that knows no tools. It says what the user wants, which is scored as a label is."""

    by_tool: Mapping[str, tuple[Ids, ...]]  # its name, and its purpose
    plain: tuple[Ids, ...]

    @property
    def answers(self) -> tuple[Ids, ...]:
        return tuple(dict.fromkeys(ids for group in (*self.by_tool.values(), self.plain) for ids in group))

    def scores(self, gains: Mapping[Ids, float]) -> Scores:
        scores: Scores = {name: fmean(gains[ids] for ids in group) for name, group in self.by_tool.items()}
        return scores | {None: log_sum(gains[ids] for ids in self.plain) + CALL_MARGIN}


@dataclass(frozen=True)
class Openings:
    """For a model whose template takes tools. It calls one if it is more likely than not to begin a call."""

    by_tool: Mapping[str, Ids]

    @property
    def answers(self) -> tuple[Ids, ...]:
        return tuple(self.by_tool.values())

    def scores(self, logprobs: Mapping[Ids, float]) -> Scores:
        calling = min(log_sum(logprobs.values()), 0.0)
        scores: Scores = {name: logprobs[ids] for name, ids in self.by_tool.items()}
        return scores | {None: max(logprobs.values()) + log_complement(calling) - calling}


@dataclass(frozen=True)
class ChooseTool(Calibrated[None]):
    branches: Mapping[str | None, Plan]
    options: Wishes | Openings | None = None  # a lone branch needs none

    def run(self, scheme: Scheme, canvas: Canvas, traits: Traits) -> Passes[Handover]:
        scores: Scores = {}
        if self.options:
            question = Question(Listed(answers := self.options.answers))
            if self.calibration:
                [priors] = yield from self.calibration.priors(scheme, canvas.params)
                question = against(self.calibration.questions[0], priors)
            [ranking] = yield from rank(scheme.scorer(unpenalized(canvas.params)), [question])
            scores = self.options.scores(
                {ids: node.score for ids, node in zip(answers, ranking.by_path(), strict=True)}
            )
        tool = max(self.branches, key=lambda one: scores.get(one, 0.0))
        plan = self.branches[tool].with_seed(canvas.params.sampling.seed).with_salt(canvas.params.prompt.cache_salt)
        task = generate.Generate(plan.task.grammar.past(_lead(tool))) if tool and plan.task.grammar else plan.task
        return Handover(task, plan, Decision(tool, len(plan.prompt.ids)))


def plan_tools(
    plan_for: Callable[[LayOut], Plan],
    tools: Sequence[Declared],
    turns: Sequence[Turn],
    template: ChatTemplate,
    may_answer: bool,
) -> Plan:
    """The order of the tools has no bearing. Raises `RequestError`."""
    tools = sorted(tools, key=lambda tool: tool.name)
    forms = (Form(written("tools", tool.parameters), f"{_lead(tool.name)} ") for tool in tools)
    spec = GrammarSpec("tools", forms=tuple(forms))
    offer = (
        Offer([{"type": "function", "function": tool._asdict()} for tool in tools]) if template.takes_tools else None
    )
    call = partial(_lay_out_call, spec=spec, offer=offer, spared=ONLY_FOR_ANSWERS if may_answer else ())
    branches: dict[str | None, Plan] = {None: plan_for(lay_out_request)} if may_answer else {}
    calls = {tool.name: plan_for(partial(call, tool=tool)) for tool in tools}

    asked = max((place for place, turn in enumerate(turns) if turn[0] == "user"), default=len(turns) - 1)
    wanted = tools if offer else _still_wanted(tools, turns[asked:], may_answer)
    branches |= {tool.name: calls[tool.name] for tool in wanted}
    if len(branches) == 1:
        return replace(*branches.values(), task=ChooseTool(branches))
    if offer:
        choosing = plan_for(partial(_lay_out_openings, branches=branches, offer=offer))
    else:
        choosing = plan_for(partial(_lay_out_wishes, branches=branches, tools=wanted, asked=asked))
    plans = [choosing, *branches.values()]
    widest = max((plan.canvas for plan in plans), key=len)
    positions = max(plan.positions for plan in plans)
    room = positions - max(plan.positions - plan.room for plan in plans)
    return replace(choosing, canvas=(None,) * len(widest), positions=positions, room=room)


def _still_wanted(tools: Sequence[Declared], since: Sequence[Turn], may_answer: bool) -> Sequence[Declared]:
    """A wish stays the same once it is met, so it would bring the same call again and again."""
    called = {call.name for _, _, *calls in since for call in calls}
    return [] if called and may_answer else [tool for tool in tools if tool.name not in called] or tools


def _lead(name: str) -> str:
    """All the tools share one grammar and its limits, in which this begins a tool's part."""
    return f"{name}:"


def _lay_out_call(
    planning: Planning, tool: Declared, spec: GrammarSpec, offer: Offer | None, spared: Sequence[str]
) -> Layout:
    """The prompt ends in the tool's name, so the answer is its arguments."""
    refuse_rivals(planning, spec, spared)
    form = Form(written("tools", tool.parameters), f"{tool.name} ", tool.description)
    shown = GrammarSpec("tools", forms=(form,), wish="Answer with a call of this form:\n")
    layout = generate.lay_out_grammar(planning, spec, shown)
    told = layout.framing._replace(prefill=tool.name, is_direct=True)
    return replace(
        layout,
        framing=Framing(offer=offer._replace(called=tool.name)) if offer else told,
        stopping=StoppingCriteria(ids=frozenset(planning.config.eos_token_ids), trim="spaces"),
    )


def _lay_out_wishes(
    planning: Planning, branches: Mapping[str | None, Plan], tools: Sequence[Declared], asked: int
) -> Layout:
    def encoded(wishes: Sequence[str]) -> tuple[Ids, ...]:
        return tuple(tuple(planning.tokenizer.encode(f" {cleaned('tools', wish)}")) for wish in wishes if wish)

    *earlier, (role, text) = [
        (one.role, one.content) for one in planning.encoder.messages(planning.request)[: asked + 1]
    ]
    wording = planning.config.wording
    real, *neutral = (
        Framing(turns=(*earlier, (role, one)), prefill=wording.wish, is_direct=True)
        for one in (text, *wording.neutral_texts)
    )
    wishes = Wishes(
        {tool.name: encoded([_in_words(tool.name), _purpose(tool.description)]) for tool in tools},
        encoded(wording.plain_wishes if None in branches else ()),
    )
    question = Question(Listed(wishes.answers), closing=tuple(planning.tokenizer.encode(".")))
    calibration = Calibration(tuple(map(planning.prompt_ids, neutral)), (question,), planning.priors)
    layout = _choosing(ChooseTool(branches, wishes, calibration=calibration), wishes.answers, real)
    return replace(layout, neutral_prompts=calibration.prompts)


def _lay_out_openings(planning: Planning, branches: Mapping[str | None, Plan], offer: Offer) -> Layout:
    """The prompt ends where calls and a plain answer part."""
    calls = {name: plan.prompt.ids for name, plan in branches.items() if name}
    prompts = [planning.prompt_ids(Framing(offer=offer)), *calls.values()]
    shortest = min(len(prompts[0]), *(len(ids) - 1 for ids in calls.values()))
    shared = next((place for place in range(shortest) if len({ids[place] for ids in prompts}) > 1), shortest)
    openings = Openings({name: ids[shared:] for name, ids in calls.items()})
    return _choosing(ChooseTool(branches, openings), openings.answers, Framing(offer=offer._replace(tokens=shared)))


def _choosing(task: ChooseTool, answers: Sequence[Ids], framing: Framing) -> Layout:
    return Layout(
        task=task,
        slots=(None,),
        stopping=StoppingCriteria(),
        framing=framing,
        longest=max(map(len, answers)),
        scored_tokens=sum(map(len, answers)),
    )


def _in_words(name: str) -> str:
    return re.sub(r"[_.-]+|(?<=[a-z])(?=[A-Z])", " ", name).strip().lower() or name


def _purpose(description: str) -> str:
    """The start of its first sentence, as it would go on after "to"."""
    sentence = re.split(r"[.!?:;](?:\s|$)|\n", description.strip()[:MAX_PURPOSE_CHARACTERS], maxsplit=1)[0]
    words = " ".join(sentence.split()[:MAX_PURPOSE_WORDS])
    return words[:1].lower() + words[1:]
