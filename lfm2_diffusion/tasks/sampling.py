"""From a request to its `SamplingParams`."""

from collections.abc import Sequence
from typing import NamedTuple

from lfm2_diffusion.backends.passes import Penalties
from lfm2_diffusion.decoding.loop_guard import LoopGuard, Source
from lfm2_diffusion.decoding.params import SamplingParams
from lfm2_diffusion.errors import RequestError
from lfm2_diffusion.models.config import ModelConfig
from lfm2_diffusion.request.checks import check_ids, in_use
from lfm2_diffusion.request.request import Request
from lfm2_diffusion.tasks.layout import Layout, Planning

PENALTIES = ("repetition_penalty", "frequency_penalty", "presence_penalty", "logit_bias")
RUNNERS_UP = 5


class Logprobs(NamedTuple):
    """Those that a protocol asks for."""

    top: int = 0
    token_ids: Sequence[int] = ()  # listed in place of the likeliest
    constrained: bool = False  # only those are possible
    of_prompt: bool = False


def sampling_params(
    planning: Planning, layout: Layout, logprobs: Logprobs, prompt_ids: Sequence[int], needs_runners_up: bool
) -> SamplingParams:
    """Raises `RequestError`."""
    config, request, strength = planning.config, planning.request, loop_penalty(planning, layout)
    check_ids(config, "logprob_token_ids", logprobs.token_ids)
    if logprobs.of_prompt and (cause := config.scheme.refuses.get("echo")):
        raise RequestError("echo", f"{cause}, and only the mode ar can give logprobs for a prompt.")
    tokenizer, markers = planning.tokenizer, layout.stopping.markers
    ending = tokenizer.encode(markers[0])[:1] if markers else ()
    return SamplingParams(
        temperature=request.temperature,
        top_p=request.top_p,
        top_k=min(max(request.top_k, 0), config.vocab_size),
        min_p=request.min_p,
        penalties=_penalties(config, request, prompt_ids) if in_use(request, PENALTIES) else None,
        loop_guard=LoopGuard(Source.of(strength, tokenizer.whole_texts, prompt_ids, ending)) if strength else None,
        seed=request.seed or 0,
        top_logprobs=max(RUNNERS_UP if request.details or needs_runners_up else 0, logprobs.top),
        logprob_token_ids=tuple(dict.fromkeys(logprobs.token_ids)),
        constrained=logprobs.constrained,
        prompt_logprobs=logprobs.of_prompt,
    )


def loop_penalty(planning: Planning, layout: Layout) -> float:
    """A caller who names temperature 0 means the model's own greedy text."""
    request = planning.request
    if not layout.may_loop or "loop_penalty" in planning.config.scheme.refuses:
        return 0.0
    if request.loop_penalty is not None:
        return request.loop_penalty
    return float(bool(request.temperature) or "temperature" not in request.model_fields_set)


def _penalties(config: ModelConfig, request: Request, prompt_ids: Sequence[int]) -> Penalties:
    check_ids(config, "logit_bias", bias := request.logit_bias or {})
    repeated = sorted(set(prompt_ids)) if request.repetition_penalty != 1 else ()
    return Penalties(
        [*bias.items()], request.repetition_penalty, request.frequency_penalty, request.presence_penalty, repeated
    )
