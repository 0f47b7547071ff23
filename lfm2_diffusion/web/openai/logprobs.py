"""The logprobs of a frame's slots, in the shapes of the two routes."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from lfm2_diffusion.backends.passes import Choice
from lfm2_diffusion.decoding.frame import Frame
from lfm2_diffusion.text.tokenizer import Tokenizer
from lfm2_diffusion.web.openai.bodies import Body

FLOOR = -9999.0  # JSON has no infinity


@dataclass(frozen=True)
class Logprobs:
    body: Body
    tokenizer: Tokenizer

    def chat(self, frame: Frame, slots: range) -> dict[str, Any]:
        # OpenAI lists the likeliest alone. vLLM's reads list the emitted token first.
        own_first = bool(self.body.logprob_token_ids or self.body.vllm_xargs.diffusion_read_only)
        content = [
            self._entry(choice.id, choice.logprob)
            | {"top_logprobs": [self._entry(*pair) for pair in self._listed(choice, own_first).items()]}
            for choice in _choices(frame, slots)
        ]
        return {"content": content, "refusal": None}

    def completion(self, frame: Frame, slots: range) -> dict[str, Any]:
        choices = _choices(frame, range(slots.stop))
        names = [self._name(choice.id) for choice in choices]
        offsets = list(accumulate(map(len, names), initial=0))
        return {
            "tokens": names[slots.start :],
            "token_logprobs": [_floored(choice.logprob) for choice in choices[slots.start :]],
            "top_logprobs": [
                {self._name(token): _floored(logprob) for token, logprob in self._listed(choice, True).items()}
                for choice in choices[slots.start :]
            ],
            "text_offset": offsets[slots.start : slots.stop],
        }

    def _listed(self, choice: Choice, own_first: bool) -> dict[int, float]:
        listed = choice.alternatives if self.body.logprob_token_ids else choice.alternatives[: self.body.alternatives]
        return ({choice.id: choice.logprob} if own_first else {}) | dict(listed)

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        return {"token": self._name(token), "logprob": _floored(logprob), "bytes": [*self.tokenizer.token_bytes(token)]}

    def _name(self, token: int) -> str:
        if self.body.return_tokens_as_token_ids:
            return f"token_id:{token}"
        return self.tokenizer.piece(token)


def _choices(frame: Frame, slots: range) -> list[Choice]:
    """A slot that was given, and never scored, is certain."""
    return [frame.choices[slot] or Choice(frame.ids[slot] or 0, 0.0) for slot in slots]


def _floored(logprob: float) -> float:
    return logprob if logprob > FLOOR else FLOOR
