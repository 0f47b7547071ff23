"""Noise on a given text: a share of its tokens turns to masks."""

import random
from collections.abc import Sequence

from pydantic import ConfigDict, Field

from lfm2_diffusion.fields import NullIsDefault


class NoisedText(NullIsDefault):
    """The body of `POST /api/noise`, which tells what `noise` would mask, and runs no model."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    text: str
    seed: int = Field(ge=0, lt=2**64)


def noise_order(slots: Sequence[int | None], seed: int) -> list[int]:
    """The fixed slots, in the order in which they are masked. So more noise only adds masks."""
    fixed = [slot for slot, token in enumerate(slots) if token is not None]
    return random.Random(f"{seed} noise").sample(fixed, len(fixed))


def noised(slots: Sequence[int | None], share: float, seed: int) -> tuple[int | None, ...]:
    """Any share above 0 masks at least one."""
    order = noise_order(slots, seed)
    masked = {*order[: max(int(share * len(order) + 0.5), share > 0)]}
    return tuple(None if slot in masked else token for slot, token in enumerate(slots))
