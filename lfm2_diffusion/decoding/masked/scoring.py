"""How a masked model scores answers: by the chain rule, so each token has a view in which the later ones are masks.

Reading all of an answer's tokens from one view of masks would be cheaper, and is much less often right.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import cast

from lfm2_diffusion.backends.passes import SampledToken, Sampling
from lfm2_diffusion.decoding.decoder import Passes
from lfm2_diffusion.decoding.denoiser import Denoiser
from lfm2_diffusion.decoding.masked.views import View, Views
from lfm2_diffusion.decoding.params import DecodeParams
from lfm2_diffusion.decoding.ranking import Ids, Probe, Row, Scorer, listing, row_of

OPEN_MASKS = 3  # stand for the rest of an answer whose length is not known


class MaskedScorer(Scorer):
    rows_a_round = 24

    def __init__(self, denoiser: Denoiser, params: DecodeParams) -> None:
        self._params = params
        self._views = Views(denoiser, params, [*params.prompt.ids, *[None] * OPEN_MASKS, *params.prompt.tail_ids])

    def rows(self, probes: Sequence[Probe]) -> Passes[list[list[Row]]]:
        asked = [[self._view(probe, depth) for depth in probe.depths] for probe in probes]
        wanted = defaultdict[View, set[int]](set)
        for probe, own in zip(probes, asked, strict=True):
            for view, ids in zip(own, probe.wanted, strict=True):
                wanted[view].update(ids)
        views = [*wanted]

        def sampling_of(group: slice) -> Sampling:
            written = [cast(Ids, view.rest[: view.guessed[0]]) for view in views[group]]
            return listing([wanted[view] for view in views[group]], written, self._params.sampling.penalties)

        results = cast(list[list[SampledToken]], (yield from self._views.look(views, sampling_of)))
        rows = {view: row_of(sample) for view, [sample] in zip(views, results, strict=True)}
        return [[rows[view] for view in own] for own in asked]

    def _view(self, probe: Probe, depth: int) -> View:
        prompt, shown = self._params.prompt, (*probe.lead, *probe.ids[:depth])
        hidden = [None] * OPEN_MASKS if probe.ending is None else [*[None] * (len(probe.ids) - depth), *probe.ending]
        return View(len(prompt.ids), (*shown, *hidden, *prompt.tail_ids), range(len(shown), len(shown) + 1))
