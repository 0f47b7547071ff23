"""The task of filling gaps that find their own length.

A gap is laid out with the most slots that it may take, and leaves unused those that it does not need.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from lfm2_diffusion.backends.passes import SampledToken, Traits
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.decoder import Decoder
from lfm2_diffusion.decoding.gap_edges import PlannedGap
from lfm2_diffusion.decoding.plan import Task
from lfm2_diffusion.decoding.scheme import Scheme
from lfm2_diffusion.errors import RequestError
from lfm2_diffusion.request import gaps
from lfm2_diffusion.request.checks import check_ids, encode, refuse
from lfm2_diffusion.request.gaps import Gap, Item, Opening
from lfm2_diffusion.request.prompt import Framing, Raw
from lfm2_diffusion.request.remask import with_surroundings, without_words
from lfm2_diffusion.tasks.layout import Layout, Planning, fixed_span
from lfm2_diffusion.text.detokenizer import StoppingCriteria

LATER_MASKS = 2  # stand for each later gap in `PlannedGap.after`


@dataclass(frozen=True)
class Infill(Task[None]):
    ends_with_answer = True

    gaps: tuple[PlannedGap, ...]  # they hold every open slot but the last

    def run(self, scheme: Scheme, canvas: Canvas, traits: Traits) -> Decoder:
        """The canvas's last slot is for the end, which does not come if a gap ran out of room."""
        if (yield from scheme.fill(canvas, self.gaps)):
            canvas.reveal(len(canvas.ids) - 1, SampledToken(canvas.params.special.eos_token_id, 0.0))
        else:
            canvas.leave_unused(len(canvas.ids) - 1)


def lay_out(planning: Planning, field: str, items: Sequence[Item]) -> Layout:
    """A canvas with gaps."""
    if planning.request.closed is False:
        raise RequestError("closed", f"A {field} with gaps is the whole answer, so closed cannot be false.")
    planning.need_grammars(field)
    check_ids(planning.config, field, (token for item in items if isinstance(item, Gap) for token in item.replaces))
    is_edit = any(isinstance(item, Gap) and item.replaces for item in items)
    items = with_surroundings(items, planning.tokenizer)
    shared = [without_words(item, planning.tokenizer) for item in items] if is_edit else []
    parts = gaps.parts_of(items, planning.tokenizer)
    if (count := sum(isinstance(part, Opening) for part in parts)) > gaps.MAX_GAPS:
        raise RequestError(field, f"The {field} has {count} gaps; the limit is {gaps.MAX_GAPS}.")
    slots, planned = _place(planning, field, parts)
    planning.refuse_over_max_tokens(field, len(slots) + 1)
    form = "".join(gaps.text_of(item, planning.tokenizer) for item in items)
    framing = Framing(
        form=form * planning.config.scheme.needs_form, default_message=planning.config.wording.fill_request
    )
    return replace(_layout(planning, slots, planned), framing=framing, closed=True, shared_canvas=shared)


def lay_out_middle(planning: Planning) -> Layout:
    """Fill-in-the-middle: one gap between a raw prompt and its suffix."""
    prompt = planning.prompt
    before = prompt.content if isinstance(prompt, Raw) and isinstance(prompt.content, str) else ""
    [grammar] = planning.compile([gaps.middle(before, prompt.suffix, planning.config.end_markers)])
    length = planning.length
    after = encode(planning.tokenizer, "suffix", prompt.suffix, planning.max_prompt_tokens)
    heals = bool(before) and not prompt.bidirectional_spans
    return _layout(planning, [None] * length, [PlannedGap(range(length), 1, grammar, after, heals, is_middle=True)])


def _place(
    planning: Planning, field: str, parts: list[int | str | Opening]
) -> tuple[list[int | None], list[PlannedGap]]:
    config, tokenizer = planning.config, planning.tokenizer
    slots: list[int | None] = []
    shown: list[int | None] = []  # the same text as the model first sees it
    openings = []
    for part in parts:
        if isinstance(part, Opening):
            planning.refuse_wide(field, len(slots) + part.max_tokens)
            shown += [None] * min(max(part.min_tokens, LATER_MASKS), part.max_tokens)
            openings.append((part, range(len(slots), len(slots) + part.max_tokens), len(shown)))
            slots += [None] * part.max_tokens
        else:
            ids = encode(tokenizer, field, part, config.max_canvas) if isinstance(part, str) else (part,)
            slots, shown = [*slots, *ids], [*shown, *ids]
        planning.refuse_wide(field, len(slots) + 1)

    # A closing that is text shares a token with what it follows, as ".\n" does.
    if isinstance(last := parts[-1], str) and (closing := tokenizer.decode(config.closing_ids)):
        shown[len(shown) - len(tokenizer.encode(last)) :] = tokenizer.encode(last + closing)
    else:
        shown += config.closing_ids
    grammars = planning.compile([opening.spec(field, config.end_markers) for opening, _, _ in openings])
    return slots, [
        PlannedGap(place, opening.min_tokens, grammar, tuple(shown[stop:]), opening.heals)
        for (opening, place, stop), grammar in zip(openings, grammars, strict=True)
    ]


def _layout(planning: Planning, slots: Sequence[int | None], planned: Sequence[PlannedGap]) -> Layout:
    refuse(planning.request, ("min_tokens", "ignore_eos", "continue_final_message"), "A gap finds its own end")
    stopping = StoppingCriteria(  # without the model's markers, which a gap's grammar rules out
        ids=planning.stop_ids,
        padding=planning.padding_ids,
        stops=tuple(filter(None, planning.request.stop)),
        fixed=fixed_span(slots),
        gaps=tuple(gap.slots for gap in planned),
    )
    return Layout(
        task=Infill(tuple(planned)),
        slots=(*slots, None),
        stopping=stopping,
        longest=len(slots),
        has_gaps=True,
        needs_diffusion=True,
    )
