import shutil

import pytest

from tests.deploy.commands import run
from tests.serving import ROOT


@pytest.fixture(scope="session")
def clone(tmp_path_factory):
    """A repository of the working tree, without what git ignores: no kernels built in place, no stale egg-info."""
    folder = tmp_path_factory.mktemp("clone")
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    run("git", "init", cwd=folder)
    run("git", "add", "--all", cwd=folder)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    run("git", *author, "commit", "--no-verify", "--message", "All", cwd=folder)
    return folder
