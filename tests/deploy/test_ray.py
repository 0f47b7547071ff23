import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.deploy.commands import run
from tests.serving import ROOT

# A replica opens a port on every interface, whatever it is told. Here loopback is the only one, and no process
# outlives the test.
ISOLATED = (
    *("unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"),
    *("sh", "-c", 'PATH="$PATH:/usr/sbin" ip link set lo up && "$@"', "sh"),
)


def test_two_replicas_on_ray_serve(tmp_path):
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"], capture_output=True).returncode:
        pytest.skip("needs unshare, ip and the right to make a network namespace")
    cases = Path(__file__).with_name("ray_cases.py")
    # Without a folder of its own, pytest prunes those of earlier runs, which it may lack the right to in here.
    options = ("-p", "no:cacheprovider", "--basetemp", tmp_path)
    assert " passed" in run(*ISOLATED, sys.executable, "-m", "pytest", *options, cases, cwd=ROOT)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Ray's own, on import
def test_a_cluster_that_the_script_starts_has_no_cause_to_ask_for_metadata(tmp_path, monkeypatch):
    def init(runtime_env, **_):
        seen.append((Path("~/ray_bootstrap_config.yaml").expanduser().read_text(), runtime_env["env_vars"]["HOME"]))

    seen = []
    start_ray = runpy.run_path(str(ROOT / "deploy/ray_serve.py"))["start_ray"]
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path)})
    monkeypatch.setattr("ray.init", init)
    start_ray()
    assert seen == [("{}", str(Path.home()))] == [("{}", str(tmp_path))]
    assert not [*tmp_path.iterdir()]
