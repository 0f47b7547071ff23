"""The package as users install it: away from the checkout, beside its run-time dependencies alone."""

import os
import platform
import re
import signal
import subprocess
import sys
import tomllib
import venv
import zipfile
from contextlib import contextmanager
from importlib.metadata import distribution

import pytest
from packaging.requirements import Requirement

from lfm2_diffusion.backends.int8.kernels import usable_kernels
from tests.deploy.commands import run
from tests.serving import ROOT, Server, eventually

PIP = (sys.executable, "-m", "pip")


@pytest.fixture(scope="module")
def wheel(clone, tmp_path_factory):
    """`build` makes it from the sdist, so whatever that lacks, this does."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, clone)
    [path] = folder.glob("*.whl")
    return path


def test_the_wheel_holds_the_whole_package_and_nothing_else(wheel, clone):
    names = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    kernels = {name for name in names if name.endswith(".so")}
    sources = set(run("git", "ls-files", "lfm2_diffusion", cwd=clone).splitlines())
    assert names - kernels == {name for name in sources if "/native/" not in name}
    assert len(kernels) == (platform.machine() == "x86_64")


def test_the_wheel_serves_the_page_and_answers_on_the_fastest_kernel(wheel, toy_folder, tmp_path):
    with installed_server(wheel, toy_folder, tmp_path) as server:
        assert server.settled()["kernel"] == usable_kernels()[0]
        assert server.generate(prompt="Where is Paris?")[-1]["text"] == "Paris is in France."
        assert server.get("/").content == (ROOT / "lfm2_diffusion/static/index.html").read_bytes()


def test_from_git_without_a_compiler_it_answers_on_torch(clone, toy_folder, tmp_path):
    options = ("--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--wheel-dir", tmp_path)
    run(*PIP, "wheel", *options, f"git+{clone.as_uri()}", CC="no-such-compiler", CXX="no-such-compiler")
    [wheel] = tmp_path.glob("*.whl")
    with installed_server(wheel, toy_folder, tmp_path) as server:
        assert server.settled()["kernel"] == "torch"
        assert server.generate(prompt="Where is Paris?")[-1]["text"] == "Paris is in France."


@contextmanager
def installed_server(wheel, model, folder):
    environment = folder / "venv"
    venv.create(environment, symlinks=True)
    [site] = environment.glob("lib/*/site-packages")
    lines = (ROOT / "requirements.txt").read_text().splitlines()
    link_with_dependencies([Requirement(line) for line in lines if line and not line.startswith("#")], site)
    run(*PIP, "--python", environment / "bin/python", "install", "--no-index", wheel, cwd=folder)

    log = folder / "server.log"
    command = [environment / "bin/lfm2-diffusion", "serve", "--port", "0", "--threads", "1", "--model", model]
    with log.open("w") as file:
        process = subprocess.Popen(
            command, cwd=folder, env={"HOME": str(folder)}, stdout=file, stderr=file, process_group=0
        )
    try:
        listening = eventually(lambda: re.search(r"127\.0\.0\.1:(\d+) ", log.read_text()) or process.poll())
        assert process.poll() is None, log.read_text()
        server = Server(int(listening[1]), process, log)
        assert server.settled()["ready"], server.log
        yield server
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def link_with_dependencies(requirements, site):
    """As good as installing them, without the download."""
    for requirement in requirements:
        package = distribution(requirement.name)
        for entry in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site / entry).is_symlink():
                (site / entry).symlink_to(package.locate_file(entry))
        extras = [{"extra": extra} for extra in ("", *requirement.extras)]
        needs = map(Requirement, package.requires or ())
        link_with_dependencies(
            [need for need in needs if not need.marker or any(map(need.marker.evaluate, extras))], site
        )


def test_the_package_accepts_a_range_around_each_pinned_version():
    ranges = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    lines = (ROOT / "requirements.txt").read_text().splitlines()
    by_name = {need.name: need.specifier for need in ranges}
    assert by_name.keys() == {Requirement(line).name for line in lines if not line.startswith("#")}
    assert all(distribution(name).version in own and "==" not in str(own) for name, own in by_name.items())


def test_make_takes_only_torch_from_its_index_and_names_a_python_that_has_none(clone, tmp_path):
    assert re.search(r"--no-deps .*--index-url", run("make", "--dry-run", ".venv/torch", cwd=clone))
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.version_info = (3, 15, 0)")
    command, variables = ["make", "run", f"PYTHON={sys.executable}"], os.environ | {"PYTHONPATH": str(tmp_path)}
    refused = subprocess.run(command, cwd=clone, env=variables, capture_output=True, text=True, check=False)
    assert "Python from 3.11 to 3.14" in refused.stderr and not (clone / ".venv").exists()
