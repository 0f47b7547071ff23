"""The fields of a request that push the model towards or away from tokens."""

from collections.abc import Collection, Sequence

from lfm2_diffusion.backends.passes import Penalties
from lfm2_diffusion.errors import RequestError
from lfm2_diffusion.models.config import ModelConfig
from lfm2_diffusion.tasks.checks import check_ids
from lfm2_diffusion.tasks.request import Request

PENALTIES = ("repetition_penalty", "frequency_penalty", "presence_penalty", "logit_bias")
LENGTHS = ("min_tokens", "ignore_eos")
FIELDS = (*PENALTIES, *LENGTHS, "top_k", "min_p")


def in_use(request: Request, names: Sequence[str] = FIELDS) -> dict[str, object]:
    return {
        name: value for name, value in request.model_dump(include=set(names), exclude_defaults=True).items() if value
    }


def refuse(request: Request, names: Sequence[str], cause: str) -> None:
    """Raises `RequestError` for the first that is in use."""
    for name in in_use(request, names):
        raise RequestError(name, f"{cause}, so {name} cannot be honoured. Leave it out.")


def penalties(config: ModelConfig, request: Request, prompt_ids: Sequence[int]) -> Penalties | None:
    """Raises `RequestError`."""
    if not in_use(request, PENALTIES):
        return None
    check_ids(config, "logit_bias", bias := request.logit_bias or {})
    repeated = sorted(set(prompt_ids)) if request.repetition_penalty != 1 else ()
    return Penalties(
        [*bias.items()], request.repetition_penalty, request.frequency_penalty, request.presence_penalty, repeated
    )


def all_but(ids: Collection[int], vocab_size: int) -> bytes:
    """A bit for each id, the lowest first."""
    return ((1 << vocab_size) - 1 - sum(1 << token for token in ids)).to_bytes(-(-vocab_size // 8), "little")
