import json

import pytest

from lfm2_diffusion.cli import main
from lfm2_diffusion.engine.engine import Engine
from tests.cli.test_commands import MODEL


@pytest.fixture
def batch(tmp_path):
    def run(name, content, *flags):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        status = main(["batch", *MODEL, str(tmp_path / name), str(run.out), *flags])
        return status, [json.loads(line) for line in run.out.read_bytes().splitlines()] if run.out.exists() else None

    run.out = tmp_path / "out.jsonl"
    return run


@pytest.fixture
def plans(monkeypatch):
    """What a batch has asked of the model."""
    asked, finish_all = [], Engine.finish_all

    def recording(engine, given):
        return finish_all(engine, (asked.append(plan) or plan for plan in given))

    monkeypatch.setattr(Engine, "finish_all", recording)
    return asked


@pytest.fixture
def refusal(batch, capsys, monkeypatch, tmp_path):
    """The message of a batch that ends before the model loads, and leaves no file."""

    def run(name, content, *flags):
        monkeypatch.setattr("lfm2_diffusion.cli.batch.load_engine", lambda *_: pytest.fail("The model was loaded."))
        assert batch(name, content, *flags) == (1, None)
        assert [path.name for path in tmp_path.iterdir()] == [name]
        [message] = capsys.readouterr().err.splitlines()
        return message

    return run
