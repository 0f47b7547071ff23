"""A canvas under a grammar, for any decoder that reveals through it.

The settled run at its left, up to the frontier, is always the start of a text that the grammar takes. What is revealed
beyond the frontier is judged when the frontier reaches it, and masked again from the first misfit on.
"""

from collections.abc import Sequence
from dataclasses import replace

from lfm2_diffusion.backends.passes import SampledToken, Sampling
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.params import DecodeParams
from lfm2_diffusion.structured.grammar import Grammar, GrammarMatcher


class GrammarCanvas(Canvas):
    matcher: GrammarMatcher
    frontier: int

    def __init__(self, params: DecodeParams, grammar: Grammar) -> None:
        super().__init__(params)
        self.matcher, self.frontier, self._end_id = grammar.start(), 0, grammar.vocabulary.eos_token_ids[0]
        self._advance()

    def reveal(self, slot: int, sample: SampledToken | None = None) -> None:
        """A slot that has been forced since its pass stays so. Raises `RequestError` if the grammar cannot go on."""
        if self.ids[slot] is None:
            super().reveal(slot, sample)
            self._advance()

    def sampling(self, slots: Sequence[int], draw: int = 0, drafted: Sequence[Sequence[int]] = ()) -> Sampling:
        bitmasks = [self.matcher.bitmask if slot == self.frontier else None for slot in slots]
        return replace(super().sampling(slots, draw, drafted), bitmasks=bitmasks)

    def _advance(self) -> None:
        while (slot := self.frontier) < len(self.ids):
            if self.matcher.ff_token is not None:
                self._force(slot, self.matcher.ff_token)
            if (token := self.ids[slot]) is None:
                return
            if matcher := self.matcher.after(token):
                self.matcher, self.frontier = matcher, slot + 1
            elif self.matcher.ends_with(token) or (self.matcher.is_whole and not self.matcher.going_on):
                self._force(slot, self._end_id)
                self.frontier = len(self.ids)
            else:
                self.matcher.refuse_dead_end(token)
                for later in range(slot, max(self.block.stop, slot + 1)):  # they were guessed beside it
                    self.ids[later] = None
                self.samples[slot] = None
                return

    def _force(self, slot: int, token: int) -> None:
        shown = self.drafts.pop(slot, None if slot in self.revealed else self.ids[slot])
        self.ids[slot], self.samples[slot] = token, SampledToken(token, 0.0)
        self._note(slot, token, shown)
