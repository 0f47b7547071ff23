"""The answer being written. Decoders change it, and `DecodeState` makes a frame of it after each pass."""

import random
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from typing import cast

from lfm2_diffusion.backends.passes import Penalties, SampledToken, Sampling
from lfm2_diffusion.decoding.load import Load
from lfm2_diffusion.decoding.params import DecodeParams
from lfm2_diffusion.structured.grammar import Matcher


class Canvas:
    matcher = Matcher()  # at the first mask
    frontier: int | None = None  # under a grammar, that slot
    load = Load()  # of the other sequences in its batch
    open_from: int | None = None  # from this slot on, tokens may yet be masked again
    scores: dict[str, float] | None = None  # by label, once one is chosen

    def __init__(self, params: DecodeParams) -> None:
        self.params = params
        self.offset = len(params.prompt.ids)  # the position of slot 0
        self.ids = list(params.canvas)
        self.samples: list[SampledToken | None] = [None] * len(self.ids)  # for a masked slot, its guess
        self.drafts: dict[int, int] = {}  # masked slots that show a token, which may still change
        self.unused: set[int] = set()  # settled slots that hold no token
        self.block = range(0)
        self.revealed: set[int] = set()  # since the last frame
        self.corrected: set[int] = set()  # those of them that showed another token before
        self.predicted: Collection[int] = ()  # the slots in which the caller's prediction was right
        self.last_fixed = max((slot for slot, token in enumerate(self.ids) if token is not None), default=-1)
        self._loop_guard = params.sampling.loop_guard  # it has read the slots before the first mask

    def sequence(self) -> list[int | None]:
        """What the model sees: the prompt, the canvas with its masks, and the tail."""
        return [*self.params.prompt.ids, *self.ids, *self.params.prompt.tail_ids]

    def text_before(self, slot: int) -> list[int]:
        """The prompt, and the tokens that are settled before `slot`."""
        settled = (token for at, token in enumerate(self.ids[:slot]) if token is not None and at not in self.unused)
        return [*self.params.prompt.ids, *settled]

    def positions(self, slots: Iterable[int]) -> list[int]:
        return [self.offset + slot for slot in slots]

    def masked(self, slots: range) -> list[int]:
        return [slot for slot in slots if self.ids[slot] is None]

    def up_to_end(self, slots: range) -> range:
        """Without the padding that follows an end token."""
        end = self.params.stopping.first_end(self.ids, slots)
        return slots if end is None else range(slots.start, end + 1)

    def first_mask(self) -> int | None:
        return self.ids.index(None) if None in self.ids else None

    def guess(self, slot: int, sample: SampledToken) -> SampledToken:
        """What is noted: an answer must not end before the text that the caller fixed."""
        is_early = slot < self.last_fixed and sample.id in self.params.stopping.ids
        noted = self.samples[slot] = self.not_an_end(sample) if is_early else sample
        return noted

    def not_an_end(self, sample: SampledToken) -> SampledToken:
        others = (other for other in self.params.sampling.likeliest(sample) if other[0] not in self.params.stopping.ids)
        token, logprob = next(others, sample[:2])
        return sample._replace(id=token, logprob=logprob)

    def reveal(self, slot: int, sample: SampledToken | None = None) -> None:
        """Settles `sample`, or else the slot's guess."""
        if sample:
            self.guess(slot, sample)
        settled = self.samples[slot]
        assert settled is not None
        self.ids[slot] = settled.id
        self._note(slot, settled.id, self.drafts.pop(slot, None))

    def end(self) -> None:
        """For a task whose result is no text."""
        self.ids[0] = self.params.special.eos_token_id

    def leave_unused(self, slot: int) -> None:
        self.unused.add(slot)
        self.reveal(slot, SampledToken(self.params.special.blank_id, 0.0))

    def show(self, drafts: dict[int, int]) -> None:
        """In place of the drafts on show."""
        for slot, token in drafts.items():
            self._note(slot, token, self.drafts.get(slot))
        self.drafts = drafts

    def _note(self, slot: int, token: int, shown: int | None) -> None:
        if token != shown:
            self.revealed.add(slot)
            if shown is not None:
                self.corrected.add(slot)

    def penalties(self, more: Sequence[int] = (), drafted: Sequence[Sequence[int]] = ()) -> Penalties | None:
        """With the settled tokens, and `more`, as the answer so far."""
        if not (penalties := self.params.sampling.penalties):
            return None
        return penalties._replace(answer_ids=[*self.text_before(len(self.ids))[self.offset :], *more], drafted=drafted)

    def sampling(self, slots: Sequence[int], draw: int = 0, drafted: Sequence[Sequence[int]] = ()) -> Sampling:
        """A slot's random number depends on the seed, the slot and `draw` alone: not on what else shares the pass.

        `drafted` has, for each of `slots`, the unsettled ids between the first mask and it.
        """
        params, order = self.params.sampling, self.params.denoising.order
        drawn = slots if params.temperature else ()
        return Sampling(
            temperature=params.temperature,
            top_p=params.top_p,
            top_k=params.top_k,
            min_p=params.min_p,
            uniforms=[random.Random(f"{params.seed} {slot} {draw}").random() for slot in drawn],
            top_logprobs=params.top_logprobs,
            logprob_token_ids=params.logprob_token_ids,
            constrained=params.constrained,
            bitmasks=[self._all_but_ends if slot < self.params.stopping.min_tokens else None for slot in slots],
            penalties=self.penalties(drafted=drafted),
            entropy=order == "entropy" or callable(order) or bool(self.params.denoising.remask),
            biases=self._loop_biases(drafted or [()] * len(slots)),
        )

    def _loop_biases(self, drafted: Sequence[Sequence[int]]) -> list[list[tuple[int, float]]]:
        if not (guard := self._loop_guard):
            return []
        for token in self.ids[len(guard.tokens) : self.first_mask()]:
            guard = self._loop_guard = guard.after(cast(int, token))
        return guard.biases(drafted)

    @cached_property
    def _all_but_ends(self) -> bytes:
        vocab_size = self.params.special.vocab_size
        bits = (1 << vocab_size) - 1 - sum(1 << token for token in self.params.stopping.ids)
        return bits.to_bytes(-(-vocab_size // 8), "little")
