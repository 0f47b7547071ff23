"""Our passes on the DiffusionGemma of `transformers`. Its encoder fills the KV cache, and its decoder only reads it."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from lfm2_diffusion.backends.passes import NoisePass, Pass, Result, Traits
from lfm2_diffusion.backends.sampler import result_of
from lfm2_diffusion.errors import LoadError

VISION = ("vision_tower", "embed_vision")


@dataclass
class GemmaCache:
    # Sliding layers keep every position too, so that the KV cache can be cut back. Masks make their window.
    states: Any = field(default_factory=transformers.DynamicCache)

    def cut(self, length: int) -> None:
        for layer in self.states.layers:
            layer.keys, layer.values = layer.keys[:, :, :length], layer.values[:, :, :length]


class GemmaBackend:
    kernel = "transformers"

    def __init__(self, folder: Path, dtype: torch.dtype, device: str) -> None:
        try:
            self._network = _load(folder, dtype).to(device)
        except torch.OutOfMemoryError as error:
            raise LoadError("The model does not fit in the GPU's free memory: free some, or use float.") from error
        self._window: int = self._network.config.text_config.sliding_window
        attentions = (layer.self_attn for layer in self._network.model.encoder.language_model.layers)
        cached = sum(2 * attention.k_proj.out_features for attention in attentions)
        self.traits = Traits(ridge_rows=1.0, bytes_per_position=cached * dtype.itemsize, device=device)

    def new_cache(self, positions: int) -> GemmaCache:
        return GemmaCache()

    def copy_cache(self, source: GemmaCache, target: GemmaCache, length: int) -> None:
        target.states = copy.deepcopy(source.states)
        target.cut(length)

    def drop_cache(self, cache: GemmaCache) -> None:
        pass

    def run(self, batch: Sequence[tuple[GemmaCache, Pass]]) -> list[Result]:
        """One by one: the library's batch needs its caches in one tensor."""
        return [result_of(pass_, self._logits(cache, pass_)) for cache, pass_ in batch]

    @torch.no_grad()
    def _logits(self, cache: GemmaCache, pass_: Pass) -> Tensor:
        """Only a `NoisePass` has outputs."""
        if isinstance(pass_, NoisePass):
            return self._decode(cache, pass_)
        assert not pass_.outputs
        self._encode(cache, pass_)
        return torch.empty(0, self._network.config.text_config.vocab_size)

    def _encode(self, cache: GemmaCache, pass_: Pass) -> None:
        cache.cut(pass_.start)
        ids, positions, kv_end = self._rows(pass_)
        # A bidirectional span is whole to each of its rows, even where it is wider than the window.
        span_starts = pass_.start + torch.searchsorted(kv_end, kv_end)
        masks = self._masks(torch.minimum(positions - self._window + 1, span_starts), kv_end)
        self._network.model.encoder.language_model(
            input_ids=ids[None], position_ids=positions[None], attention_mask=masks, cache=cache.states
        )

    def _decode(self, cache: GemmaCache, pass_: NoisePass) -> Tensor:
        cache.cut(pass_.start)
        ids, positions, kv_end = self._rows(pass_)
        logits: Tensor = self._network(
            decoder_input_ids=ids[None],
            decoder_position_ids=positions[None],
            # Every row has the window of the first.
            decoder_attention_mask=self._masks(positions[:1] - self._window + 1, kv_end),
            self_conditioning_logits=None
            if pass_.self_conditioning_logits is None
            else pass_.self_conditioning_logits[None].to(self._network.dtype),
            cache=cache.states,
        ).logits[0]
        return logits

    def _rows(self, pass_: Pass) -> Tensor:
        """[3, rows]: ids, positions, kv_end."""
        return torch.tensor([pass_.ids, range(pass_.start, pass_.stop), pass_.kv_end], device=self.traits.device)

    def _masks(self, window_starts: Tensor, kv_end: Tensor) -> dict[str, Tensor]:
        """By kind of layer, [1, 1, rows, keys]: true where a row sees."""
        keys = torch.arange(int(kv_end[-1]), device=kv_end.device)
        full = keys < kv_end[None, None, :, None]
        return {"full_attention": full, "sliding_attention": full & (keys >= window_starts[:, None])}


def _load(folder: Path, dtype: torch.dtype) -> Any:
    """The text network. The library would make up a tensor that is missing or of the wrong shape."""
    library: Any = transformers  # its annotations do not cover these calls
    library.logging.disable_progress_bar()
    library.logging.set_verbosity_error()
    try:
        network, report = library.DiffusionGemmaForBlockDiffusion.from_pretrained(
            folder,
            dtype=dtype,
            attn_implementation="sdpa",
            use_safetensors=True,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    except Exception as error:  # the library's checks share no base class
        cause = " ".join(str(error).split())[:200]
        raise LoadError(f"transformers cannot load this checkpoint ({cause}): fetch its files again.") from error
    faults = {
        "is missing": report["missing_keys"],
        "has the wrong shape": [name for name, *_ in report["mismatched_keys"]],
        "has no place in the network": report["unexpected_keys"],
    }
    for fault, names in faults.items():
        if text := [name for name in names if not any(part in name for part in VISION)]:
            mend = "the weights and the config are not of one model, so fetch both again"
            raise LoadError(f"The tensor {min(text)} {fault}: {mend}.")
    for part in VISION:
        delattr(network.model.encoder, part)
    return network
