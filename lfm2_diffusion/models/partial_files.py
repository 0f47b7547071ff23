"""The Hub's client neither resumes nor removes the part of a file that a killed process leaves.

Other programs share its cache, and a part's name does not tell whose it is. So each of ours gets a mark beside it.
"""

import os
import time
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants

MARK = ".lfm2-diffusion"
ABANDONED_SECONDS = 600


class PartialFiles:
    """Those of one repository. Where the system does not list a process's open files, none is marked or removed."""

    def __init__(self, repo: str) -> None:
        self._blobs = Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}", "blobs")

    def claim(self) -> None:
        """Marks the parts that this process has open."""
        for part in self._blobs.glob("*.incomplete"):
            with suppress(OSError):
                if _is_open_here(part):
                    part.with_name(part.name + MARK).touch()

    def clear(self) -> None:
        """Removes the marked parts that have stopped growing, and the marks of parts that are gone."""
        for mark in self._blobs.glob(f"*{MARK}"):
            part = mark.with_suffix("")
            with suppress(OSError):
                if not part.exists() or time.time() - part.stat().st_mtime > ABANDONED_SECONDS:
                    part.unlink(missing_ok=True)
                    mark.unlink()


def _is_open_here(path: Path) -> bool:
    status = path.stat()
    for descriptor in Path("/dev/fd").iterdir():
        with suppress(OSError):  # it was closed meanwhile
            if os.path.samestat(status, os.fstat(int(descriptor.name))):
                return True
    return False
