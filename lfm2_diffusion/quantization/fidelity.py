"""How closely an approximation follows its reference, and when that is too little."""

from pydantic import BaseModel

# Ten times what int8 does to a healthy model, so that a short check does not warn by chance.
HARMFUL_KL = 0.03
HARMFUL_DISAGREEMENT = 0.05
# An approximate cache may stray so many times as far. That of `bert` has a KL of 0.04, which whole answers barely show,
# and a few passes hold most of it: two answers give anything from 0.002 to 0.12.
CACHE_LEEWAY = 5


class Agreement(BaseModel):
    positions: int
    same_top_token: float
    mean_kl: float  # in nats, from the reference
    sure_positions: int  # where the reference gives its top token at least a half
    same_when_sure: float | None

    def is_harmed(self, leeway: float = 1) -> bool:
        misses = (1 - self.same_when_sure) * self.sure_positions if self.same_when_sure is not None else 0
        most_misses = max(HARMFUL_DISAGREEMENT * self.sure_positions, 2.5)
        return not self.mean_kl <= leeway * HARMFUL_KL or misses > leeway * most_misses


class Fidelity(BaseModel):
    """A part is None where the model has no such passes, or where it was not measured."""

    causal: Agreement | None = None  # int8 against float32, as is `denoising`
    denoising: Agreement | None = None
    cache: Agreement | None = None  # passes on an approximate cache, against exact ones

    @property
    def warning(self) -> str | None:
        for part in (self.causal, self.denoising):
            if part and part.is_harmed():
                return (
                    f"int8 has hurt this model: it picks float32's token at {part.same_top_token:.0%} of positions, "
                    f"with a mean KL of {part.mean_kl:.3f}. Set LFM2_BACKEND=float for faithful answers."
                )
        return None
