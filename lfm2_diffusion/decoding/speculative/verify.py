"""Speculative decoding: each pass verifies a tree of drafts, and settles at least one token.

Every token is the causal model's own sample, made with the random number that `ar` uses for its slot. Drafts change how
soon the text comes, never what it is (arXiv 2211.17192).
"""

from collections.abc import Sequence
from dataclasses import replace

from lfm2_diffusion.backends.passes import SampledToken, Sampling
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.decoder import Decoder, sampled
from lfm2_diffusion.decoding.denoiser import Denoiser
from lfm2_diffusion.decoding.prefill import Prefill
from lfm2_diffusion.decoding.speculative.masks import CANDIDATES, MaskProposer
from lfm2_diffusion.decoding.speculative.ngram import NgramProposer
from lfm2_diffusion.decoding.speculative.proposer import Proposer, combined
from lfm2_diffusion.decoding.speculative.tree import Branches, Draft, Node, Tree
from lfm2_diffusion.structured.grammar import Matcher

MAX_DRAFTS = 24  # in a row


class SpeculativeDecoder:
    """It counts in rows and reads no clock, so runs repeat. Without a `drafter`, a tree has no masks."""

    def __init__(self, canvas: Canvas, drafter: Denoiser | None, ridge_rows: float) -> None:
        params = canvas.params
        self._canvas, self._drafter, self._ridge_rows = canvas, drafter, ridge_rows
        self._masks = MaskProposer(params.sampling)
        ngram = NgramProposer(params.prompt.ids, params.denoising.prediction_ids)
        canvas.predicted = ngram.predicted
        self._proposers: list[Proposer] = [self._masks, ngram]
        self._settled = 0  # slots, which the proposers have been told

    def write(self) -> Decoder:
        canvas, params, prefill = self._canvas, self._canvas.params, Prefill(self._canvas)
        while (first := self._catch_up()) < len(canvas.ids):
            slots = self._open_run(first)
            drafts = self._drafts(slots - 1)
            self._show_guesses()
            stem = yield from prefill.lead_up_to(first)
            gains = self._masks.gains(params.denoising.block_size - 1)
            branches = Branches(self._drafter, gains) if self._drafter else None
            tree = Tree.best(drafts, branches, self._ridge_rows, slots, params.positions - stem.stop + 1)
            pass_, ahead = tree.lay_out(stem)
            canvas.block = range(first, first + max(ahead) + 1)
            sampling = self._sampling(tree, [first + slot for slot in ahead])
            samples = yield from sampled(replace(pass_, sampling=sampling))

            node = tree.trunk[0]
            while child := self._settle(first + node.depth, samples[node.output], node):
                node = child
            # A draft beside the trunk was run in another place of the KV cache, so the next pass runs it again.
            prefill.length += node.depth - (node in tree.sides)
            guesses = (samples[output] for output in node.guess_outputs)
            self._masks.guesses = dict(enumerate(guesses, first + node.depth + 1))

    def _settle(self, slot: int, sample: SampledToken, node: Node) -> Node | None:
        """Fills the slot, and returns the draft for it if that is accepted."""
        self._canvas.reveal(slot, self._canvas.params.sampling.listed(sample))
        return node.children.get(self._canvas.ids[slot])  # type: ignore[arg-type]  # it is no mask now

    def _catch_up(self) -> int:
        """Tells the proposers what has been settled, and returns the first open slot."""
        ids = self._canvas.ids
        while self._settled < len(ids) and (token := ids[self._settled]) is not None:
            for proposer in self._proposers:
                proposer.append(token)
            self._settled += 1
        return self._settled

    def _open_run(self, first: int) -> int:
        """How many slots are open from `first` on, before any that the caller fixed."""
        ids = self._canvas.ids
        fixed = (slot for slot in range(first, self._canvas.last_fixed + 1) if ids[slot] is not None)
        return next(fixed, len(ids)) - first

    def _drafts(self, most: int) -> list[list[Draft]]:
        """By slot, the likeliest first. Each slot's presume the first of every slot before."""
        drafts: list[list[Draft]] = []
        path: list[int] = []
        matcher, ends = self._canvas.matcher, self._canvas.params.stopping.ids
        while len(path) < min(most, MAX_DRAFTS):
            if matcher.ff_token is None:
                proposal = combined(proposer.propose(path) for proposer in self._proposers)
            else:
                proposal = {matcher.ff_token: 1.0}
            # An end needs no row: the row before it samples it, and nothing follows.
            fitting = [Draft(*one) for one in proposal.items() if one[0] not in ends and matcher.after(one[0])]
            if not fitting:
                break
            drafts.append(sorted(fitting, key=lambda draft: -draft.accept_prob))
            path.append(drafts[-1][0].id)
            matcher = matcher.after(path[-1]) or matcher
        return drafts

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
        top_logprobs = max(sampling.top_logprobs, CANDIDATES if self._drafter else 0)
        return replace(sampling.after_drafts(drafted), bitmasks=bitmasks, top_logprobs=top_logprobs)

    def _show_guesses(self) -> None:
        """The last pass's, in their masks."""
        canvas = self._canvas
        for slot in canvas.masked(canvas.block):
            canvas.samples[slot] = None
        for slot, guess in self._masks.guesses.items():
            canvas.samples[slot] = canvas.params.sampling.listed(guess)
