"""Denoising out of order, which the causal model verifies in the same pass.

    text so far   the big   ░ fox ░ ░ ░
    settled       run       window

A revealed token is a draft until no mask is left of it. It is then in the run, whose causal rows verify it. The window
slides on behind the run: its rows see the text before them and each other, and guess every mask.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count, takewhile

from lfm2_diffusion.backends.passes import Pass, SampledToken, Sampling
from lfm2_diffusion.decoding.branches import Branches
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.decoder import Decoder, sampled
from lfm2_diffusion.decoding.denoiser import Denoiser
from lfm2_diffusion.decoding.orders import Guess
from lfm2_diffusion.decoding.params import SamplingParams
from lfm2_diffusion.decoding.prefill import Prefill
from lfm2_diffusion.decoding.unmask import pick_guesses
from lfm2_diffusion.structured.grammar import Matcher

CANDIDATES = 8  # tokens that the causal model and the denoiser each list for the first mask
REACH = 2  # masks that a confident guess may follow: on smol, half of such guesses are accepted, and a quarter at 3
STEERING = 3  # the weight of the denoiser against the causal model, where it alone sees a draft to lead up to
LEAST_LEFT = 0.3  # the least probability that is renormalised, after a mask loses the tokens of its neighbours
PATIENCE = 2  # passes in a row that may settle nothing, so that no order takes many passes a token


class VerifiedDenoising:
    def __init__(self, canvas: Canvas, denoiser: Denoiser) -> None:
        self._canvas, self._params, self._denoiser = canvas, canvas.params, denoiser
        self._listed, self._likeliest = canvas.params.sampling.listed, canvas.params.sampling.likeliest
        self._neighbour_rule = canvas.params.denoising.neighbour_rule
        self._paced = 0  # passes in which the denoiser has revealed
        self._waited = 0
        self._orphans: set[int] = set()  # drafts behind a rejected token: the next pass guesses them again

    def write(self, prefill: Prefill, stop: int) -> Decoder:
        """Settles the slots below `stop`. None after the first mask may be fixed."""
        canvas, params = self._canvas, self._params
        while (first := canvas.first_mask()) is not None and first < stop:
            stem = yield from prefill.lead_up_to(first)
            run, matchers = self._run(first)
            start = first + len(run)
            room = params.positions - stem.stop - len(run) - 1  # the lead's row is run twice
            width = min(max(params.denoising.block_size - 1, 1), stop - start, room)  # the lead is one of the block
            if start in canvas.drafts:  # the grammar rules it out, so there is nothing to guess behind it
                width = 0
            window, verified = range(start, start + width), range(first, min(start + 1, stop))
            masks = [slot for slot in window if slot not in canvas.drafts or slot in self._orphans]
            canvas.block = range(first, max(window.stop, verified.stop))
            pass_ = self._lay_out(stem, run[: len(verified) - 1], window, masks)
            samples = yield from sampled(replace(pass_, sampling=self._sampling(verified, masks, run, matchers)))

            targets = samples[: len(verified)]
            guesses = self._note(dict(zip(masks, samples[len(verified) :], strict=True)), targets[-1])
            accepted = self._verify(first, run, targets)
            prefill.length += min(accepted, len(verified) - 1)
            if accepted == len(run) and start < stop and canvas.ids[start] is None:
                self._denoise(start, targets[-1], {slot: guesses[slot] for slot in masks if slot not in self._orphans})
            self._orphans = set(canvas.drafts) if accepted < len(run) else set()
            self._waited = self._waited + 1 if canvas.ids[first] is None else 0

    def _run(self, first: int) -> tuple[list[int], list[Matcher]]:
        """The drafts from `first` to a mask or a misfit, and the grammar's matcher before and after each."""
        drafts, run, matchers = self._canvas.drafts, list[int](), [self._canvas.matcher]
        for slot in takewhile(drafts.__contains__, count(first)):
            if not (matcher := matchers[-1].after(drafts[slot])):
                break
            run.append(drafts[slot])
            matchers.append(matcher)
        return run, matchers

    def _lay_out(self, stem: Pass, run: Sequence[int], window: range, masks: Sequence[int]) -> Pass:
        """`stem` ends in the last settled token. The window's rows begin with the last causal one again, as a lead."""
        branches = Branches(stem)
        branches.add(run, range(len(run)))
        if window:
            slots = [None if slot in masks else self._canvas.drafts[slot] for slot in window]
            block, guessing = self._denoiser.window([*stem.ids, *run][-1], slots)
            branches.fork(branches.stop - 1).add(block, guessing, both_ways=True, use_lora=self._denoiser.use_lora)
        return branches.pass_(None)

    def _sampling(self, verified: range, masks: Sequence[int], run: list[int], matchers: list[Matcher]) -> Sampling:
        """A causal row draws with the random number that `ar` has for its slot."""
        params, slots = self._params, [*verified, *masks]
        sampling = self._canvas.sampling(slots, drafted=[run[: slot - verified.start] for slot in slots])
        by_slot = dict(zip(verified, matchers, strict=False))
        bitmasks = [
            (by_slot[slot].bitmask if slot in by_slot else None) or usual
            for slot, usual in zip(slots, sampling.bitmasks, strict=True)
        ]
        return replace(
            sampling,
            top_logprobs=max(sampling.top_logprobs, CANDIDATES),
            bitmasks=bitmasks,
            draft_ids=[*run, *[None] * (len(slots) - len(run))] if params.denoising.tolerance < 1 else (),
            tolerance=params.denoising.tolerance,
        )

    def _note(self, guesses: dict[int, SampledToken], target: SampledToken) -> dict[int, SampledToken]:
        """Masks the orphans that the denoiser no longer wants, and gives each mask its guess."""
        canvas = self._canvas
        canvas.show(
            {slot: token for slot, token in canvas.drafts.items() if slot not in guesses or guesses[slot].id == token}
        )
        guesses = {slot: guess for slot, guess in guesses.items() if slot not in canvas.drafts}
        if self._neighbour_rule and guesses:
            guesses = _without_echoes(guesses, canvas.drafts | {min(guesses): target.id}, self._params.sampling)
        for slot, guess in guesses.items():
            canvas.samples[slot] = self._listed(guess)
        return guesses

    def _verify(self, first: int, run: Sequence[int], targets: Sequence[SampledToken]) -> int:
        """Settles the run up to its first rejected token, which the causal sample replaces. Counts the accepted."""
        canvas = self._canvas
        for accepted, (draft, target) in enumerate(zip(run, targets, strict=False)):
            canvas.reveal(first + accepted, self._listed(target))
            if canvas.ids[first + accepted] != draft:
                return accepted
        return len(run)

    def _denoise(self, start: int, target: SampledToken, guesses: dict[int, SampledToken]) -> None:
        """`start` is the first mask, and `target` the causal model's sample for it."""
        canvas, params = self._canvas, self._params
        if not guesses:
            canvas.reveal(start, self._listed(target))
            return
        # Only the causal model ends an answer, and nothing is revealed past an end that the denoiser expects.
        slots = takewhile(lambda slot: slot == start or guesses[slot].id not in params.stopping.ids, guesses)
        noted = [Guess.of(slot, guesses[slot], self._likeliest(guesses[slot])) for slot in slots]
        leading = self._leading(target, guesses[start])
        # The first mask is only as sure as the less sure of the two that choose for it.
        noted[0] = noted[0]._replace(confidence=min(noted[0].confidence, math.exp(leading.logprob)))
        doubtful = _doubtful(list(guesses), canvas.drafts) if self._neighbour_rule else set()
        is_due = self._waited >= PATIENCE or canvas.frontier is not None or leading.id in params.stopping.ids
        picked = pick_guesses(params, noted, self._quota(), start if is_due else None, doubtful)

        drafts = {slot: guesses[slot].id for slot in picked if slot != start}
        if start in picked and leading.id != target.id:  # the next pass verifies it against `top_p` and the like
            drafts[start], canvas.samples[start] = leading.id, self._listed(leading)
        drafts = canvas.drafts | drafts
        if start in picked and drafts.get(start + 1) == leading.id and self._neighbour_rule:  # it stood one slot off
            del drafts[start + 1]
        canvas.show(drafts)
        if start in picked and leading.id == target.id:
            canvas.reveal(start, self._listed(target))

    def _leading(self, target: SampledToken, guess: SampledToken) -> SampledToken:
        """The token for the first mask: of those that the causal model tolerates, the denoiser's favourite."""
        params = self._params
        if params.denoising.tolerance == 1 or target.id in params.stopping.ids:
            return target
        likeliest, liked = self._likeliest(target), dict(self._likeliest(guess))
        least, unlisted = likeliest[0][1] + math.log(params.denoising.tolerance), min(liked.values())
        tolerated = {
            token: logprob for token, logprob in likeliest if logprob >= least and token not in params.stopping.ids
        }
        if params.sampling.temperature:
            token = guess.id
        else:
            weight = STEERING if self._canvas.drafts else 1
            token = max(
                tolerated, key=lambda one: tolerated[one] + weight * liked.get(one, unlisted), default=target.id
            )
        return target._replace(id=token, logprob=tolerated[token]) if token in tolerated else target

    def _quota(self) -> int:
        """The pace at which `steps` would fill the canvas."""
        slots, steps = len(self._canvas.ids), self._params.denoising.steps
        self._paced += 1
        return max(self._paced * slots // steps - (self._paced - 1) * slots // steps, 1)


def _without_echoes(
    guesses: Mapping[int, SampledToken], known: Mapping[int, int], sampling: SamplingParams
) -> dict[int, SampledToken]:
    """Masks do not know of each other, so several near one word all guess it. The surest keeps it.

    A guess's probability is then among the tokens that are left to it.
    """
    taken, distinct, first = dict(known), dict(guesses), min(guesses)
    for slot in sorted(guesses.keys() - {first}, key=lambda slot: -guesses[slot].logprob):
        guess, near = guesses[slot], {taken.get(other) for other in range(slot - REACH, slot + REACH + 1)}
        likeliest = sampling.likeliest(guess)
        token, logprob = next((one for one in (guess[:2], *likeliest) if one[0] not in near), guess[:2])
        left = 1 - sum(math.exp(value) for other, value in likeliest if other in near - {token})
        taken[slot], distinct[slot] = token, guess._replace(id=token, logprob=logprob - math.log(max(left, LEAST_LEFT)))
    return distinct


def _doubtful(masks: Sequence[int], drafts: Mapping[int, int]) -> set[int]:
    """Where a guess is less sure than its probability says: behind many masks, or leaning on a draft."""
    return {*masks[REACH + 1 :], *(slot for slot in masks[1:] if slot - 1 in drafts or slot + 1 in drafts)}
