"""What the schemes without a causal mode share: reads, labels and gaps need only their `Sight`."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import partial

from lfm2_diffusion.backends.passes import Traits
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.decoding.denoiser import Sight
from lfm2_diffusion.decoding.schemes.reading import read
from lfm2_diffusion.decoding.schemes.scheme import Decoder, Scheme
from lfm2_diffusion.models.config import ModelConfig
from lfm2_diffusion.tasks import infill as gaps
from lfm2_diffusion.tasks import choice as labels


@dataclass(frozen=True, kw_only=True)
class Masked(Scheme):
    shifted: bool = False

    @property
    def sight(self) -> Sight:
        return Sight(self.shifted)

    @abstractmethod
    def denoise(self, config: ModelConfig, canvas: Canvas) -> Decoder: ...

    def decoder(self, config: ModelConfig, canvas: Canvas, traits: Traits) -> Decoder:
        if canvas.plan.read.read_only:
            return read(config, canvas, partial(self.sight.read, canvas))
        if canvas.plan.labels:
            return labels.choose(canvas, partial(self.sight.score, canvas), config.eos_token_ids[0])
        if canvas.plan.gaps:
            return gaps.fill(canvas, partial(gaps.by_confidence, canvas, self.sight), config.eos_token_ids[0])
        return self.denoise(config, canvas)
