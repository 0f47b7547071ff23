"""The answer being written. Decoders change it, and `DecodeState` takes a picture of it after each pass."""

import random
from collections.abc import Collection, Sequence

from lfm2_diffusion.backends.passes import Penalties, SampledToken, Sampling
from lfm2_diffusion.decoding.plan import Plan
from lfm2_diffusion.structured.grammar import Matcher


class Canvas:
    matcher = Matcher()  # at the first mask
    frontier: int | None = None  # under a grammar, that slot

    def __init__(self, plan: Plan, mask_id: int) -> None:
        self.plan = plan
        self.ids = list(plan.canvas)
        self.samples: list[SampledToken | None] = [None] * len(self.ids)  # for a masked slot, its guess
        self.drafts: dict[int, int] = {}  # masked slots that show a token, which may still change
        self.block = range(0)
        self.revealed: set[int] = set()  # since the last frame
        self.corrected: set[int] = set()  # those of them that showed another token before
        self.predicted: Collection[int] = ()  # the slots in which the caller's prediction was right
        self.likelihoods: dict[str, float] | None = None  # of the plan's labels, as logarithms
        self.prompt_logprobs: tuple[SampledToken, ...] = ()  # if the plan asks: the prompt's own tokens, but the first
        self.mask_id = mask_id
        self.last_fixed = max((slot for slot, token in enumerate(self.ids) if token is not None), default=-1)

    def sequence(self) -> list[int]:
        """What the model sees: the prompt, the canvas with its masks, and the tail."""
        slots = (self.mask_id if token is None else token for token in self.ids)
        return [*self.plan.prompt_ids, *slots, *self.plan.tail_ids]

    def text_before(self, slot: int) -> list[int]:
        """The prompt and the settled slots before `slot`, without those that a gap left unused."""
        return [*self.plan.prompt_ids, *(token for token in self.ids[:slot] if token not in (None, self.mask_id))]

    def masked(self, slots: range) -> list[int]:
        return [slot for slot in slots if self.ids[slot] is None]

    def up_to_end(self, slots: range) -> range:
        """Without the padding that follows an end token."""
        end = self.plan.stopping.first_end(self.ids, slots)
        return slots if end is None else range(slots.start, end + 1)

    def first_mask(self) -> int | None:
        return self.ids.index(None) if None in self.ids else None

    def guess(self, slot: int, sample: SampledToken) -> SampledToken:
        """What is noted: an answer must not end before the text that the caller fixed."""
        is_early = slot < self.last_fixed and sample.id in self.plan.stopping.ids
        noted = self.samples[slot] = self.not_an_end(sample) if is_early else sample
        return noted

    def not_an_end(self, sample: SampledToken) -> SampledToken:
        likeliest = sample.alternatives[len(self.plan.logprob_token_ids) :]
        token, logprob = next((other for other in likeliest if other[0] not in self.plan.stopping.ids), sample[:2])
        return sample._replace(id=token, logprob=logprob)

    def listed(self, sample: SampledToken) -> SampledToken:
        """With only the alternatives that the caller asked for."""
        return sample._replace(
            alternatives=sample.alternatives[: len(self.plan.logprob_token_ids) + self.plan.top_logprobs]
        )

    def reveal(self, slot: int, sample: SampledToken | None = None) -> None:
        """Settles `sample`, or else the slot's guess."""
        if sample:
            self.guess(slot, sample)
        settled = self.samples[slot]
        assert settled is not None
        self.ids[slot] = settled.id
        self._note(slot, settled.id, self.drafts.pop(slot, None))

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

    def penalties(self, more: Sequence[int] = ()) -> Penalties | None:
        """With the settled tokens, and `more`, as the answer so far."""
        settled = (token for token in self.ids if token is not None)
        return self.plan.penalties and self.plan.penalties._replace(answer_ids=[*settled, *more])

    def sampling(self, slots: Sequence[int], draw: int = 0) -> Sampling:
        """A slot's random number depends on the seed, the slot and `draw` alone: not on what else shares the pass."""
        plan = self.plan
        uniforms = [random.Random(f"{plan.seed} {slot} {draw}").random() for slot in slots] if plan.temperature else ()
        return Sampling(
            plan.temperature,
            plan.top_p,
            uniforms,
            plan.top_logprobs,
            plan.logprob_token_ids,
            plan.constrained,
            bitmasks=[plan.all_but_ends if slot < plan.stopping.min_tokens else None for slot in slots],
            top_k=plan.top_k,
            min_p=plan.min_p,
            penalties=self.penalties(),
            entropy=plan.order == "entropy" or callable(plan.order),
        )
