"""Speculative decoding: each pass verifies a tree of drafts, and settles at least one token.

Every token is the causal model's own sample, made with the random number that `ar` uses for its slot. Drafts change how
soon the text comes, never what it is (arXiv 2211.17192).
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from lfm2_diffusion.backends.passes import SampledToken, Sampling, Traits
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.causal.speculative.budget import RowBudget
from lfm2_diffusion.decoding.causal.speculative.masks import LISTED, MaskProposer
from lfm2_diffusion.decoding.causal.speculative.ngram import NgramProposer
from lfm2_diffusion.decoding.causal.speculative.proposer import Proposer, combined
from lfm2_diffusion.decoding.causal.speculative.rescoring import DraftStatistics, FeatureReader, RescoringProposer
from lfm2_diffusion.decoding.causal.speculative.tree import Draft, Drafting, Node, Path, Tree
from lfm2_diffusion.decoding.decoder import Decoder, sampled
from lfm2_diffusion.decoding.denoiser import Denoiser
from lfm2_diffusion.decoding.params import DecodeParams
from lfm2_diffusion.decoding.prefill import Prefill
from lfm2_diffusion.structured.grammar import Matcher

MORE_PROPOSERS: list[Callable[[DecodeParams], Proposer]] = []  # each answer of every causal model gets one of each


class SpeculativeDecoder:
    """Without a `drafter`, a tree has no masks."""

    def __init__(
        self, canvas: Canvas, drafter: Denoiser | None, statistics: DraftStatistics | None, traits: Traits
    ) -> None:
        params = canvas.params
        self._canvas, self._drafter, self._budget = canvas, drafter, RowBudget(traits)
        self._masks = MaskProposer(params.sampling)
        ngram = NgramProposer(params.prompt.ids, params.denoising.prediction_ids)
        canvas.predicted = ngram.predicted
        own: list[Proposer] = [self._masks, ngram]
        if statistics:
            reader = FeatureReader(statistics.evidence, self._masks, ngram, params.prompt.ids)
            own = [RescoringProposer(reader, statistics.scorer)]
        self._proposers = [*own, *(make(params) for make in MORE_PROPOSERS)]
        self._settled = 0  # the number of slots that the proposers have been told of

    def write(self) -> Decoder:
        canvas, params, prefill = self._canvas, self._canvas.params, Prefill(self._canvas)
        while (first := self._catch_up()) < len(canvas.ids):
            self._show_guesses()
            stem = yield from prefill.lead_up_to(first)
            tree, matchers = self._tree(first, params.positions - stem.stop + 1)
            pass_, ahead = tree.lay_out(stem)
            canvas.block = range(first, first + max(ahead) + 1)
            sampling = self._sampling(tree, matchers, [first + slot for slot in ahead])
            samples = yield from sampled(replace(pass_, sampling=sampling))

            accepted = [node := tree.trunk[0]]
            while child := self._settle(first + len(node.path), samples[node.output], node):
                accepted.append(node := child)
            # A side was run in another place of the KV cache, so the next pass runs it again.
            prefill.length += sum(one in tree.trunk for one in accepted[1:])
            self._budget.record(tree.rows, sum(one.reach for one in tree.drafted), len(accepted) - 1)
            if last := next((one for one in reversed(accepted) if one.guesses), None):
                guesses = [samples[output] for output in last.guess_outputs]
                self._masks.take(first + len(last.path), samples[last.output], guesses)

    def _tree(self, first: int, room: int) -> tuple[Tree, dict[Path, Matcher]]:
        """In a KV cache with `room` for so many rows. Returns the grammar's matcher after each of its paths too."""
        canvas, params = self._canvas, self._canvas.params
        matchers: dict[Path, Matcher] = {(): canvas.matcher}
        price = self._budget.price(canvas.load, canvas.offset + first)

        def drafts_after(path: Path, least: float) -> list[Draft]:
            if (forced := matchers[path].ff_token) is None:
                proposal = combined(proposer.propose(path, least) for proposer in self._proposers)
            else:
                proposal = {forced: 1.0}
            drafts = []
            for token, accept_prob in proposal.items():
                # An end needs no row: the row before it samples it, and nothing follows.
                if accept_prob >= least and token not in params.stopping.ids and (after := matchers[path].after(token)):
                    matchers[*path, token] = after
                    drafts.append(Draft(token, accept_prob))
            return sorted(drafts, key=lambda draft: -draft.accept_prob)

        gains = self._masks.gains(params.denoising.block_size - 1)
        drafting = Drafting(self._drafter, gains) if self._drafter else None
        while (tree := Tree.at_price(price, drafts_after, drafting, self._open_run(first))).rows > room:
            price *= 1.25
        return tree, matchers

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

    def _sampling(self, tree: Tree, matchers: dict[Path, Matcher], slots: Sequence[int]) -> Sampling:
        nodes = (tree.trunk[0], *tree.drafted)
        paths = {node.output: node.path for node in nodes}
        sampling = self._canvas.sampling(slots, drafted=[paths.get(output, ()) for output in range(len(slots))])
        bitmasks = list(sampling.bitmasks)
        for output, path in paths.items():
            bitmasks[output] = matchers[path].bitmask or bitmasks[output]
        top_logprobs = max(sampling.top_logprobs, LISTED if any(node.guesses for node in nodes) else 0)
        return replace(sampling, bitmasks=bitmasks, top_logprobs=top_logprobs)

    def _show_guesses(self) -> None:
        """Puts the last pass's guesses into their masks."""
        canvas = self._canvas
        for slot in canvas.masked(canvas.block):
            canvas.samples[slot] = None
        for slot, guess in self._masks.guesses.items():
            canvas.samples[slot] = canvas.params.sampling.listed(guess)
