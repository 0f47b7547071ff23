"""Draft by diffusion, check from the left: one pass a round, which settles at least one token.

Every token is the causal model's own choice, made with the random number that `ar` uses for its slot. Drafts change how
soon the text comes, never what it is (arXiv 2211.17192).
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from lfm2_diffusion.backends.passes import SampledToken, Sampling
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.prefill import Prefill
from lfm2_diffusion.decoding.schemes.scheme import Decoder
from lfm2_diffusion.decoding.speculative.ngram import NgramProposer
from lfm2_diffusion.decoding.speculative.tree import Bounds, Draft, Node, Tree
from lfm2_diffusion.structured.grammar import Matcher

CANDIDATES = 4  # of the denoiser's, for a slot
MAX_DRAFTS = 24  # in a row
SOFTNESS = 0.9  # a guess is kept a little more often than its probability says: at this power of it
USUAL_ACCEPT_PROB = 0.45  # of a guess, before an answer has shown any
LEARNING, FORGETTING = 0.1, 0.01  # how far a round moves those odds: to its guesses', or back if it has none


class SpeculativeDecoder:
    """It counts in rows and reads no clock, so runs repeat."""

    def __init__(self, canvas: Canvas, shifted: bool, ridge_rows: float) -> None:
        plan = canvas.plan
        self._canvas, self._shifted, self._ridge_rows = canvas, shifted, ridge_rows
        self._ngram = NgramProposer(plan.prompt_ids, plan.prediction_ids)
        self._accept_prob = USUAL_ACCEPT_PROB

    def write(self, prefill: Prefill) -> Decoder:
        canvas, plan, stop = self._canvas, self._canvas.plan, len(self._canvas.ids)
        guesses: list[SampledToken] = []
        while (first := self._catch_up()) < stop:
            drafts = self._drafts(guesses, stop - first - 1)
            self._show(first, guesses)
            stem = yield from prefill.lead_up_to(first)
            bounds = Bounds(stop - first, plan.positions - stem.stop + 1)
            tree = Tree.best(drafts, self._gains(guesses), self._shifted, self._ridge_rows, bounds)
            pass_, slots = tree.lay_out(stem, canvas.mask_id, self._shifted)
            canvas.block = range(first, first + max(slots) + 1)
            samples = yield replace(pass_, sampling=self._sampling(tree, [first + slot for slot in slots]))

            node = tree.trunk[0]
            while child := self._settle(first + node.depth, samples[node.output], node):
                node = child
            # A draft beside the trunk was run in another place of the cache, so the next pass runs it again.
            prefill.length += node.depth - (node in tree.sides)
            forced = self._catch_up() - (first + node.depth + 1)
            guesses = [samples[output] for output in node.guess_outputs[forced:]]

    def _settle(self, slot: int, sample: SampledToken, node: Node) -> Node | None:
        """Fills the slot, and returns the draft for it if that is kept."""
        self._canvas.reveal(slot, self._canvas.listed(sample))
        return node.children.get(self._canvas.ids[slot])  # type: ignore[arg-type]  # it is no mask now

    def _catch_up(self) -> int:
        """Gives the lookup what has been settled, and returns the first open slot."""
        canvas, ngram = self._canvas, self._ngram
        while ngram.length < len(canvas.ids) and (token := canvas.ids[ngram.length]) is not None:
            ngram.append(token)
        canvas.predicted = ngram.predicted
        return ngram.length

    def _drafts(self, guesses: Sequence[SampledToken], room: int) -> list[list[Draft]]:
        """By slot, what the denoiser and the lookup propose, if the first draft of each slot before is right."""
        plan, ngram = self._canvas.plan, self._ngram
        drafts: list[list[Draft]] = []
        matches, matcher = ngram.matches, self._canvas.matcher
        before = self._canvas.ids[ngram.length - 1] if ngram.length else None
        for ahead in range(min(room, MAX_DRAFTS)):
            proposed = self._guessed(guesses[ahead], before) if ahead < len(guesses) else {}
            if found := ngram.best(matches):
                token, accept_prob = found
                guess = proposed.pop(token, Draft(token, 0.0))
                proposed = {
                    other: draft._replace(accept_prob=draft.accept_prob * (1 - accept_prob))
                    for other, draft in proposed.items()
                }
                proposed[token] = guess._replace(accept_prob=1 - (1 - accept_prob) * (1 - guess.accept_prob))
            if matcher.ff_token is not None:
                proposed = {matcher.ff_token: Draft(matcher.ff_token, 1.0)}
            # An end needs no row: the row before it chooses it, and nothing follows.
            open_ended = [one for one in proposed.values() if one.id not in plan.stopping.ids and matcher.after(one.id)]
            if not open_ended:
                break
            drafts.append(sorted(open_ended, key=lambda draft: -draft.accept_prob))
            before = drafts[-1][0].id
            matches, matcher = ngram.after(matches, before), matcher.after(before) or matcher
        return drafts

    def _gains(self, guesses: Sequence[SampledToken]) -> list[float]:
        """What a branch's first, second, ... guess should add to the next pass, by how sure the last were."""
        if guesses:
            self._accept_prob += LEARNING * (
                fmean(_accept_prob(guess.logprob) for guess in guesses) - self._accept_prob
            )
        else:
            self._accept_prob += FORGETTING * (USUAL_ACCEPT_PROB - self._accept_prob)
        return [self._accept_prob**ahead for ahead in range(1, self._canvas.plan.block_size)]

    def _guessed(self, guess: SampledToken, before: int | None) -> dict[int, Draft]:
        """A mask does not know the token before it, and often says that one again."""
        likeliest = guess.alternatives[len(self._canvas.plan.logprob_token_ids) :][:CANDIDATES]
        return {
            token: Draft(token, _accept_prob(logprob)) for token, logprob in (guess[:2], *likeliest) if token != before
        }

    def _sampling(self, tree: Tree, slots: Sequence[int]) -> Sampling:
        sampling = self._canvas.sampling(slots)
        bitmasks, drafted = list(sampling.bitmasks), [tuple[int, ...]()] * len(slots)
        nodes: list[tuple[Node, Matcher | None]] = [(tree.trunk[0], self._canvas.matcher)]
        for node, matcher in nodes:
            assert matcher, "every draft fits"
            bitmasks[node.output] = matcher.bitmask or bitmasks[node.output]
            for token, child in node.children.items():
                nodes.append((child, matcher.after(token)))
                drafted[child.output] = (*drafted[node.output], token)
        alternatives = max(sampling.top_logprobs, CANDIDATES)
        return replace(sampling.after_drafts(drafted), bitmasks=bitmasks, top_logprobs=alternatives)

    def _show(self, first: int, guesses: Sequence[SampledToken]) -> None:
        """The last pass's guesses, in their masks."""
        canvas = self._canvas
        for slot in canvas.masked(canvas.block):
            canvas.samples[slot] = None
        for slot, guess in enumerate(guesses, first):
            canvas.samples[slot] = canvas.listed(guess)


def _accept_prob(logprob: float) -> float:
    return math.exp(logprob * SOFTNESS)
