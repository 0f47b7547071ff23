"""Chunked prefill: causal passes over the prompt, and over the answer as far as it is settled."""

from collections.abc import Sequence
from dataclasses import replace

from lfm2_diffusion.backends.passes import Pass, SampledToken, Sampling
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.decoder import Passes, sampled

PREFILL_CHUNK = 256  # rows of one pass, so a long prompt is a frame for each so many tokens
SCORED_ROWS = 48  # in a pass where each has a vocabulary's worth of logits


class Prefill:
    """Knows how much of the text this answer has run. The batcher leaves out what prefix caching already holds."""

    def __init__(self, canvas: Canvas) -> None:
        self.length = 0
        self._canvas = canvas
        spans = sorted(canvas.params.prompt.bidirectional_spans, key=lambda span: span[1])
        self._span_ends = {position: stop for start, stop in spans for position in range(start, stop)}

    def extend(self, slots: int) -> Passes[None]:
        """Runs the prompt and the first `slots` of the canvas, and samples nothing."""
        stem = yield from self.lead_up_to(slots)
        yield replace(stem, outputs=())

    def sample(self, slot: int) -> Passes[SampledToken]:
        """What the causal model puts in `slot`, when all before it are settled."""
        stem = yield from self.lead_up_to(slot)
        [sample] = yield from sampled(replace(stem, sampling=self._canvas.sampling([slot])))
        return sample

    def score_prompt(self) -> Passes[list[SampledToken]]:
        """How likely each token of the prompt is after those before it."""
        ids, params, samples = self._canvas.params.prompt.ids, self._canvas.params.sampling, []
        listing = Sampling(top_logprobs=params.top_logprobs, logprob_token_ids=params.logprob_token_ids)
        while self.length < len(ids) - 1:
            wanted = ids[self.length + 1 :][:SCORED_ROWS]
            pass_ = self._pass(ids[self.length :][: len(wanted)], len(wanted))
            samples += yield from sampled(replace(pass_, sampling=replace(listing, scored_ids=wanted)))
        return samples

    def lead_up_to(self, slot: int) -> Passes[Pass]:
        """Runs all but the last chunk of the text before `slot`. The caller runs that stem, which is about `slot`."""
        return self.lead_through(self._canvas.text_before(slot))

    def lead_through(self, ids: Sequence[int]) -> Passes[Pass]:
        """Likewise for any text. The caller first cuts what differs from the last one."""
        self.cut(len(ids) - 1)
        while (stop := self._chunk_end()) < len(ids):
            yield self._pass(ids[self.length : stop], 0)
        return self._pass(ids[self.length :], 1)

    def cut(self, position: int) -> None:
        """The KV cache is no longer this text's from `position` on."""
        self.length = min(self.length, position)

    def _pass(self, ids: Sequence[int], outputs: int) -> Pass:
        start, self.length = self.length, self.length + len(ids)
        kv_end = [self._kv_end(position) for position in range(start, self.length)]
        return Pass(ids, start, kv_end, range(len(ids) - outputs, len(ids)), prefix_rows=len(ids))

    def _chunk_end(self) -> int:
        stop = self.length + PREFILL_CHUNK
        while stop < self._kv_end(stop - 1):
            stop = self._kv_end(stop - 1)
        return stop

    def _kv_end(self, position: int) -> int:
        return self._span_ends.get(position, position + 1)
