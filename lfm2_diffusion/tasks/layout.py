"""From a request's canvas, template, suffix, read or shape to the slots that a decoder starts from."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby

from lfm2_diffusion.decoding.plan import Label, PlannedGap
from lfm2_diffusion.errors import RequestError
from lfm2_diffusion.models.config import ModelConfig
from lfm2_diffusion.structured.compiler import compile_all
from lfm2_diffusion.structured.grammar import Grammar
from lfm2_diffusion.structured.spec import GrammarSpec
from lfm2_diffusion.structured.vocabulary import Vocabulary
from lfm2_diffusion.tasks import gaps
from lfm2_diffusion.tasks.checks import check_ids, cleaned, encode, refuse_huge
from lfm2_diffusion.tasks.gaps import Gap, Item, Opening
from lfm2_diffusion.tasks.request import Extras, Read, Request
from lfm2_diffusion.text.tokenizer import Tokenizer

LABEL_PREFILL = "In a word, it is"  # in a chat, labels are scored as the end of this sentence
LATER_MASKS = 2  # stand for a gap whose turn has not come


@dataclass(frozen=True)
class Layout:
    slots: tuple[int | None, ...]
    closed: bool = False  # it is a whole answer, and the model is shown so
    elastic: bool = False  # its length is only room, which yields to a long prompt
    grammar: Grammar | None = None
    labels: tuple[Label, ...] = ()
    gaps: tuple[PlannedGap, ...] = ()

    # What the model is told: before and after the last message, and as the start of its answer.
    hint: str = ""
    form: str = ""
    prefill: str = ""

    @property
    def fixed(self) -> range:
        """From the first fixed slot to the last."""
        slots = [slot for slot, token in enumerate(self.slots) if token is not None]
        return range(slots[0], slots[-1] + 1) if slots else range(0)

    @property
    def open_runs(self) -> tuple[range, ...]:
        """The gaps, or else the runs of masks between fixed text."""
        if self.gaps or not self.fixed:
            return tuple(gap.slots for gap in self.gaps)
        runs = (
            list(run) for is_mask, run in groupby(range(len(self.slots)), lambda at: self.slots[at] is None) if is_mask
        )
        return tuple(range(run[0], run[-1] + 1) for run in runs)


@dataclass(frozen=True)
class Layouts:
    """Its methods raise `RequestError`."""

    config: ModelConfig
    tokenizer: Tokenizer
    max_prompt_tokens: int

    def of(self, request: Request, extras: Extras) -> Layout:
        specs = [one for one in (extras.spec, request.response_format.spec(), request.structured_outputs.spec()) if one]
        if specs:
            given: dict[str, object] = {
                "canvas": request.canvas,
                "template": request.template,
                "suffix": extras.suffix,
                "read": extras.read,
            }
            given |= {"stop": request.stop, "stop_token_ids": extras.stop_token_ids}
            given |= {"min_tokens": request.min_tokens, "ignore_eos": request.ignore_eos}
            given |= {"continue_final_message": request.continue_final_message, "closed": request.closed}
            if rivals := [one.field for one in specs[1:]] + [name for name, value in given.items() if value]:
                raise RequestError(rivals[0], f"Give {specs[0].field} or {rivals[0]}, not both.")
        if (read := extras.read) and (read.read_only or read.canvas is not None or read.length):
            return self._read(read, request.max_tokens)
        if (request.max_tokens or 0) > (limit := self.config.max_canvas):
            raise RequestError("max_tokens", f"max_tokens is {request.max_tokens}; the limit is {limit}.")
        if specs:
            return self._structured(specs[0], request, extras)
        if extras.suffix and self.config.scheme.takes_shapes and not (read or request.canvas or request.template):
            return self._middle(request, extras)
        if request.template is None:
            layout = self._canvas("canvas", request.canvas or (), request, extras)
            return layout if request.closed is None else replace(layout, closed=request.closed)
        if request.canvas is not None:
            raise RequestError("template", "Give canvas or template, not both.")
        if gaps.BLANK not in request.template:
            raise RequestError("template", f"The template has no gap: write {gaps.BLANK} for one.")
        refuse_huge("template", len(request.template), limit)
        items = tuple(gaps.split_template(cleaned("template", request.template)))
        return self._canvas("template", items, request, extras)

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        """Made for the first grammar, so that a server without any pays nothing."""
        config = self.config
        closing = next((token for token in config.closing_ids if token not in config.eos_token_ids), None)
        return Vocabulary(self.tokenizer, config.vocab_size, config.eos_token_ids, config.suppress_tokens, closing)

    def _grammars(self, specs: list[GrammarSpec], extras: Extras) -> list[Grammar]:
        return compile_all(specs, extras.grammars, self._vocabulary, self.config.max_canvas)

    def _structured(self, spec: GrammarSpec, request: Request, extras: Extras) -> Layout:
        self._needs_masks(spec.field)
        is_chat = extras.raw_prompt is None
        if not spec.labels:
            slots = (None,) * (request.max_tokens or self.config.open_ended_tokens)
            [grammar] = self._grammars([spec], extras)
            hint = spec.hint() if request.show_schema and is_chat else ""
            return Layout(slots, elastic=not request.max_tokens, grammar=grammar, hint=hint)
        labels = []
        for text in sorted(spec.labels):
            ids = encode(self.tokenizer, spec.field, text, self.config.max_canvas - 1)
            # With what ends it, so that a label which begins another gains nothing.
            labels.append(
                Label(
                    text,
                    ids,
                    tuple(self.tokenizer.encode(f" {text}.")) if is_chat else ids + self.config.closing_ids[:1],
                )
            )
        length = request.max_tokens or max(len(label.ids) for label in labels) + 1
        return Layout((None,) * length, labels=tuple(labels), prefill=LABEL_PREFILL if is_chat else "")

    def _middle(self, request: Request, extras: Extras) -> Layout:
        prompt = extras.raw_prompt or ""
        before = prompt if isinstance(prompt, str) else ""
        spec = gaps.middle(before, extras.suffix or "", self.config.end_markers)
        [grammar] = self._grammars([spec], extras)
        length = request.max_tokens or self.config.max_tokens
        after = encode(self.tokenizer, "suffix", extras.suffix or "", self.max_prompt_tokens)
        return Layout((None,) * (length + 1), gaps=(PlannedGap(range(length), 1, grammar, after),))

    def _canvas(self, field: str, items: tuple[Item, ...], request: Request, extras: Extras) -> Layout:
        limit, max_tokens = self.config.max_canvas, request.max_tokens
        refuse_huge(field, sum(len(item) for item in items if isinstance(item, str)), limit)
        check_ids(self.config, field, [item for item in items if isinstance(item, int)])
        items = tuple(None if item == self.config.mask_id else item for item in items if item != "")
        items = tuple(cleaned(field, item) if isinstance(item, str) else item for item in items)
        if any(isinstance(item, Gap) for item in items):
            if request.closed is False:
                raise RequestError("closed", f"A {field} with gaps is the whole answer, so closed cannot be false.")
            layout = self._with_gaps(field, items, extras)
        else:
            slots: list[int | None] = []
            for item in items:
                slots += encode(self.tokenizer, field, item, limit) if isinstance(item, str) else [item]  # type: ignore[list-item]
                self._refuse_wide(field, len(slots))
            length = max_tokens or len(slots) or self.config.max_tokens
            layout = Layout((*slots, *[None] * (length - len(slots))))
            layout = replace(layout, closed=bool(layout.fixed) and (layout.slots[-1] is not None or not max_tokens))
        if max_tokens and len(layout.slots) > max_tokens:
            raise RequestError(
                field, f"The {field} has {len(layout.slots)} slots, more than max_tokens ({max_tokens})."
            )
        return layout

    def _with_gaps(self, field: str, items: tuple[Item, ...], extras: Extras) -> Layout:
        self._needs_masks(field)
        parts = gaps.parts_of(items, self.tokenizer)
        if (count := sum(isinstance(part, Opening) for part in parts)) > gaps.MAX_GAPS:
            raise RequestError(field, f"The {field} has {count} gaps; the limit is {gaps.MAX_GAPS}.")
        config = self.config
        slots: list[int | None] = []
        shown: list[int] = []
        openings = []
        for part in parts:
            if isinstance(part, Opening):
                self._refuse_wide(field, len(slots) + part.max_tokens)
                shown += [config.mask_id] * min(max(part.min_tokens, LATER_MASKS), part.max_tokens)
                openings.append((part, range(len(slots), len(slots) + part.max_tokens), len(shown)))
                slots += [None] * part.max_tokens
            else:
                ids = encode(self.tokenizer, field, part, config.max_canvas) if isinstance(part, str) else (part,)
                slots, shown = [*slots, *ids], [*shown, *ids]
            self._refuse_wide(field, len(slots) + 1)

        # A closing that is text shares a token with what it follows, as ".\n" does.
        if isinstance(last := parts[-1], str) and (closing := self.tokenizer.decode(config.closing_ids)):
            shown[len(shown) - len(self.tokenizer.encode(last)) :] = self.tokenizer.encode(last + closing)
        else:
            shown += config.closing_ids
        grammars = self._grammars([one.spec(field, config.end_markers) for one, _, _ in openings], extras)
        planned = tuple(
            PlannedGap(at, one.min_tokens, grammar, tuple(shown[stop:]))
            for (one, at, stop), grammar in zip(openings, grammars, strict=True)
        )
        # A model that sees only a block to its right reads the rest in the prompt.
        form = "".join(gaps.text_of(item, self.tokenizer) for item in items)
        return Layout(
            (*slots, None), closed=True, gaps=planned, form=form if config.scheme.lookahead == "block" else ""
        )

    def _read(self, read: Read, max_tokens: int | None) -> Layout:
        width = read.length or len(read.canvas or ()) or self.config.block_size
        if width > (limit := self.config.scheme.widest_read(self.config)):
            raise RequestError("read", f"The canvas is {width} wide; the limit is {limit}.")
        if read.canvas is not None and len(read.canvas) != width:
            raise RequestError("read", f"The seed canvas has {len(read.canvas)} ids, but the canvas is {width} wide.")
        if any(not 0 <= slot < width for slot in read.pinned):
            raise RequestError("read", f"A pinned position must be from 0 to {width - 1}.")
        check_ids(self.config, "read", read.canvas or ())
        slots = [
            None if token == self.config.mask_id else token for token in read.canvas or [self.config.mask_id] * width
        ]
        slots = self.config.scheme.held(slots, read)
        length = width if read.read_only else min(max_tokens or width, self.config.max_canvas)
        return Layout((*slots, *[None] * (length - width))[:length])

    def _needs_masks(self, field: str) -> None:
        if not self.config.scheme.takes_shapes:
            raise RequestError(field, f"This model has no masks, so it takes no shape or gap in {field}.")

    def _refuse_wide(self, field: str, slots: int) -> None:
        if slots > self.config.max_canvas:
            raise RequestError(field, f"The {field} has more than the limit of {self.config.max_canvas} slots.")
