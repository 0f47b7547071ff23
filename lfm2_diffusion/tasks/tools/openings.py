"""Tools for a model whose template takes them. It may think first, and calls if it is likely to begin a call."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

from lfm2_diffusion.backends.passes import Traits
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.decoder import Passes
from lfm2_diffusion.decoding.distributions import log_complement, log_sum
from lfm2_diffusion.decoding.params import DecodeParams
from lfm2_diffusion.decoding.plan import Handover, Plan, Task
from lfm2_diffusion.decoding.ranking import Ids, Listed, Question
from lfm2_diffusion.decoding.scheme import Scheme
from lfm2_diffusion.request.prompt import Framing
from lfm2_diffusion.tasks import generate
from lfm2_diffusion.tasks.dispatch import lay_out_request
from lfm2_diffusion.tasks.layout import Layout, Planning
from lfm2_diffusion.tasks.tools import calls
from lfm2_diffusion.tasks.tools.calls import ChooseTool, Declared, PlanFor, Scores
from lfm2_diffusion.text.chat import CallForm
from lfm2_diffusion.text.detokenizer import Thought

PYTHON_TAG = "<|python_tag|>"  # Llama begins most calls with it, though its template does not


@dataclass(frozen=True)
class ByOpening(ChooseTool):
    openings: Mapping[str, Sequence[Ids]]  # by tool, the ways to begin its call
    thought: Ids = ()  # that the model has written, without its end

    def scores(self, by_answer: Mapping[Ids, float]) -> Scores:
        scores: Scores = {name: log_sum(by_answer[ids] for ids in own) for name, own in self.openings.items()}
        calling = min(log_sum(scores.values()), 0.0)
        return scores | {None: max(scores.values()) + log_complement(calling) - calling}

    def hand_over(self, tool: str | None, params: DecodeParams) -> Handover:
        return calls.decided(tool, self.branches[tool], params, len(self.thought))


@dataclass(frozen=True)
class Think(Task[None]):
    """Writes a thought, which then takes the place of the empty one in the prompts of another plan."""

    then: Plan[Any]

    def run(self, scheme: Scheme, canvas: Canvas, traits: Traits) -> Passes[Handover | None]:
        decoder = scheme.generate(canvas, traits)
        with suppress(StopIteration):
            pass_ = next(decoder)
            while _thought_in(canvas) is None:
                pass_ = decoder.send((yield pass_))
        if (thought := _thought_in(canvas)) is None:
            return None
        task, tags = self.then.task, canvas.params.stopping.thought
        assert tags and isinstance(task, ByOpening)
        branches = {name: _with_thought(plan, tags, thought) for name, plan in task.branches.items()}
        then = _with_thought(self.then, tags, thought).following(canvas.params)
        return Handover(replace(task, branches=branches, thought=thought), then)


def plan(plan_for: PlanFor, tools: Sequence[Declared], form: CallForm, may_answer: bool, thinks: bool) -> Plan[Any]:
    """Raises `RequestError`."""
    spared = calls.ONLY_FOR_ANSWERS if may_answer else ()
    call = partial(calls.lay_out_call, spec=calls.spec_of(tools, form.closing), spared=spared)
    branches: dict[str | None, Plan[Any]] = {None: plan_for(partial(_lay_out_answer, form=form))} if may_answer else {}
    for tool in tools:
        branches[tool.name] = plan_for(partial(call, framing=Framing(opening=form.opening(tool.name), is_direct=True)))
    choosing = calls.with_room_for(plan_for(partial(_lay_out_choice, branches=branches)), branches.values())
    if not thinks:
        return choosing
    thinking = plan_for(lambda planning: replace(generate.lay_out(planning, "canvas", ()), task=Think(choosing)))
    return replace(calls.with_room_for(thinking, [choosing]), canvas=thinking.canvas)


def _thought_in(canvas: Canvas) -> Ids | None:
    """Without its tags. It is None while it has not ended, and empty if the model does not begin one."""
    tags, ends = canvas.params.stopping.thought, canvas.params.stopping.ids
    settled = cast(list[int], canvas.ids[: canvas.first_mask()])
    assert tags
    if settled and not (tags.is_open or settled[0] == tags.start_id):
        return ()
    end = next((slot for slot, token in enumerate(settled) if token == tags.end_id or token in ends), None)
    return None if end is None else tuple(token for token in settled[:end] if token != tags.start_id)


def _with_thought(plan: Plan[Any], tags: Thought, thought: Ids) -> Plan[Any]:
    """In place of the prompt's last one, which is empty. The answer gets as many slots fewer."""
    if not thought:
        return plan
    start, end = (len(plan.prompt.ids) - 1 - plan.prompt.ids[::-1].index(tag) for tag in tags[:2])
    ids = (*plan.prompt.ids[: end if tags.is_open else start + 1], *thought, *plan.prompt.ids[end:])
    canvas = plan.canvas[: max(len(plan.canvas) - len(thought), 1)]
    return replace(plan, prompt=replace(plan.prompt, ids=ids), canvas=canvas, positions=plan.positions + len(thought))


def _lay_out_answer(planning: Planning, form: CallForm) -> Layout:
    """It has been chosen over a call, so it cannot begin as one, and ends where one would begin."""
    layout, controls = lay_out_request(planning), planning.tokenizer.control_ids
    tags = {controls[tag] for tag in controls if tag == PYTHON_TAG or form.start.startswith(tag)}
    stopping = replace(layout.stopping, ids=layout.stopping.ids | tags, min_tokens=max(layout.stopping.min_tokens, 1))
    return replace(layout, stopping=stopping, framing=layout.framing._replace(is_direct=True))


def _lay_out_choice(planning: Planning, branches: Mapping[str | None, Plan[Any]]) -> Layout:
    length, tag = (
        len(planning.prompt_ids(framing := Framing(is_direct=True))),
        planning.tokenizer.control_ids.get(PYTHON_TAG),
    )
    own = {name: plan.prompt.ids[length:] for name, plan in branches.items() if name}
    openings = {name: [ids] if tag is None or tag == ids[0] else [ids, (tag, *ids)] for name, ids in own.items()}
    question = Question(Listed(tuple(ids for ways in openings.values() for ids in ways)))
    return calls.lay_out_choice(ByOpening(branches, question, openings), framing)
