"""Which task a request's own fields ask for. A route with a task of its own hands that to the planner instead."""

from collections.abc import Collection
from dataclasses import replace

from lfm2_diffusion.errors import RequestError
from lfm2_diffusion.request import gaps
from lfm2_diffusion.request.checks import check_ids, cleaned, refuse_huge
from lfm2_diffusion.request.gaps import Gap, Item
from lfm2_diffusion.structured.spec import GrammarSpec
from lfm2_diffusion.tasks import choice, generate, infill
from lfm2_diffusion.tasks.layout import Layout, Planning

# None of these can be honoured beside structured output.
RIVALS = ("canvas", "template", "stop", "min_tokens", "ignore_eos", "continue_final_message", "closed")


def lay_out_request(planning: Planning) -> Layout:
    request = planning.request
    if specs := request.grammar_specs():
        return lay_out_structured(planning, specs[0])
    if planning.prompt.suffix and planning.config.scheme.shapes and not (request.canvas or request.template):
        return infill.lay_out_middle(planning)
    return lay_out_canvas(planning)


def lay_out_structured(planning: Planning, spec: GrammarSpec, guide: choice.Guide | None = None) -> Layout:
    refuse_rivals(planning, spec)
    return choice.lay_out(planning, spec, guide) if spec.labels else _direct(generate.lay_out_grammar(planning, spec))


def refuse_rivals(planning: Planning, spec: GrammarSpec, spared: Collection[str] = ()) -> None:
    given = {name: getattr(planning.request, name) for name in RIVALS}
    given |= {"suffix": planning.prompt.suffix, "stop_token_ids": planning.stop_token_ids}
    rivals = [other.field for other in planning.request.grammar_specs() if other != spec]
    for rival in rivals + [name for name, value in given.items() if value]:
        if rival not in spared:
            raise RequestError(rival, f"Give {spec.field} or {rival}, not both.")
    planning.need_grammars(spec.field)


def lay_out_canvas(planning: Planning) -> Layout:
    field, items = _canvas_items(planning)
    plain = [item for item in items if not isinstance(item, Gap)]
    layout = generate.lay_out(planning, field, plain) if plain == items else infill.lay_out(planning, field, items)
    # Ids are an earlier answer of the model's, with its thought.
    is_callers = any(isinstance(item, str | Gap) for item in items) and not any(isinstance(item, int) for item in items)
    return _direct(layout) if is_callers else layout


def _direct(layout: Layout) -> Layout:
    return replace(layout, framing=layout.framing._replace(is_direct=True))


def _canvas_items(planning: Planning) -> tuple[str, list[Item]]:
    """The field that gives the canvas, and its items in a clean form."""
    request, config = planning.request, planning.config
    if request.template is None:
        items = [None if item == config.blank_id else item for item in request.canvas or () if item != ""]
        refuse_huge("canvas", sum(len(item) for item in items if isinstance(item, str)), config.max_canvas)
        check_ids(config, "canvas", [item for item in items if isinstance(item, int)])
        return "canvas", [cleaned("canvas", item) if isinstance(item, str) else item for item in items]
    if request.canvas is not None:
        raise RequestError("template", "Give canvas or template, not both.")
    if gaps.BLANK not in request.template:
        raise RequestError("template", f"The template has no gap: write {gaps.BLANK} for one.")
    refuse_huge("template", len(request.template), config.max_canvas)
    return "template", [*gaps.split_template(cleaned("template", request.template))]
