"""Checkpoints from the Hugging Face Hub. Only data is fetched: code in a model's repository is never run."""

import errno
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import (
    HfApi,
    RepoFile,
    errors,
    get_cached_repo_tree,
    get_session,
    is_offline_mode,
    snapshot_download,
)
from tqdm.auto import tqdm

from lfm2_diffusion.errors import LoadError
from lfm2_diffusion.models.partial_files import PartialFiles

CONFIGS = ["config.json", "adapter_config.json"]
USUAL_FILES = [
    *CONFIGS,
    "adapter_model.safetensors",
    "diffusion_config.json",
    "drafts.safetensors",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    "model.safetensors",
    "model.safetensors.index.json",
    "model-*.safetensors",
    "linear_spec_lora/adapter_*",
]
LICENCES = ["LICENSE*"]  # they come with any download, but no model lacks anything without them
# The total grows as files begin. Below this it is only that of the small ones, and its share would mislead.
LEAST_TOTAL_BYTES = 40 << 20
SILENT_SECONDS = 20.0
PASSING, RETRY_SECONDS, LONGEST_WAIT_SECONDS = (429, 500, 502, 503, 504), (1, 2, 4), 60
OFFLINE_SWITCHES = ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE")  # the library heeds both
CANNOT_SAVE = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS)

Answer = TypeVar("Answer")


class Unavailable(LoadError):
    """The Hub refuses a checkpoint or cannot be reached."""

    def __init__(self, cause: str, mend: str) -> None:
        super().__init__(f"{cause}: {mend}.")
        self.cause, self.mend = cause, mend


def cached(repo: str, revision: str | None) -> Path | None:
    """The checkpoint's folder, however little of it has been fetched. Asks nothing of the network."""
    with suppress(errors.LocalEntryNotFoundError, errors.HFValidationError):
        return Path(snapshot_download(repo, revision=revision, allow_patterns=[], local_files_only=True))
    return None


def listing(repo: str, commit: str) -> dict[str, int]:
    """The size of each file in the repository. The Hub is asked only if the cache has not kept its answer."""
    try:
        entries = get_cached_repo_tree(repo, revision=commit)
    except errors.CachedRepoTreeNotFoundError:  # as when another program has fetched single files
        tree = _ask(repo, commit, lambda: [*HfApi().list_repo_tree(repo, revision=commit, recursive=True)])
        entries = [entry for entry in tree if isinstance(entry, RepoFile)]
        download(repo, commit, CONFIGS, lambda _: None)  # only a download has the library keep it
    return {entry.path: entry.size for entry in entries}


def download(repo: str, revision: str | None, files: list[str], report: Callable[[float], None]) -> Path:
    partial_files, highest = PartialFiles(repo), 0.0

    class Bar(tqdm):  # type: ignore[type-arg]
        """Reports the share of the bytes, and draws nothing."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            options["disable"] = True
            super().__init__(*arguments, **options)
            self._counts_bytes = options.get("unit") == "B"

        def refresh(self, *arguments: Any, **options: Any) -> None:
            """The library calls this when it has begun a file."""
            partial_files.claim()

        def update(self, n: float | None = 1) -> None:
            """Under Xet two bars count bytes, as they arrive and as they are written."""
            nonlocal highest
            self.n += n or 0
            if self._counts_bytes and self.total and self.total > LEAST_TOTAL_BYTES:
                report(highest := max(highest, min(self.n / self.total, 1.0)))

    partial_files.clear()
    try:
        fetch = partial(snapshot_download, repo, revision=revision, allow_patterns=files, tqdm_class=Bar)
        return Path(_ask(repo, revision, fetch))
    finally:
        partial_files.clear()


def _ask(repo: str, revision: str | None, call: Callable[[], Answer]) -> Answer:
    """The library's calls to the Hub's API have no timeout and no second try, so they are given both."""

    def limit_wait(request: Any) -> None:
        waits = request.extensions["timeout"]
        request.extensions["timeout"] = {phase: wait or SILENT_SECONDS for phase, wait in waits.items()}

    hooks = get_session().event_hooks["request"]
    hooks.append(limit_wait)
    try:
        for usual in RETRY_SECONDS:
            try:
                return call()
            except Exception as error:
                if not (answer := _answer_in(error)) or answer.response.status_code not in PASSING:
                    raise
                asked = answer.response.headers.get("Retry-After", "")
                time.sleep(min(int(asked), LONGEST_WAIT_SECONDS) if asked.isdecimal() else usual)
        return call()
    except errors.HFValidationError as error:
        raise LoadError(f"{repo!r} is no preset, folder or Hub id: see `lfm2-diffusion models`.") from error
    except Exception as error:  # the library, its HTTP client and its transfer backend share no base class
        raise _explain(repo, revision, error) from error
    finally:
        hooks.remove(limit_wait)


def _answer_in(error: BaseException) -> errors.HfHubHTTPError | None:
    return next((link for link in (error, error.__cause__) if isinstance(link, errors.HfHubHTTPError)), None)


def _explain(repo: str, revision: str | None, error: BaseException) -> LoadError:
    # The transfer backend's errors have no errno, only its words.
    told = " ".join(str(link) for link in (error, error.__cause__, error.__context__))
    if cause := next((words for words in map(os.strerror, CANNOT_SAVE) if words in told), None):
        return LoadError(f"{repo} cannot be saved ({cause}): point HF_HOME at a writable folder with room.")
    if is_offline_mode():
        switch = next((name for name in OFFLINE_SWITCHES if os.environ.get(name)), OFFLINE_SWITCHES[0])
        return Unavailable(f"{switch} keeps {repo} from being fetched", "unset it, or name a local folder")
    if (answer := _answer_in(error)) is None:
        return Unavailable(f"The Hub cannot be reached to fetch {repo}", "check the network, or name a local folder")
    status = answer.response.status_code
    if isinstance(answer, errors.GatedRepoError) or status == 403:
        return Unavailable(f"The Hub refuses {repo} ({status})", "accept its licence on the Hub and set HF_TOKEN")
    if isinstance(answer, errors.RevisionNotFoundError):
        return Unavailable(f"{repo} has no revision {revision!r} on the Hub", "name one that it has, or a local folder")
    if status in (401, 404):
        return Unavailable(
            f"{repo} is neither a folder nor on the Hub", "check the name, and HF_TOKEN if it is private"
        )
    return Unavailable(f"The Hub answered {status} for {repo}", "try again later, or name a local folder")
