"""The causal text before a block: the prompt, and the answer as far as it is settled."""

from collections.abc import Generator, Sequence

from lfm2_diffusion.backends.passes import Choice, Pass, Sampling
from lfm2_diffusion.decoding.canvas import Canvas

PREFIX_ROWS = 256  # in one pass, so a long prompt is a frame for each so many tokens


class Prefix:
    """Knows how much of the text this answer has run. The engine leaves out what a cache holds from other answers."""

    def __init__(self, canvas: Canvas) -> None:
        self.length = 0
        self._canvas = canvas

    def extend(self, slots: int) -> Generator[Pass, list[Choice], None]:
        """Runs the prompt and the first `slots` of the canvas, and chooses nothing."""
        yield from self._run(slots, [], Sampling())

    def choose(self, slot: int) -> Generator[Pass, list[Choice], Choice]:
        """What the causal model puts in `slot`, when all before it are settled."""
        (choice,) = yield from self._run(slot, [], self._canvas.sampling([slot]), outputs=1)
        return choice

    def check(self, slot: int, drafts: list[int]) -> Generator[Pass, list[Choice], list[Choice]]:
        slots = range(slot, slot + len(drafts) + 1)
        return (yield from self._run(slot, drafts, self._canvas.sampling(slots), outputs=len(slots)))

    def cut(self, position: int) -> None:
        """The cache is no longer this text's from `position` on."""
        self.length = min(self.length, position)

    def _run(
        self, slots: int, drafts: list[int], sampling: Sampling, outputs: int = 0
    ) -> Generator[Pass, list[Choice], list[Choice]]:
        ids = self._text(slots) + drafts
        self.cut(len(ids) - max(outputs, 1))
        while (stop := self._piece_end()) <= len(ids) - max(outputs, 1):
            yield self._pass(ids[self.length : stop], 0, Sampling())
        return (yield self._pass(ids[self.length :], outputs, sampling))

    def _text(self, slots: int) -> list[int]:
        return [*self._canvas.plan.prompt_ids, *self._canvas.ids[:slots]]  # type: ignore[list-item]  # none is masked

    def _pass(self, ids: Sequence[int], outputs: int, sampling: Sampling) -> Pass:
        start, self.length = self.length, self.length + len(ids)
        sees = [self._sees(position) for position in range(start, self.length)]
        return Pass(ids, start, sees, range(len(ids) - outputs, len(ids)), sampling, prefix_rows=len(ids))

    def _piece_end(self) -> int:
        stop = self.length + PREFIX_ROWS
        while stop < self._sees(stop - 1):
            stop = self._sees(stop - 1)
        return stop

    def _sees(self, position: int) -> int:
        spans = self._canvas.plan.read.bidirectional_spans
        return max((stop for start, stop in spans if start <= position < stop), default=position + 1)
