"""The task of writing text: freely, around fixed text, or under a grammar."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from lfm2_diffusion.backends.passes import Traits
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.decoder import Decoder
from lfm2_diffusion.decoding.plan import Task
from lfm2_diffusion.decoding.scheme import Scheme
from lfm2_diffusion.request.checks import encode
from lfm2_diffusion.request.noise import noised
from lfm2_diffusion.request.prompt import Chat, Framing, Raw
from lfm2_diffusion.structured.grammar import Grammar
from lfm2_diffusion.structured.spec import GrammarSpec
from lfm2_diffusion.tasks.layout import Layout, Planning, fixed_span
from lfm2_diffusion.text.detokenizer import StoppingCriteria, Trim

# A middle of a fixed length ends where the model starts to write this much of the suffix itself.
SUFFIX_STOP_CHARACTERS = 24


@dataclass(frozen=True)
class Generate(Task[None]):
    ends_with_answer = True

    grammar: Grammar | None = None

    def run(self, scheme: Scheme, canvas: Canvas, traits: Traits) -> Decoder:
        return scheme.generate(canvas, traits)


def lay_out(planning: Planning, field: str, items: Sequence[int | str | None]) -> Layout:
    """`items` begin the canvas: token ids, text, and None for a mask."""
    request, given = planning.request, list[int | None]()
    for item in items:
        given += (
            encode(planning.tokenizer, field, item, planning.config.max_canvas) if isinstance(item, str) else [item]
        )
        planning.refuse_wide(field, len(given))
    planning.refuse_over_max_tokens(field, len(given))
    length = request.max_tokens or len(given) or planning.length
    slots = (*given, *[None] * (length - len(given)))

    fixed, ends_in_text = fixed_span(slots), slots[-1] is not None
    is_whole = ends_in_text or bool(fixed and not request.max_tokens)
    closed = is_whole if request.closed is None or request.template is not None else request.closed
    original = slots if request.noise and fixed else ()
    slots = noised(slots, request.noise, request.seed or 0) if original else slots
    ends = stopping(planning, slots)
    return Layout(
        task=Generate(),
        slots=slots,
        stopping=replace(ends, min_tokens=len(slots), is_whole=True, trim="none") if original else ends,
        framing=Framing(default_message=planning.config.wording.fill_request * bool(original)),
        original=original,
        closed=closed,
        elastic=planning.wants_room and not given,
        may_loop=not closed,
        needs_diffusion=bool(fixed or planning.prompt.suffix),
        # Frame 0 tells every length, so a canvas that was closed for want of one must say so.
        settings={"closed": closed} if closed != ends_in_text else {},
    )


def lay_out_grammar(planning: Planning, spec: GrammarSpec) -> Layout:
    layout, is_shown = under_grammar(planning, spec), planning.request.show_schema and isinstance(planning.prompt, Chat)
    return replace(layout, framing=Framing(hint=spec.hint() if is_shown else ""))


def under_grammar(planning: Planning, spec: GrammarSpec) -> Layout[None]:
    request, config = planning.request, planning.config
    [grammar] = planning.compile([spec])
    return Layout(
        task=Generate(grammar),
        slots=(None,) * (request.max_tokens or config.open_ended_tokens),
        stopping=StoppingCriteria(ids=planning.stop_ids),  # nothing may cut or trim it
        elastic=not request.max_tokens,
        may_loop=True,
        tolerance=1.0 if config.tolerance else None,  # a value must not be merely plausible
    )


def stopping(planning: Planning, slots: Sequence[int | None]) -> StoppingCriteria:
    request, config, suffix, fixed = planning.request, planning.config, planning.prompt.suffix, fixed_span(slots)
    trim: Trim = "end" if request.continue_final_message else "tidy" if config.tidy and not fixed else "spaces"
    stops = (*request.stop, suffix[:SUFFIX_STOP_CHARACTERS] if suffix.strip() else "")
    return StoppingCriteria(
        ids=planning.stop_ids,
        padding=planning.padding_ids,
        min_tokens=request.min_tokens,
        markers=() if request.ignore_eos else config.end_markers,
        stops=tuple(filter(None, stops)),
        trim="none" if isinstance(planning.prompt, Raw) else trim,
        fixed=fixed,
        gaps=_open_runs(slots) if fixed else (),
    )


def _open_runs(slots: Sequence[int | None]) -> tuple[range, ...]:
    runs = (list(run) for is_open, run in groupby(range(len(slots)), lambda at: slots[at] is None) if is_open)
    return tuple(range(run[0], run[-1] + 1) for run in runs)
