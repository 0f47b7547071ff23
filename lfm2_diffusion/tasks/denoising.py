"""From a request to its mode and its `DenoisingParams`. The functions raise `RequestError`."""

from lfm2_diffusion.decoding.params import DenoisingParams
from lfm2_diffusion.errors import RequestError
from lfm2_diffusion.models.conversion import NO_DENOISER
from lfm2_diffusion.request.checks import cleaned, encode
from lfm2_diffusion.request.request import MAX_STEPS, Request
from lfm2_diffusion.settings import Mode
from lfm2_diffusion.tasks.layout import Layout, Planning, fixed_span

UNVERIFIED_THRESHOLD = 0.9  # the least by default, where a model that is usually verified is not
AT_ONCE_STEPS = 32  # for a noised text that is denoised as one block
PLAIN = {"mode": "diffusion", "tolerance": 0.0, "threshold": 1.0, "loop_penalty": 0.0, "cache": "none", "grow": False}
FOR_REMASKING = {name: PLAIN[name] for name in ("mode", "tolerance", "loop_penalty")}
DIFFUSION_FIELDS = {"steps", "threshold", "tolerance", "order"}  # no other mode has a use for them


def pick_mode(planning: Planning, layout: Layout, default: Mode | None, shows_canvas: bool) -> Mode:
    """Unless somebody names one, an answer that is watched denoises, and any other comes as fast as it can."""
    request, modes = planning.request, planning.config.scheme.modes
    if "diffusion" not in modes:
        _refuse_denoising(request, len(layout.slots))
        return request.mode or default or "speculative"
    if request.mode and request.mode not in modes:
        raise RequestError("mode", f"This model has no mode {request.mode}. It has: {', '.join(modes)}.")
    if layout.needs_diffusion:
        if request.mode not in (None, "diffusion"):
            raise RequestError("mode", "A canvas, a suffix or a read needs the mode diffusion.")
        return "diffusion"
    is_watched = shows_canvas and not (layout.task.grammar or request.prediction)
    denoises = is_watched or layout.closed or request.model_fields_set & DIFFUSION_FIELDS or "speculative" not in modes
    return request.mode or default or ("diffusion" if denoises else "speculative")


def _refuse_denoising(request: Request, slots: int) -> None:
    """A value that only says how such a model writes anyway is honoured."""
    needs = {
        "mode": (request.mode != "diffusion", "ar or speculative"),
        "steps": ((request.steps or slots) >= slots, f"at least the answer's {slots} slots"),
        "block_size": (request.block_size in (None, 1), "1"),
        "threshold": (request.threshold in (None, 1), "1"),
        "tolerance": (request.tolerance in (None, 0, 1), "0 or 1"),
        "order": (request.order in ("confidence", "left_to_right"), "left_to_right"),
    }
    for name, (is_met, wanted) in needs.items():
        if not is_met:
            raise RequestError(name, f"{NO_DENOISER}. So leave {name} out, or make it {wanted}.")


def denoising_params(planning: Planning, layout: Layout, mode: Mode) -> DenoisingParams:
    request, config, scheme = planning.request, planning.config, planning.config.scheme
    if scheme.orders and request.order not in scheme.orders:
        raise RequestError("order", "This model has its own sampler, and cannot honour that order.")
    slots, is_at_once = len(layout.slots), bool(layout.original) and scheme.lookahead == "canvas"
    block_size = len(layout.start_ids) or request.block_size or (slots if is_at_once else config.block_size)
    usual = min(slots, AT_ONCE_STEPS) if is_at_once else scheme.usual_steps(slots, block_size, config.steps_per_token)
    steps = layout.exact_steps or request.steps or usual
    pace = scheme.pace(slots, block_size, min(steps, MAX_STEPS), is_exact=layout.exact_steps is not None)
    tolerance = _tolerance(planning, layout)
    if request.remask and (
        tolerance or mode != "diffusion" or layout.task.grammar or layout.has_gaps or not scheme.shapes
    ):
        raise RequestError("remask", "remask needs masks and the mode diffusion, and no tolerance, grammar or gap.")
    can_grow = scheme.grows and layout.may_loop and not planning.prompt.suffix
    grows = can_grow and (layout.elastic if request.grow is None else request.grow)
    prediction = cleaned("prediction", request.prediction)
    return DenoisingParams(
        mode=mode,
        steps=pace.steps,
        block_steps=max(pace.block_steps, pace.steps * block_size // slots if request.remask else 0),
        block_size=block_size,
        threshold=_threshold(planning, layout, tolerance),
        tolerance=tolerance,
        order=request.order if "order" in request.model_fields_set else config.order,
        remask=request.remask,
        neighbour_rule=config.neighbour_rule and not request.plain,
        plain=request.plain,
        cache=request.cache if "cache" in request.model_fields_set else config.cache,
        growth=config.max_tokens if grows else 0,
        prediction_ids=encode(planning.tokenizer, "prediction", prediction, planning.max_prompt_tokens),
        start_ids=layout.start_ids,
    )


def _tolerance(planning: Planning, layout: Layout) -> float:
    return next(
        value
        for value in (planning.request.tolerance, layout.tolerance, planning.config.tolerance)
        if value is not None
    )


def _threshold(planning: Planning, layout: Layout, tolerance: float) -> float:
    config = planning.config
    if planning.request.threshold is not None:
        return planning.request.threshold
    if callable(planning.request.order):  # or sure guesses would pass the caller's order
        return 1.0
    leads_up_to_text = None in layout.slots[: fixed_span(layout.slots).stop] or planning.prompt.suffix or layout.closed
    is_unverified = config.tolerance and (not tolerance or leads_up_to_text)
    return max(config.threshold, UNVERIFIED_THRESHOLD) if is_unverified else config.threshold
