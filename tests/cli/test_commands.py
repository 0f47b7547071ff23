import io
import json
import os
import pty
import re
import subprocess
import sys

import pytest

from lfm2_diffusion.cli import main
from lfm2_diffusion.cli.terminal import animate, print_plain
from lfm2_diffusion.models.presets import PRESETS
from tests import open_checkpoints
from tests.checkpoints import TOY
from tests.decoding.scripted import play

MODEL = ["--model", str(TOY), "--threads", "1"]
COMMAND = [sys.executable, "-c", "import sys, lfm2_diffusion.cli; sys.exit(lfm2_diffusion.cli.main())"]


def pipe_in(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


def test_piped_chat_prints_the_answer_alone(capsys, monkeypatch):
    assert main(["chat", *MODEL, "Where", "is", "Rome?"]) == 0
    pipe_in(monkeypatch, "Where is Paris?\r\n".encode("utf-8-sig"))
    assert main(["chat", *MODEL]) == 0
    assert capsys.readouterr() == ("Rome is in Italy.\nParis is in France.\n", "")


def test_chat_takes_a_schema_a_regex_or_labels(capsys):
    assert main(["chat", *MODEL, "--schema", '{"const": [1, "a"]}', "Hi"]) == 0
    assert main(["chat", *MODEL, "--regex", "Rome is in (France|Italy)", "Where is Rome?"]) == 0
    assert capsys.readouterr().out == '[1, "a"]\nRome is in Italy\n'
    labels = ["--choice", "A zq xj kv", "--choice", "Italy", "--choice", "zq xj kv"]
    assert main(["chat", *MODEL, *labels, "Where is Rome?"]) == 0
    assert capsys.readouterr().out == "Italy\n"  # neither the first nor the last, as given or sorted
    assert main(["chat", *MODEL, "--schema", "{", "Hi"]) == 1
    assert capsys.readouterr().err.startswith("--schema: ")


def test_a_cut_off_answer_says_so(capsys):
    main(["chat", *MODEL, "--max-tokens", "2", "What is the capital of France?"])
    assert "Cut off at 2 tokens" in capsys.readouterr().err


def test_in_a_terminal_the_canvas_animates_and_the_chat_goes_on():
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    process = subprocess.Popen([*COMMAND, "chat", *MODEL], stdin=theirs, stdout=theirs, stderr=theirs, env=environment)
    os.close(theirs)

    def read_until(pattern):
        shown = b""
        while not re.search(pattern, shown, re.DOTALL):
            shown += os.read(ours, 4096)
        return shown.decode()

    read_until(rb"> $")
    os.write(ours, b"Where is Rome?\n")
    shown = read_until(rb"tokens a second.*> $")
    assert shown.index("░░") < shown.rindex("Rome is in Italy.")
    os.write(ours, b"\x04")
    assert process.wait() == 0
    os.close(ours)


@pytest.mark.parametrize("show", [animate, print_plain])
def test_what_the_model_writes_stays_text(toy_engine, capsys, show):
    show(play(toy_engine, "a\x1b[2J[bold]b\x07")[0])
    assert "a\\x1b[2J[bold]b\\x07" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "typed", "words"),
    [
        (["chat", "--steps", "0", "Hi"], b"", "--steps: "),
        (["chat", "--backend", "tpu", "Hi"], b"", "--backend: "),
        (["chat", *MODEL, "--mode", "ar", "Hi"], b"", "no mode ar"),
        (["chat", *MODEL, "--max-tokens", "9999", "Hi"], b"", "the limit is 512"),
        (["chat", *MODEL], b"", "The prompt is empty"),
        (["chat", *MODEL], "Hi".encode("utf-16"), "not UTF-8"),
        (["serve", "--port", "http"], b"", "--port: "),
        (["check", "--model", "/absent"], b"", "does not exist"),
        (["prepare", *MODEL, "--cache-dir", str(TOY / "config.json")], b"", "cannot be written"),
    ],
)
def test_a_fault_is_one_line(capsys, monkeypatch, arguments, typed, words):
    pipe_in(monkeypatch, typed)
    assert main(arguments) == 1
    out, error = capsys.readouterr()
    assert out == "" and words in error and error.count("\n") == 1


def test_check_prints_the_same_figures_in_both_forms(capsys):
    assert main(["check", *MODEL, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["denoising"]["same_top_token"] > 0.99 and report["default_cache"] == "block"
    assert main(["check", *MODEL]) == 0
    text = capsys.readouterr().out
    for row, figures in (("denoising", report["denoising"]), ("cached", report["cache"])):
        assert re.search(rf"{row} +{figures['positions']} +{figures['same_top_token']:.1%}", text)
    assert "within the limits, so the default is cache: block" in text


def test_check_fails_a_model_that_gets_nothing_right_and_tells_of_its_cache(capsys, tmp_path):
    open_checkpoints.write(tmp_path / "llada", "llada")
    with pytest.raises(SystemExit, match="no simple question right"):
        main(["check", "--model", str(tmp_path / "llada"), "--threads", "1"])
    text = capsys.readouterr().out
    assert "0 of 4 right" in text and "over the limits, so the default is cache: none" in text


def test_check_stays_on_int8_to_show_that_it_hurts(capsys, monkeypatch):
    monkeypatch.setattr("lfm2_diffusion.quantization.fidelity.HARMFUL_KL", -1)
    with pytest.raises(SystemExit, match="int8 has hurt"):
        main(["check", *MODEL, "--json"])
    assert json.loads(capsys.readouterr().out)["backend"] == "int8"


@pytest.mark.parametrize(("backend", "kinds"), [("", [".json", ".safetensors"]), ("float", [".json"])])
def test_prepare_fills_the_cache_that_a_start_then_uses(capsys, monkeypatch, tmp_path, backend, kinds):
    monkeypatch.setenv("LFM2_BACKEND", backend)
    assert main(["prepare", *MODEL, "--cache-dir", str(tmp_path)]) == 0
    made = {path: path.stat().st_ino for path in tmp_path.iterdir()}
    assert (
        sorted(path.suffix for path in made if path.name != ".lock") == kinds
        and capsys.readouterr().out == f"toy-lfm2 is ready in {tmp_path}\n"
    )
    assert main(["chat", *MODEL, "--cache-dir", str(tmp_path), "Hi"]) == 0
    assert {path: path.stat().st_ino for path in tmp_path.iterdir()} == made


def test_check_gives_known_answers_and_what_a_report_needs(capsys):
    assert main(["check", *MODEL]) == 0
    report = capsys.readouterr().out
    assert "right  What is the capital of France? 'The capital of France is Paris.'" in report
    assert all(f"\n{name}:" in report for name in ("kernel", "version", "torch", "system"))


def test_chat_prints_the_lines_of_the_api(capsys, toy_server):
    assert main(["chat", *MODEL, "--json", "--order", "margin", "--stop", " in", "--seed", "1", "Where is Rome?"]) == 0
    first, *frames, done = map(json.loads, capsys.readouterr().out.splitlines())
    served = toy_server.generate(messages=first["messages"], seed=1, details=True, **first["settings"])
    assert first == served[0] and done["text"] == served[-1]["text"] == "Rome is"
    assert [frame["ids"] for frame in frames] == [frame["ids"] for frame in served[1:-1]]


def test_models_and_the_version_are_listed_as_the_readme_has_them(capsys):
    assert main(["models"]) == 0
    rows = {line.split()[0]: line.split() for line in capsys.readouterr().out.splitlines() if line.strip()}
    readme = (TOY.parents[2] / "README.md").read_text(encoding="utf-8")
    for name, preset in PRESETS.items():
        assert preset.repo in rows[name] and ("yes" in rows[name]) == (name in ("smol", "smol-1.7b", "bert"))
        assert f"`{name}`" in readme
    with pytest.raises(SystemExit):
        main(["--version"])
    assert re.fullmatch(r"lfm2-diffusion \d\S+\n", capsys.readouterr().out)


@pytest.mark.parametrize("name", ["LFM2_API_KEY", "LFM2_CACHE_DIR"])
def test_a_variable_in_quotes_is_named_but_not_shown(capsys, monkeypatch, name):
    monkeypatch.setenv(name, '"secret"')
    assert main(["models"]) == 1
    error = capsys.readouterr().err
    assert error.startswith(f"{name} is in quotes") and "secret" not in error


@pytest.mark.skipif(sys.platform != "linux", reason="only there is torch's OpenMP the GNU one")
@pytest.mark.parametrize(
    ("command", "given", "spins"),
    [
        (["prepare"], {}, 5000),
        (["check"], {}, 5000),
        (["chat", "--backend", "float", "Hi"], {}, 5000),
        (["prepare"], {"GOMP_SPINCOUNT": "7"}, 7),
        (["prepare"], {"OMP_WAIT_POLICY": "passive"}, 0),
    ],
)
def test_waiting_threads_of_torch_soon_leave_their_core(tmp_path, command, given, spins):
    environment = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    environment |= given | {"OMP_DISPLAY_ENV": "verbose", "LFM2_CACHE_DIR": str(tmp_path), "LFM2_MODEL": str(TOY)}
    done = subprocess.run([*COMMAND, *command], env=environment, capture_output=True, text=True, check=True)
    assert f"GOMP_SPINCOUNT = '{spins}'" in done.stderr
