"""A checkpoint that has been read and checked, before a backend runs it, and the families that read one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from lfm2_diffusion.backends.backend import Backend
from lfm2_diffusion.backends.network import Network
from lfm2_diffusion.models import conversion
from lfm2_diffusion.models.config import ModelConfig
from lfm2_diffusion.models.files import TensorFiles
from lfm2_diffusion.models.lora import Lora
from lfm2_diffusion.models.source import Source
from lfm2_diffusion.models.weights import CheckpointWeights
from lfm2_diffusion.text.chat import ChatTemplate
from lfm2_diffusion.text.tokenizer import Tokenizer

HEAD = "lm_head.weight"

# What a model is wanted for. All but the first need a `Checkpoint`.
Use = Literal["answers", "int8", "check", "bench", "convert"]


@dataclass(frozen=True, kw_only=True)
class Model(ABC):
    config: ModelConfig
    tokenizer: Tokenizer
    chat: ChatTemplate
    files: tuple[Path, ...]  # all that the network's numbers come from

    @property
    def revision(self) -> str | None:
        """The commit, if it came from the Hub."""
        folder = self.files[0].parent
        return folder.name if folder.parent.name == "snapshots" else None

    @abstractmethod
    def unquantized(self, gpu: bool) -> Backend:
        """In float32, or in bfloat16 on a GPU."""


@dataclass(frozen=True, kw_only=True)
class Checkpoint(Model):
    """A model whose network is ours, so that every backend can run it."""

    source: Source
    network: Network
    weights: CheckpointWeights
    base: "Checkpoint | None" = None  # of a converted causal model: the two share their int8 weights

    @classmethod
    def of(
        cls,
        source: Source,
        config: ModelConfig,
        tokenizer: Tokenizer,
        chat: ChatTemplate,
        network: Network,
        adapter: Path | None = None,
    ) -> "Checkpoint":
        """Checks the weights against the network. `adapter` is the folder of the LoRA that denoises."""
        files = TensorFiles.in_folder(source.folder)
        network = _as_stored(network, files.shapes)
        files.expect(network.shapes, "the weights and the config are not of one model, so fetch both again")
        lora, merged_lora = (Lora(folder, network) if folder else None for folder in (adapter, source.merged_lora))
        tokenizer.reserve(
            spelling
            for spelling, token in tokenizer.added_ids.items()
            if token in (config.blank_id, *config.eos_token_ids)
        )
        tokenizer.silence(config.blank_id)
        texts = [source.file(name) for name in ("tokenizer.json", "vocab.json") if source.file(name).exists()][:1]
        paths = (
            source.folder / "config.json",
            *texts,
            *([source.conversion / conversion.FILE] if source.conversion else []),  # calibration uses its mask
            *files.paths,
            *(path for one in (lora, merged_lora) if one for path in one.paths),
        )
        weights = CheckpointWeights(files, lora, merged_lora, merges_lora=not config.scheme.is_causal)
        return cls(
            source=source, config=config, tokenizer=tokenizer, chat=chat, network=network, weights=weights, files=paths
        )

    def unquantized(self, gpu: bool) -> Backend:
        from lfm2_diffusion.backends.cuda import CudaBackend
        from lfm2_diffusion.backends.torch_backend import TorchBackend

        return (CudaBackend if gpu else TorchBackend)(self.network, self.weights, self.config.suppress_tokens)


def _as_stored(network: Network, stored: Collection[str]) -> Network:
    """As in `transformers`, a stored head is used though the config ties it, and stands in for an absent embedding."""
    if network.lm_head.name != network.embedding or HEAD not in stored:
        return network
    lm_head = replace(network.lm_head, parts={HEAD: network.lm_head.outputs})
    return replace(network, lm_head=lm_head, embedding=network.embedding if network.embedding in stored else HEAD)


@dataclass(frozen=True)
class Architecture:
    read: Callable[[Source], Model]
    # Raises `LoadError` for what will not work. It has only config.json, so that no weights are fetched in vain.
    vet: Callable[[Path, Use], None] = lambda folder, use: None
    more_files: tuple[str, ...] = ()  # to fetch, beside those that every model has
    converts: bool = False  # it takes the denoiser that `convert` makes
