"""vLLM's diffusion reads: the task of scoring every slot of a canvas, and answers that start from a seed canvas."""

from dataclasses import dataclass, replace

from lfm2_diffusion.backends.passes import Traits
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.decoder import Decoder
from lfm2_diffusion.decoding.plan import Task
from lfm2_diffusion.decoding.scheme import Scheme
from lfm2_diffusion.errors import RequestError
from lfm2_diffusion.models.config import ModelConfig
from lfm2_diffusion.models.conversion import NO_DENOISER
from lfm2_diffusion.request.checks import check_ids
from lfm2_diffusion.tasks import dispatch, generate
from lfm2_diffusion.tasks.layout import Layout, Planning
from lfm2_diffusion.text.detokenizer import StoppingCriteria


@dataclass(frozen=True)
class Read(Task[None]):
    pinned: frozenset[int]

    def run(self, scheme: Scheme, canvas: Canvas, traits: Traits) -> Decoder:
        return scheme.read(canvas, traits, self.pinned)


@dataclass(frozen=True, kw_only=True)
class ReadRequest:
    canvas: tuple[int, ...] | None = None  # the mask's id marks an open slot
    length: int | None = None
    max_steps: int | None = None
    read_only: bool = False  # False writes an ordinary answer that starts from `canvas`
    pinned: tuple[int, ...] = ()

    def lay_out(self, planning: Planning) -> Layout:
        request = planning.request
        if "diffusion" not in planning.config.scheme.modes:
            raise RequestError("read", f"{NO_DENOISER}, so it cannot do a diffusion read.")
        for spec in request.grammar_specs():
            raise RequestError("read", f"Give {spec.field} or read, not both.")
        is_seeded = self.read_only or self.canvas is not None or self.length
        layout = self._seeded(planning) if is_seeded else dispatch.lay_out_canvas(planning)
        return replace(
            layout,
            stopping=replace(layout.stopping, fixed=range(0), gaps=()),
            framing=layout.framing._replace(is_bare=True),
            needs_diffusion=True,
            tolerance=0.0,
            exact_steps=self.max_steps or ((request.steps or 1) if self.read_only else None),
        )

    def _seeded(self, planning: Planning) -> Layout:
        request, config = planning.request, planning.config
        for name in ("canvas", "template"):
            if getattr(request, name):
                raise RequestError("read", f"Give {name} or a read's canvas, not both.")
        slots, start_ids = config.scheme.seeded(self._seed(config), self.pinned)
        if self.read_only:
            stopping = StoppingCriteria(when_full=False)
            return Layout(task=Read(frozenset(self.pinned)), slots=slots, stopping=stopping, start_ids=start_ids)
        length = request.max_tokens or max(planning.length, len(slots))
        slots = (*slots, *[None] * (length - len(slots)))[:length]
        stopping = generate.stopping(planning, slots)
        return Layout(task=generate.Generate(), slots=slots, stopping=stopping, may_loop=True, start_ids=start_ids)

    def _seed(self, config: ModelConfig) -> tuple[int | None, ...]:
        width = self.length or len(self.canvas or ()) or config.block_size
        if width > (limit := config.scheme.widest_read(config.block_size, config.max_canvas)):
            raise RequestError("read", f"The canvas is {width} wide; the limit is {limit}.")
        if self.canvas is not None and len(self.canvas) != width:
            raise RequestError("read", f"The seed canvas has {len(self.canvas)} ids, but the canvas is {width} wide.")
        if any(not 0 <= slot < width for slot in self.pinned):
            raise RequestError("read", f"A pinned position must be from 0 to {width - 1}.")
        check_ids(config, "read", self.canvas or ())
        return tuple(None if token == config.blank_id else token for token in self.canvas or ()) or (None,) * width
