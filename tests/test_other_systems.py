"""What a start may not need: torch, once the cache is warm, and POSIX for anything but the server."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from lfm2_diffusion import load
from lfm2_diffusion.backends import budget
from lfm2_diffusion.backends.int8.kernels import usable_kernels
from lfm2_diffusion.cli import main
from lfm2_diffusion.web import server
from tests.serving import ROOT, serve

POSIX = ["fcntl", "grp", "gunicorn", "pty", "pwd", "readline", "resource", "termios", "tty"]
needs_native = pytest.mark.skipif(usable_kernels() == ["torch"], reason="the native kernels are not built")


def without(modules, code):
    blocked = f"import sys; sys.modules.update(dict.fromkeys({modules}))\n"
    done = subprocess.run([sys.executable, "-c", blocked + code], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


@needs_native
def test_chat_batch_and_python_need_neither_torch_nor_posix(toy_engine, toy_folder, tmp_path):
    (tmp_path / "in.txt").write_text("Where is Oslo?")
    code = f"""
import os
del os.sched_getaffinity, os.sysconf
from lfm2_diffusion import load
from lfm2_diffusion.cli import main
print(load({str(toy_folder)!r}, threads=1).answer("Where is Rome?").text)
flags = ["--model", {str(toy_folder)!r}, "--threads", "1"]
assert not main(["chat", *flags, "Where is Lima?"])
assert not main(["batch", *flags, {str(tmp_path / "in.txt")!r}, {str(tmp_path / "out")!r}])
"""
    assert without(["torch", *POSIX], code) == "Rome is in Italy.\nLima is in Peru.\n"
    assert "Norway" in (tmp_path / "out").read_text()


@needs_native
def test_the_server_needs_no_torch_for_any_kind_of_request(causal_folder, tmp_path):
    load(causal_folder, threads=1)
    (tmp_path / "torch.py").write_text("raise ImportError('torch was imported')")
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8, "logprobs": True}
    with serve(causal_folder, environment={"PYTHONPATH": str(tmp_path)}, threads=1) as running:
        for fields in [
            {"mode": "speculative", "temperature": 1, "top_k": 3, "presence_penalty": 1},
            {"order": "entropy", "logprob_token_ids": [300]},
            {"template": "A ___ b", "max_tokens": None},
            {"structured_outputs": {"regex": "a+"}},
            {"structured_outputs": {"choice": ["a", "b"]}},
        ]:
            assert running.post("/v1/chat/completions", chat | fields).status_code == 200, running.log


def test_on_windows_serve_says_what_to_use(monkeypatch, capsys):
    import lfm2_diffusion.cli.serve as command

    monkeypatch.setattr(command, "sys", type(sys)("sys"))
    command.sys.platform = "win32"
    assert main(["serve"]) == 1
    assert "Docker or WSL" in capsys.readouterr().err


@pytest.mark.parametrize("given", [{}, {"HTTPS_PROXY": "http://127.0.0.1:9", "NO_PROXY": "a.example"}])
def test_on_macos_workers_find_their_proxies_in_the_environment(monkeypatch, given):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(sys, "platform", "darwin")
    server.spare_workers_the_proxy_lookup()
    expected = {name.lower(): value for name, value in given.items()} or {"no_proxy": "localhost"}
    assert os.environ == expected | {"HF_HUB_DISABLE_XET": "1"}


def test_a_mac_compiles_for_its_own_architecture_and_counts_only_its_fast_cores(monkeypatch):
    def sysctlbyname(name, count, *_):
        count.contents.value = name == b"hw.perflevel0.logicalcpu"

    monkeypatch.setattr(budget.ctypes, "CDLL", lambda _: SimpleNamespace(sysctlbyname=sysctlbyname))
    assert budget.cpu_budget() == 1
    code = "import os, platform, runpy, setuptools; platform.machine = lambda: 'arm64'; setuptools.setup = dict\n"
    assert (
        without([], f"{code}runpy.run_path({str(ROOT / 'setup.py')!r}); print(os.environ['ARCHFLAGS'])")
        == "-arch arm64\n"
    )
