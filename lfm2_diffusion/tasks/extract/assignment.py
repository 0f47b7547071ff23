"""Which field gets which span. A model fills an absent field with another's value, so fields compete for spans."""

import math
from collections.abc import Mapping, Sequence

from lfm2_diffusion.tasks.extract.spans import Span

ROUNDS = 8
MAX_LOG_ODDS = 50.0


def probabilities(log_odds: Sequence[Mapping[Span, float]]) -> list[dict[Span, float]]:
    """By field and span, from its odds against null. What a field's leave of 1 is the probability of null.

    They are the marginals, by belief propagation, of the assignments in which no two fields have much the same span.
    """
    odds = [{span: math.exp(min(value, MAX_LOG_ODDS)) for span, value in field.items()} for field in log_odds]
    spans = {span for field in odds for span in field}
    rivals = {span: {other for other in spans if _is_much_the_same(span, other)} for span in spans}
    claims = [{span: sum(field.get(other, 0.0) for other in rivals[span]) for span in spans} for field in odds]
    current = [dict(field) for field in odds]
    for _ in range(ROUNDS):
        for place, field in enumerate(odds):
            for span, own in field.items():
                pressures = (
                    claim / (1 + sum(value for other, value in current[rival].items() if other not in rivals[span]))
                    for rival in range(len(odds))
                    if rival != place and (claim := claims[rival][span])
                )
                current[place][span] = own / (1 + sum(pressures))
    return [{span: value / (1 + sum(field.values())) for span, value in field.items()} for field in current]


def _is_much_the_same(one: Span, other: Span) -> bool:
    """A city may lie within an address, and a first name within a name."""
    shared = min(one.stop, other.stop) - max(one.start, other.start)
    return 2 * shared > max(one.stop, other.stop) - min(one.start, other.start)
