"""How much of its wording a text shares with each label. It tells near labels apart, where a small model cannot."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

NATS, MOST_NATS = 12.0, 3.0  # for a cosine of 1; above the labels' mean
GRAM = 4  # characters

_DENIED = re.compile(r"(?:\bnot?|\bnever|\bwithout|n['\u2019]t) (?:(?:an?|the|very|so|be) )?(?=\w)")


class WordOverlap:
    """The cosine between sets of character n-grams, each weighted by how few labels have it."""

    def __init__(self, documents: Sequence[str]) -> None:
        """By label, its name, its description and its examples."""
        self._grams, self._unseen = [*map(_grams, documents)], math.log(len(documents) + 1) ** 2
        counts = Counter(gram for grams in self._grams for gram in grams)
        self._weights = {gram: math.log((len(documents) + 1) / count) ** 2 for gram, count in counts.items()}
        self._norms = [math.sqrt(self._weight(grams)) or 1.0 for grams in self._grams]

    def nats(self, text: str) -> list[float]:
        norm = math.sqrt(self._weight(grams := _grams(text))) or 1.0
        found = [self._weight(grams & own) / norm / size for own, size in zip(self._grams, self._norms, strict=True)]
        mean = fmean(found)
        return [min(NATS * (one - mean), MOST_NATS) for one in found]

    def _weight(self, grams: set[str]) -> float:
        return math.fsum(self._weights.get(gram, self._unseen) for gram in grams)


def _grams(text: str) -> set[str]:
    """A denied word is another word: "not urgent" shares nothing with "urgent"."""
    words = re.findall(r"(!?)(\w+)", _DENIED.sub("!", text.lower().replace("!", " ")))
    return {no + f" {word} "[at : at + GRAM] for no, word in words for at in range(max(len(word) - 1, 1))}
