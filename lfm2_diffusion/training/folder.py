"""The folder that `convert` writes. Each file is replaced whole, so it can be served or continued after a kill."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout
from pydantic import BaseModel
from safetensors.torch import save

from lfm2_diffusion.decoding.causal.speculative.rescoring import DraftStatistics
from lfm2_diffusion.errors import LoadError
from lfm2_diffusion.models import conversion, drafts_file, lora
from lfm2_diffusion.models.conversion import Conversion
from lfm2_diffusion.models.files import read_config
from lfm2_diffusion.training.adapter import Adapter

RECORD, CARD, LOCK, PARTIAL = "training.json", "README.md", ".convert.lock", ".convert.partial"


class Record(BaseModel):
    """How far training has come, as of the last score. Folders are uploaded, so it holds none of the user's prompts."""

    format: Literal[1] = 1
    base: str
    revision: str | None
    system: str | None
    prompts: str | None  # a checksum of the user's
    teacher: str | None = None  # who answers an encoder's prompts, where they have no answer

    seconds: float = 0.0
    is_finished: bool = False  # it has used all the time that it was given
    minutes: float = 0.0  # that it was last given
    chats: int = 0
    slots: int = 0
    steps: int = 0  # of the optimiser, with those that a base's own denoiser is taken to have had
    best_loss: float | None = None

    def check_same(self, asked: "Record", folder: Path) -> None:
        for name in ("base", "revision", "system", "prompts", "teacher"):
            if getattr(self, name) != getattr(asked, name):
                what = {"system": "another --system", "prompts": "other prompts"}.get(name, f"another {name}")
                raise LoadError(f"{folder} was begun with {what}: repeat that command, or name a new folder.")


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def record(self) -> Record | None:
        """None for a folder that is new or empty. Raises `LoadError` for one that holds anything else."""
        if (self.path / RECORD).exists():
            return read_config(self.path / RECORD, Record)
        if self.path.exists() and (
            not self.path.is_dir() or any(file.name not in (LOCK, PARTIAL) for file in self.path.iterdir())
        ):
            raise LoadError(f"{self.path} is no empty folder, nor one that convert has begun: name a new one.")
        return None

    @property
    def has_adapter(self) -> bool:
        return (self.path / lora.CONFIG).exists()

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            with FileLock(self.path / LOCK, timeout=0):
                try:
                    yield
                finally:
                    with suppress(OSError):  # on Windows it is open, and `FileLock` removes it
                        (self.path / LOCK).unlink()
        except Timeout:
            raise LoadError(f"Another convert is writing {self.path}.") from None

    def save_record(self, record: Record) -> None:
        self._write(RECORD, record.model_dump_json().encode())

    def save_adapter(self, adapter: Adapter, converted: Conversion) -> None:
        """PEFT's config comes last: with it, and without ours, the adapter would pass for a fine-tune."""
        self._write(lora.WEIGHTS, save(adapter.peft_tensors(), {"format": "pt"}))
        if not self.has_adapter:  # or else the user may have edited them
            self._write(conversion.FILE, f"{converted.model_dump_json(indent=2)}\n".encode())
            peft_config = adapter.peft_config(converted.base, converted.revision)
            self._write(lora.CONFIG, f"{json.dumps(peft_config, indent=2)}\n".encode())

    def save_drafts(self, statistics: DraftStatistics) -> None:
        self._write(drafts_file.FILE, drafts_file.to_bytes(statistics))

    def save_card(self, text: str) -> None:
        """A card that the user has written stays."""
        card = self.path / CARD
        if not card.exists() or text.splitlines()[-1].encode() in card.read_bytes():
            self._write(CARD, text.encode())

    def _write(self, name: str, content: bytes) -> None:
        (self.path / PARTIAL).write_bytes(content)
        (self.path / PARTIAL).replace(self.path / name)
