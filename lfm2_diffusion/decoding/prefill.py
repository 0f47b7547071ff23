"""The causal text before a block: the prompt, and the answer as far as it is settled."""

from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import Any

from lfm2_diffusion.backends.passes import Logits, Pass, SampledToken, Sampling
from lfm2_diffusion.decoding.canvas import Canvas

PREFILL_CHUNK = 256  # in one pass, so a long prompt is a frame for each so many tokens
SCORED_ROWS = 48  # in a pass where each has a vocabulary's worth of logits


class Prefill:
    """Knows how much of the text this answer has run. The engine leaves out what a cache holds from other answers."""

    def __init__(self, canvas: Canvas) -> None:
        self.length = 0
        self._canvas = canvas
        spans = sorted(canvas.plan.read.bidirectional_spans, key=lambda span: span[1])
        self._span_ends = {position: stop for start, stop in spans for position in range(start, stop)}

    def extend(self, slots: int) -> Generator[Pass, list[SampledToken], None]:
        """Runs the prompt and the first `slots` of the canvas, and chooses nothing."""
        yield replace((yield from self.lead_up_to(slots)), outputs=())

    def choose(self, slot: int) -> Generator[Pass, list[SampledToken], SampledToken]:
        """What the causal model puts in `slot`, when all before it are settled."""
        (sample,) = yield replace((yield from self.lead_up_to(slot)), sampling=self._canvas.sampling([slot]))
        return sample

    def score(self, ids: Sequence[int]) -> Generator[Pass, list[SampledToken], list[SampledToken]]:
        """How likely each of `ids` is, if the answer begins with them."""
        slots = range(len(ids))
        sampling = replace(self._canvas.sampling(slots).after_drafts([ids[:slot] for slot in slots]), scored_ids=ids)
        return (yield _continued((yield from self.lead_up_to(0)), ids[:-1], len(ids), sampling))

    def score_prompt(self) -> Generator[Pass, list[SampledToken], None]:
        """How likely each token of the prompt is after those before it."""
        ids, samples = self._canvas.plan.prompt_ids, []
        while self.length < len(ids) - 1:
            wanted = ids[self.length + 1 :][:SCORED_ROWS]
            sampling = Sampling(
                top_logprobs=self._canvas.plan.top_logprobs,
                logprob_token_ids=self._canvas.plan.logprob_token_ids,
                scored_ids=wanted,
            )
            samples += yield replace(self._pass(ids[self.length :][: len(wanted)], len(wanted)), sampling=sampling)
        self._canvas.prompt_logprobs = tuple(samples)

    def logits_after(self, slot: int, ids: Sequence[int], outputs: int) -> Generator[Pass, Any, Logits]:
        """Of the last rows, when `ids` follow the text before `slot`."""
        logits: Logits = yield _continued((yield from self.lead_up_to(slot)), ids, outputs, None)
        return logits

    def lead_up_to(self, slot: int) -> Generator[Pass, list[SampledToken], Pass]:
        """Runs all but the last piece of the text before `slot`. The caller runs that one, which is about `slot`."""
        ids = self._canvas.text_before(slot)
        self.cut(len(ids) - 1)
        while (stop := self._piece_end()) < len(ids):
            yield self._pass(ids[self.length : stop], 0)
        return self._pass(ids[self.length :], 1)

    def cut(self, position: int) -> None:
        """The cache is no longer this text's from `position` on."""
        self.length = min(self.length, position)

    def _pass(self, ids: Sequence[int], outputs: int) -> Pass:
        start, self.length = self.length, self.length + len(ids)
        kv_end = [self._kv_end(position) for position in range(start, self.length)]
        return Pass(ids, start, kv_end, range(len(ids) - outputs, len(ids)), prefix_rows=len(ids))

    def _piece_end(self) -> int:
        stop = self.length + PREFILL_CHUNK
        while stop < self._kv_end(stop - 1):
            stop = self._kv_end(stop - 1)
        return stop

    def _kv_end(self, position: int) -> int:
        return self._span_ends.get(position, position + 1)


def _continued(stem: Pass, ids: Sequence[int], outputs: int, sampling: Sampling | None) -> Pass:
    rows, kv_end = [*stem.ids, *ids], [*stem.kv_end, *range(stem.stop + 1, stem.stop + len(ids) + 1)]
    return Pass(rows, stem.start, kv_end, range(len(rows) - outputs, len(rows)), sampling, prefix_rows=len(rows))
