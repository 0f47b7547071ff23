"""The logprobs of a frame's slots, in the formats of the two routes."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, islice
from typing import Any

from lfm2_diffusion.backends.passes import SampledToken
from lfm2_diffusion.decoding.frame import Frame
from lfm2_diffusion.text.tokenizer import Tokenizer
from lfm2_diffusion.web.openai.bodies import Body

FLOOR = -9999.0  # JSON has no infinity


@dataclass(frozen=True)
class LogprobsWriter:
    body: Body
    tokenizer: Tokenizer

    def chat(self, frame: Frame, slots: range) -> dict[str, Any]:
        # OpenAI lists the likeliest alone. vLLM's reads list the emitted token first.
        own_first = bool(self.body.logprob_token_ids or self.body.vllm_xargs.diffusion_read_only)
        content = [
            self._entry(sample.id, sample.logprob)
            | {"top_logprobs": [self._entry(*pair) for pair in self._listed(sample, own_first).items()]}
            for sample in _samples(frame, slots.stop)[slots.start :]
        ]
        return {"content": content, "refusal": None}

    def completion(self, frame: Frame, places: range, echoed: Sequence[int]) -> dict[str, Any]:
        """`places` count the `echoed` prompt's tokens, and then slots. Nothing comes before the first to score it."""
        written = _samples(frame, places.stop - len(echoed))
        ids = [*echoed, *(sample.id for sample in written)]
        samples = [*[None] * bool(echoed), *frame.prompt_logprobs, *written][places.start :]
        pieces = [*self.tokenizer.spell_out(echoed), *(self.tokenizer.token_bytes(sample.id) for sample in written)]
        # A token that holds part of a character has that character's offset.
        offsets = accumulate(map(len, map(codecs.getincrementaldecoder("utf-8")("ignore").decode, pieces)), initial=0)
        return {
            "tokens": [self._name(token) for token in ids[places.start :]],
            "token_logprobs": [sample and _floored(sample.logprob) for sample in samples],
            "top_logprobs": [
                sample
                and {self._name(token): _floored(logprob) for token, logprob in self._listed(sample, True).items()}
                for sample in samples
            ],
            "text_offset": list(offsets)[places.start : places.stop],
        }

    def _listed(self, sample: SampledToken, own_first: bool) -> dict[int, float]:
        count = len(set(self.body.logprob_token_ids)) or self.body.listed_tokens
        return ({sample.id: sample.logprob} if own_first else {}) | dict(sample.alternatives[:count])

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        return {"token": self._name(token), "logprob": _floored(logprob), "bytes": [*self.tokenizer.token_bytes(token)]}

    def _name(self, token: int) -> str:
        if self.body.return_tokens_as_token_ids:
            return f"token_id:{token}"
        return self.tokenizer.piece(token)


def _samples(frame: Frame, count: int) -> list[SampledToken]:
    """Of the first slots that are in use. One that was given, and never scored, is certain."""
    used = (slot for slot in range(len(frame.ids)) if slot not in frame.unused)
    return [frame.samples[slot] or SampledToken(frame.ids[slot] or 0, 0.0) for slot in islice(used, count)]


def _floored(logprob: float) -> float:
    return logprob if logprob > FLOOR else FLOOR
