import os
import subprocess
import sys

import pytest

from lfm2_diffusion.settings import SettingError, Settings, variable_name
from tests.serving import ROOT


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for field in Settings.model_fields:
        monkeypatch.delenv(variable_name(field), raising=False)


def test_by_default_the_server_is_local_and_trusts_nobody():
    settings = Settings.read()
    assert (settings.host, settings.port, settings.proxy_hops, settings.cors_origins) == ("127.0.0.1", 7860, 0, ())


def test_a_flag_wins_over_a_variable_and_a_blank_variable_is_unset(monkeypatch):
    for name, value in {"PORT": " 8000\r", "LFM2_THREADS": "3", "LFM2_MODEL": " ", "LFM2_API_KEY": ""}.items():
        monkeypatch.setenv(name, value)
    settings = Settings.read({"threads": "2", "port": None})
    assert (settings.port, settings.threads, settings.model, settings.api_key) == (8000, 2, None, None)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("PORT", "http"),
        ("PORT", "70000"),
        ("LFM2_BACKEND", "int4"),
        ("LFM2_THREADS", "0"),
        ("LFM2_QUEUE_SIZE", "-1"),
        ("LFM2_DEADLINE_SECONDS", "nan"),
        ("LFM2_CORS_ORIGINS", "example.com"),
        ("LFM2_CORS_ORIGINS", "https://example.com/app"),
        ("LFM2_CORS_ORIGINS", "https://*.example.com"),
    ],
)
def test_a_bad_value_is_one_line_that_names_it(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(SettingError) as error:
        Settings.read()
    [line] = str(error.value).splitlines()
    assert line.startswith(f"{name}: ")
    assert value in line


def test_a_bad_flag_is_named_as_a_flag():
    with pytest.raises(SettingError, match=r"^--queue-size: "):
        Settings.read({"queue_size": "many"})


def test_origins_are_written_as_browsers_send_them():
    settings = Settings.read({"cors_origins": "https://Example.com/, http://[::1]:3000,"})
    assert settings.cors_origins == ("https://example.com", "http://[::1]:3000")


def test_the_key_is_trimmed_and_never_shown():
    settings = Settings.read({"api_key": " sesame\n"})
    assert settings.api_key.get_secret_value() == "sesame"
    assert "sesame" not in repr(settings)
    with pytest.raises(SettingError) as error:
        Settings.read({"api_key": "sésame"})
    assert str(error.value) == "--api-key: Input should be printable ASCII."


@pytest.mark.parametrize("command", [["app.py"], ["-m", "gunicorn", "app:app"]])
def test_a_bad_value_stops_the_start(command):
    variables = os.environ | {"LFM2_THREADS": "two"}
    result = subprocess.run([sys.executable, *command], cwd=ROOT, env=variables, capture_output=True, text=True)
    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    assert line.startswith("LFM2_THREADS: ")


def test_the_docs_list_every_setting():
    docs = (ROOT / "docs/server.md").read_text()
    assert [field for field in Settings.model_fields if f"`{variable_name(field)}`" not in docs] == []
