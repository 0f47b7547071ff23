"""Variants of one text, side by side: how a masked model weighs many answers or lengths in one read of its weights.

The text runs once. A variant is a branch that sees it up to where they part, and runs its own rows from there. That is
exact under block-causal attention. Under full attention it is the approximate cache, which `cache: none` turns off.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from lfm2_diffusion.backends.passes import Pass, Result, Sampling
from lfm2_diffusion.decoding.branches import MAX_BRANCH_ROWS, Branches
from lfm2_diffusion.decoding.decoder import Passes
from lfm2_diffusion.decoding.denoiser import Denoiser
from lfm2_diffusion.decoding.params import DecodeParams

# On the approximate cache, a branch runs so many rows before it parts, and after its last guess. The first must be at
# least the number of convolutions that follow the last attention: see `Pass`.
ROWS_BEFORE, ROWS_AFTER = 2, 16
LEAST_COMMON = 64  # tokens of instructions and examples, from which they are cached without seeing what follows

Text = Sequence[int | None]  # None is a mask


class View(NamedTuple):
    fork: int  # the position up to which it is the common text
    rest: Text
    guessed: Sequence[int]  # places in `rest`


class Views:
    def __init__(self, denoiser: Denoiser, params: DecodeParams, text: Text) -> None:
        self._denoiser, self._params, self._text = denoiser, params, text[: params.positions]
        self._is_cached = bool(denoiser.grid) or params.denoising.cache == "block"
        self._stem = self._whole_text()  # once it has run, it has no rows, and starts where branches do

    def look(
        self, views: Sequence[View], sampling_of: Callable[[slice], Sampling | None] = lambda _: None
    ) -> Passes[list[Result]]:
        """By view, the results for its guessed places. `sampling_of` is given those views that share a pass."""
        passes = [*map(self._alone, views)]
        if self._is_cached and self._stem.stop + max(len(one.ids) for one in passes) > self._params.positions:
            self._is_cached = False  # the KV cache has no room for the text and a branch
            passes = [*map(self._alone, views)]
        found: list[Result] = []
        while waiting := passes[len(found) :]:
            stem = self._stem if self._is_cached else Pass((), 0, (), ())
            branches, outputs = Branches(stem), list[slice]()
            for pass_ in waiting:
                if outputs and branches.stop + len(pass_.ids) > min(
                    stem.stop + MAX_BRANCH_ROWS, self._params.positions
                ):
                    break
                outputs.append(self._add(branches, pass_))
            result = yield branches.pass_(sampling_of(slice(len(found), len(found) + len(outputs))))
            found += [result[own] for own in outputs]
            self._stem = Pass((), stem.stop, (), ())
        return found

    def _whole_text(self) -> Pass:
        stem = self._denoiser.pass_over(self._text, (), Sampling(), capacity=self._params.positions)
        if self._denoiser.grid or (common := self._params.prompt.common) < LEAST_COMMON:
            return stem
        return replace(stem, kv_end=[*[common] * common, *stem.kv_end[common:]], prefix_rows=common)

    def _alone(self, view: View) -> Pass:
        """The view's rows, in the places that they would have without any other."""
        denoiser, grid, capacity = self._denoiser, self._denoiser.grid, self._params.positions
        guessed = [view.fork + place for place in view.guessed]
        first, last = denoiser.row_of(view.fork), denoiser.row_of(guessed[-1])
        if not self._is_cached:
            rows = None
        elif grid:
            rows = range(first - first % grid, last - last % grid + grid)
        else:
            rows = range(max(first - ROWS_BEFORE, 0), last + 1 + ROWS_AFTER)
        return denoiser.pass_over(
            [*self._text[: view.fork], *view.rest][:capacity], guessed, Sampling(), rows, capacity
        )

    def _add(self, branches: Branches, alone: Pass) -> slice:
        size, outputs = self._denoiser.grid or len(alone.ids), list[int]()
        branches.fork(alone.start)
        for at in range(0, len(alone.ids), size):
            within = [row - at for row in alone.outputs if at <= row < at + size]
            outputs += branches.add(alone.ids[at : at + size], within, True, self._denoiser.use_lora)
        return slice(outputs[0], outputs[-1] + 1)
