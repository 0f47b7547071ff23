"""`make space`, with a stand-in for `hf` that keeps what it is given."""

import subprocess
from pathlib import Path

import pytest
from huggingface_hub import SpaceCard

from lfm2_diffusion.settings import Settings
from tests.deploy.commands import run
from tests.serving import ROOT


@pytest.fixture
def make_space(clone, tmp_path):
    (tmp_path / "hf").write_text(f'#!/bin/sh\nprintf "%s\\n" "$@" > {tmp_path}/arguments\ncp -R "$3" {tmp_path}/sent\n')
    (tmp_path / "hf").chmod(0o755)
    return ("make", "-C", clone, "--assume-old=.venv/package", "space", f"BIN={tmp_path}", "ARGS=")


def test_it_uploads_the_last_commit_and_no_stray_file(make_space, clone, tmp_path):
    (clone / "secrets.env").write_text("HF_TOKEN=mine")
    run(*make_space, "SPACE=owner/name")

    command, space, folder, *rest = (tmp_path / "arguments").read_text().splitlines()
    assert (command, space, rest[:3]) == ("upload", "owner/name", [".", "--repo-type", "space"])
    assert not Path(folder).exists()
    sent = {str(path.relative_to(tmp_path / "sent")) for path in (tmp_path / "sent").rglob("*") if path.is_file()}
    assert sent == set(run("git", "ls-files", cwd=clone).splitlines())


def test_without_a_name_it_says_so_and_uploads_nothing(make_space, tmp_path):
    done = subprocess.run([*make_space, "SPACE="], capture_output=True, text=True)
    assert done.returncode and "SPACE=owner/name" in done.stderr
    assert not (tmp_path / "arguments").exists()


def test_the_readme_describes_a_docker_space_on_the_servers_port():
    config = SpaceCard((ROOT / "README.md").read_text()).data
    assert (config.sdk, config.app_port) == ("docker", Settings().port)
    assert len(config["short_description"]) <= 60
