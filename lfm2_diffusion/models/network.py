"""The one network that all our architectures are: pre-norm layers of a mixer and a gated feed-forward."""

from dataclasses import dataclass
from functools import cached_property

from lfm2_diffusion.backends.operations import Attention, Linear, Mixer, Operations, Rotary, ShortConv, T


@dataclass(frozen=True)
class Layer:
    into_mixer: Linear
    mixer: Mixer
    out_of_mixer: Linear
    gate_up: Linear
    down: Linear


@dataclass(frozen=True, kw_only=True)
class Network:
    embedding: str
    table_rows: int  # of the embedding and the head as stored, filler included
    layers: tuple[Layer, ...]
    head: Linear
    rotary: Rotary

    def forward(self, operations: Operations[T], x: T) -> T:
        for layer, reach in zip(self.layers, self._reaches, strict=True):
            projected = operations.norm_linear(x, layer.into_mixer)
            if isinstance(layer.mixer, Attention):
                mixed = operations.attention(projected, layer.mixer)
            else:
                mixed = operations.short_conv(projected, layer.mixer)
            if reach is not None:
                x, mixed = operations.narrow(x, mixed, reach)
            x = operations.add_linear(x, mixed, layer.out_of_mixer)
            x = operations.add_linear(x, operations.norm_swiglu(x, layer.gate_up), layer.down)
        return operations.head(x, self.head)

    @cached_property
    def _reaches(self) -> list[int | None]:
        """By layer, how far the layers after it look to each side. None while attention is still to come."""
        later = [self.mixers[index + 1 :] for index in range(len(self.layers))]
        return [len(rest) if all(isinstance(mixer, ShortConv) for mixer in rest) else None for rest in later]

    @property
    def mixers(self) -> list[Mixer]:
        return [layer.mixer for layer in self.layers]

    @property
    def linears(self) -> list[Linear]:
        in_layers = [(layer.into_mixer, layer.out_of_mixer, layer.gate_up, layer.down) for layer in self.layers]
        return [*(linear for four in in_layers for linear in four), self.head]

    @property
    def vectors(self) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {
            linear.norm.gain: (linear.inputs,) for linear in self.linears if linear.norm
        }
        for mixer in self.mixers:
            if isinstance(mixer, ShortConv):
                shapes[mixer.taps] = (mixer.channels, 1, 3)
            else:
                shapes |= {norm.gain: (mixer.head_dim,) for norm in (mixer.query_norm, mixer.key_norm) if norm}
        return shapes

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor that a checkpoint of this network holds."""
        matrices = {name: (rows, linear.inputs) for linear in self.linears for name, rows in linear.parts.items()}
        tables = dict.fromkeys((self.embedding, self.head.name), (self.table_rows, self.head.inputs))
        return self.vectors | matrices | tables
