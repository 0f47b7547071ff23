import shutil
import sys
from pathlib import Path

import pytest

from tests.deploy.commands import run
from tests.serving import ROOT

pytestmark = pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")

UNIT = ROOT / "deploy/lfm2-diffusion.service"


def test_the_unit_verifies_without_a_warning(tmp_path):
    unit = tmp_path / UNIT.name
    unit.write_text(UNIT.read_text().replace("/opt/lfm2-diffusion/bin", str(Path(sys.executable).parent)))
    # A misspelt directive is only a warning.
    assert UNIT.name not in run("systemd-analyze", "verify", unit)


def test_the_units_exposure_is_at_most_2_of_10():
    assert "Overall exposure level" in run("systemd-analyze", "security", "--offline=true", "--threshold=20", UNIT)
