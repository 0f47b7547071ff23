"""What the schemes without a causal mode share: reading and scoring need only their denoiser."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from lfm2_diffusion.backends.passes import SampledToken, Traits
from lfm2_diffusion.decoding import reading
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.decoder import Decoder, Passes, sampled
from lfm2_diffusion.decoding.denoiser import Denoiser
from lfm2_diffusion.decoding.scheme import Scheme

TRAILING_MASKS = 4  # behind the longest answer that is scored, so that none has to end the text


@dataclass(frozen=True)
class Masked(Scheme):
    denoiser: Denoiser = field()

    def read(self, canvas: Canvas, traits: Traits, pinned: Collection[int]) -> Decoder:
        return reading.read(canvas, self.denoiser, pinned)

    def score(
        self, canvas: Canvas, answers: Sequence[Sequence[int]], leads: Sequence[Sequence[int]] = ()
    ) -> Passes[list[list[SampledToken]]]:
        """By the chain rule: each token with those before it shown, and masks from it on.

        All have as many slots as the longest, so that answers which begin alike share those passes.
        """
        texts = [(len(lead), (*lead, *ids)) for lead, ids in zip(leads or [()] * len(answers), answers, strict=True)]
        following: dict[tuple[int, ...], dict[int, None]] = {}
        for start, text in texts:
            for slot in range(start, len(text)):
                following.setdefault(text[:slot], {})[text[slot]] = None
        longest, named = max(len(text) for _, text in texts), canvas.params.sampling.logprob_token_ids
        prompt = canvas.params.prompt
        width = min(longest + TRAILING_MASKS, canvas.params.positions - canvas.offset - len(prompt.tail_ids))
        is_cached = self.approximate_cache and canvas.params.denoising.cache == "block"
        samples: dict[tuple[int, ...], SampledToken] = {}
        for turn, (shown, tokens) in enumerate(following.items()):
            # An approximate cache is refreshed once, by a pass whose outputs span those of the later ones.
            slots = range(longest) if is_cached and not turn else [len(shown)]
            rows = range(canvas.offset, canvas.offset + width) if is_cached and turn else None
            sampling = replace(
                canvas.sampling(slots),
                logprob_token_ids=(*named, *tokens),
                constrained=False,
                penalties=canvas.penalties(shown),
            )
            sequence = [*prompt.ids, *shown, *[None] * (width - len(shown)), *prompt.tail_ids]
            pass_ = self.denoiser.pass_over(sequence, canvas.positions(slots), sampling, rows, canvas.params.positions)
            listed = (yield from sampled(pass_))[slots.index(len(shown))].alternatives
            own = slice(len(named), len(named) + len(tokens))
            for token, logprob in listed[own]:
                samples[*shown, token] = SampledToken(token, logprob, listed[: own.start] + listed[own.stop :])
        return [[samples[text[: slot + 1]] for slot in range(start, len(text))] for start, text in texts]
