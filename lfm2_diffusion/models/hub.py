"""Checkpoints from the Hugging Face Hub. Only data is fetched: code in a model's repository is never run."""

import errno
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, RepoFile, constants, errors, get_session, snapshot_download
from tqdm.auto import tqdm

from lfm2_diffusion.errors import LoadError

CONFIGS = ["config.json", "adapter_config.json"]
USUAL_FILES = [
    *CONFIGS,
    "adapter_model.safetensors",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "model.safetensors",
    "model.safetensors.index.json",
    "model-*.safetensors",
    "linear_spec_lora/adapter_*",
    "LICENSE*",
]
# The total grows as files begin. Below this it is only that of the small ones, and its share would mislead.
LEAST_TOTAL_BYTES = 40 << 20
ABANDONED_SECONDS = 600
SILENT_SECONDS = 20.0
CANNOT_SAVE = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS)


class Unavailable(LoadError):
    """The Hub refuses a checkpoint or cannot be reached."""

    def __init__(self, cause: str, mend: str) -> None:
        super().__init__(f"{cause}: {mend}.")
        self.cause = cause


def cached(repo: str, revision: str | None, files: list[str]) -> Path | None:
    """The checkpoint's folder, if all of it has been fetched. Asks nothing of the network."""
    with suppress(errors.LocalEntryNotFoundError, errors.HFValidationError):
        folder = Path(snapshot_download(repo, revision=revision, allow_patterns=files, local_files_only=True))
        # Another program may have fetched only some of the files.
        whole = all(any(folder.glob(pattern)) for pattern in ("config.json", "tokenizer*.json", "model*.safetensors"))
        if whole or (folder / "adapter_model.safetensors").exists():
            return folder
    return None


def download(repo: str, revision: str | None, files: list[str], report: Callable[[float], None]) -> Path:
    class Bar(tqdm):  # type: ignore[type-arg]
        """Reports the share of the bytes, and draws nothing."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            options["disable"] = True
            super().__init__(*arguments, **options)
            self._counts_bytes = options.get("unit") == "B"

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            if self._counts_bytes and self.total and self.total > LEAST_TOTAL_BYTES:
                report(min(self.n / self.total, 1.0))

    _clear_abandoned(repo)
    with _asking(repo):
        return Path(snapshot_download(repo, revision=revision, allow_patterns=files, tqdm_class=Bar))


def weight_bytes(repo: str, revision: str | None) -> int:
    with _asking(repo):
        entries = HfApi().list_repo_tree(repo, revision=revision)
        return sum(one.size for one in entries if isinstance(one, RepoFile) and fnmatch(one.path, "model*.safetensors"))


@contextmanager
def _asking(repo: str) -> Iterator[None]:
    """The library's calls to the Hub's API have no timeout, so each request is given one."""

    def limit_wait(request: Any) -> None:
        waits = request.extensions["timeout"]
        request.extensions["timeout"] = {phase: wait or SILENT_SECONDS for phase, wait in waits.items()}

    hooks = get_session().event_hooks["request"]
    hooks.append(limit_wait)
    try:
        yield
    except errors.HFValidationError as error:
        raise LoadError(f"{repo!r} is no preset, folder or Hub id: see `lfm2-diffusion models`.") from error
    except Exception as error:  # the library, its HTTP client and its transfer backend share no base class
        raise _explain(repo, error) from error
    finally:
        hooks.remove(limit_wait)


def _clear_abandoned(repo: str) -> None:
    """The library neither resumes nor removes the part of a file that a killed process leaves."""
    with suppress(OSError):
        for part in Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}", "blobs").glob("*.incomplete"):
            if time.time() - part.stat().st_mtime > ABANDONED_SECONDS:
                part.unlink()


def _explain(repo: str, error: BaseException) -> LoadError:
    # The transfer backend's errors have no errno, only its words.
    told = " ".join(str(link) for link in (error, error.__cause__, error.__context__))
    if cause := next((words for words in map(os.strerror, CANNOT_SAVE) if words in told), None):
        return LoadError(f"{repo} cannot be saved ({cause}): point HF_HOME at a writable folder with room.")
    answer = next((link for link in (error, error.__cause__) if isinstance(link, errors.HfHubHTTPError)), None)
    if answer is None:
        return Unavailable(f"The Hub cannot be reached to fetch {repo}", "check the network, or name a local folder")
    status = answer.response.status_code
    if isinstance(answer, errors.GatedRepoError) or status == 403:
        return Unavailable(f"The Hub refuses {repo} ({status})", "accept its licence on the Hub and set HF_TOKEN")
    if status in (401, 404):
        return Unavailable(
            f"{repo} is neither a folder nor on the Hub", "check the name, and HF_TOKEN if it is private"
        )
    return Unavailable(f"The Hub answered {status} for {repo}", "try again later, or name a local folder")
