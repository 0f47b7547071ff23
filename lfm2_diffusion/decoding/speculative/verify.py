"""Draft by diffusion, check from the left: one pass a round, which settles at least one token.

Every token is the causal model's own choice, made with the random number that `ar` uses for its slot. Drafts change how
soon the text comes, never what it is (arXiv 2211.17192).
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from lfm2_diffusion.backends.passes import Choice, Sampling
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.prefill import Prefix
from lfm2_diffusion.decoding.schemes.scheme import Decoder
from lfm2_diffusion.decoding.speculative.ngram import Lookup
from lfm2_diffusion.decoding.speculative.tree import Bounds, Draft, Node, Tree
from lfm2_diffusion.structured.grammar import Cursor

CANDIDATES = 4  # of the denoiser's, for a slot
MAX_DRAFTS = 24  # in a row
SOFTNESS = 0.9  # a guess is kept a little more often than its probability says: at this power of it
USUAL_ODDS = 0.45  # of a guess, before an answer has shown any
LEARNING, FORGETTING = 0.1, 0.01  # how far a round moves those odds: to its guesses', or back if it has none


class Speculation:
    """It counts in rows and reads no clock, so runs repeat."""

    def __init__(self, canvas: Canvas, shifted: bool, free_rows: float) -> None:
        plan = canvas.plan
        self._canvas, self._shifted, self._free_rows = canvas, shifted, free_rows
        self._lookup = Lookup(plan.prompt_ids, plan.prediction_ids)
        self._odds = USUAL_ODDS

    def write(self, prefix: Prefix) -> Decoder:
        canvas, plan, stop = self._canvas, self._canvas.plan, len(self._canvas.ids)
        guesses: list[Choice] = []
        while (first := self._catch_up()) < stop:
            drafts = self._drafts(guesses, stop - first - 1)
            self._show(first, guesses)
            stem = yield from prefix.lead_up_to(first)
            bounds = Bounds(stop - first, plan.positions - stem.stop + 1)
            tree = Tree.best(drafts, self._gains(guesses), self._shifted, self._free_rows, bounds)
            pass_, slots = tree.lay_out(stem, canvas.mask_id, self._shifted)
            canvas.block = range(first, first + max(slots) + 1)
            choices = yield replace(pass_, sampling=self._sampling(tree, [first + slot for slot in slots]))

            node = tree.trunk[0]
            while child := self._settle(first + node.depth, choices[node.output], node):
                node = child
            # A draft beside the trunk was run in another place of the cache, so the next pass runs it again.
            prefix.length += node.depth - (node in tree.sides)
            forced = self._catch_up() - (first + node.depth + 1)
            guesses = [choices[output] for output in node.guess_outputs[forced:]]

    def _settle(self, slot: int, choice: Choice, node: Node) -> Node | None:
        """Fills the slot, and returns the draft for it if that is kept."""
        self._canvas.reveal(slot, self._canvas.listed(choice))
        return node.children.get(self._canvas.ids[slot])  # type: ignore[arg-type]  # it is no mask now

    def _catch_up(self) -> int:
        """Gives the lookup what has been settled, and returns the first open slot."""
        canvas, lookup = self._canvas, self._lookup
        while lookup.length < len(canvas.ids) and (token := canvas.ids[lookup.length]) is not None:
            lookup.append(token)
        canvas.predicted = lookup.predicted
        return lookup.length

    def _drafts(self, guesses: Sequence[Choice], room: int) -> list[list[Draft]]:
        """By slot, what the denoiser and the lookup propose, if the first draft of each slot before is right."""
        plan, lookup = self._canvas.plan, self._lookup
        drafts: list[list[Draft]] = []
        matches, cursor = lookup.matches, self._canvas.cursor
        before = self._canvas.ids[lookup.length - 1] if lookup.length else None
        for ahead in range(min(room, MAX_DRAFTS)):
            proposed = self._guessed(guesses[ahead], before) if ahead < len(guesses) else {}
            if found := lookup.best(matches):
                token, odds = found
                guess = proposed.pop(token, Draft(token, 0.0))
                proposed = {other: draft._replace(odds=draft.odds * (1 - odds)) for other, draft in proposed.items()}
                proposed[token] = guess._replace(odds=1 - (1 - odds) * (1 - guess.odds))
            if cursor.forced is not None:
                proposed = {cursor.forced: Draft(cursor.forced, 1.0)}
            # An end needs no row: the row before it chooses it, and nothing follows.
            open_ended = [one for one in proposed.values() if one.id not in plan.ending.ids and cursor.after(one.id)]
            if not open_ended:
                break
            drafts.append(sorted(open_ended, key=lambda draft: -draft.odds))
            before = drafts[-1][0].id
            matches, cursor = lookup.after(matches, before), cursor.after(before) or cursor
        return drafts

    def _gains(self, guesses: Sequence[Choice]) -> list[float]:
        """What a branch's first, second, ... guess should add to the next pass, by how sure the last were."""
        if guesses:
            self._odds += LEARNING * (fmean(_odds(guess.logprob) for guess in guesses) - self._odds)
        else:
            self._odds += FORGETTING * (USUAL_ODDS - self._odds)
        return [self._odds**ahead for ahead in range(1, self._canvas.plan.block_size)]

    def _guessed(self, guess: Choice, before: int | None) -> dict[int, Draft]:
        """A mask does not know the token before it, and often says that one again."""
        likeliest = guess.alternatives[len(self._canvas.plan.watched_ids) :][:CANDIDATES]
        return {token: Draft(token, _odds(logprob)) for token, logprob in (guess[:2], *likeliest) if token != before}

    def _sampling(self, tree: Tree, slots: Sequence[int]) -> Sampling:
        sampling = self._canvas.sampling(slots)
        allowed, drafted = list(sampling.allowed), [tuple[int, ...]()] * len(slots)
        nodes: list[tuple[Node, Cursor | None]] = [(tree.trunk[0], self._canvas.cursor)]
        for node, cursor in nodes:
            assert cursor, "every draft fits"
            allowed[node.output] = cursor.allowed or allowed[node.output]
            for token, child in node.children.items():
                nodes.append((child, cursor.after(token)))
                drafted[child.output] = (*drafted[node.output], token)
        alternatives = max(sampling.alternatives, CANDIDATES)
        return replace(sampling.after_drafts(drafted), allowed=allowed, alternatives=alternatives)

    def _show(self, first: int, guesses: Sequence[Choice]) -> None:
        """The last pass's guesses, in their masks."""
        canvas = self._canvas
        for slot in canvas.masked(canvas.block):
            canvas.choices[slot] = None
        for slot, guess in enumerate(guesses, first):
            canvas.choices[slot] = canvas.listed(guess)


def _odds(logprob: float) -> float:
    return math.exp(logprob * SOFTNESS)
