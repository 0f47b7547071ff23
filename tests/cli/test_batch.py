import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from filelock import FileLock

from lfm2_diffusion import Request
from lfm2_diffusion.cli import main
from tests.checkpoints import TOY
from tests.cli.test_commands import COMMAND, MODEL
from tests.serving import eventually

ROME, OSLO = "Where is Rome?", "Where is Oslo?"
ANSWERS = ["Rome is in Italy.", "Oslo is in Norway."]
FIRST_RELEASE = Path(__file__).with_name("first_release")


@pytest.mark.parametrize(
    ("name", "content", "ids"),
    [
        ("in.txt", f"\ufeff{ROME}\r\n\r\n  {OSLO}", [1, 2]),
        (
            "in.jsonl",
            f'{{"id": "a", "prompt": "{ROME}"}}\n\n{{"messages": [{{"role": "user", "content": "{OSLO}"}}]}}\n',
            ["a", 2],
        ),
        ("in.CSV", f'\ufeff\nID; Prompt ;note\r\n007;"{ROME}";"a\r\nb, c"\r\n;;\r\n8; {OSLO}\r\n', ["007", "8"]),
        ("in.tsv", f"id\tprompt\nx\t{ROME}\ny\t{OSLO}\n", ["x", "y"]),
        ("in.csv", f"prompt\r{ROME}\r{OSLO}\r", [1, 2]),
    ],
)
def test_each_kind_of_file_gives_its_answers_in_order(batch, name, content, ids):
    status, lines = batch(name, content)
    assert (status, [line["id"] for line in lines], [line["text"] for line in lines]) == (0, ids, ANSWERS)


def test_a_row_that_the_model_cannot_serve_gets_its_own_line_and_a_rows_fields_win(batch, capsys):
    rows = [{"id": 9, "prompt": " "}, {"prompt": ROME, "mode": "ar"}, {"prompt": ROME}, {"prompt": ROME, "stop": "It"}]
    for new in (4, 0):
        status, lines = batch("in.jsonl", "\n".join(map(json.dumps, rows)), "--stop", " is")
        assert [(line["id"], line["field"]) for line in lines[:2]] == [(9, "prompt"), (2, "mode")]
        assert [line["text"] for line in lines[2:]] == ["Rome", "Rome is in"]
        assert status == 1 and f"{new} of them new. 2 have an error" in capsys.readouterr().err


def test_it_goes_on_from_any_byte_and_spoils_no_other_file(batch, capsys):
    prompts = f"{ROME}\n{OSLO}\n"
    batch("in.txt", prompts, "--seed", "1")
    whole = batch.out.read_bytes()
    first = whole.index(b"\n") + 1
    for kept in (3, first - 1, first, first + 40, len(whole)):
        batch.out.write_bytes(whole[:kept])
        assert batch("in.txt", prompts, "--seed", "1")[0] == 0 and batch.out.read_bytes() == whole

    assert batch("in.txt", f"{OSLO}\n{ROME}\n")[0] == 1 and batch.out.read_bytes() == whole
    assert "Line 1 of out.jsonl is not an answer to this input" in capsys.readouterr().err
    with FileLock(f"{batch.out}.lock"):
        assert batch("in.txt", prompts)[0] == 1 and "Another batch" in capsys.readouterr().err


@pytest.mark.parametrize("content", [b"Notes\n", b"Notes", b'{"id": 1, "prompt": "Hi"}', b'{"id": 1, "prompt', b"\n"])
def test_other_text_in_the_output_is_kept_and_no_lock_stays(batch, capsys, tmp_path, content):
    batch.out.write_bytes(content)
    (tmp_path / "in.txt").write_text(ROME)
    assert main(["batch", *MODEL, str(tmp_path / "in.txt"), str(batch.out)]) == 1
    assert "not an answer to this input" in capsys.readouterr().err
    assert batch.out.read_bytes() == content and len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("make", [Path.mkdir, os.mkfifo, lambda path: path.symlink_to(os.devnull)])
def test_the_output_must_be_an_ordinary_file(batch, capsys, tmp_path, make):
    make(batch.out)
    (tmp_path / "in.txt").write_text(ROME)
    assert main(["batch", *MODEL, str(tmp_path / "in.txt"), str(batch.out)]) == 1
    assert "is no ordinary file" in capsys.readouterr().err and len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        (["--system", "Be brief."], ["--system", "Be long."], "--system was"),
        (["--system", "Be brief."], [], "is now not given"),
        ([], ["--schema", '{"type": "integer"}'], "--schema was not given"),
        (["--choice", "a", "--choice", "b"], ["--choice", "a"], "--choice was"),
        (["--max-tokens", "8"], ["--max-tokens", "9"], "--max-tokens was 8 and is now 9"),
        ([], ["--seed", "0"], "--seed was not given and is now 0"),
        ([], ["--mode", "ar"], '--mode was not given and is now "ar"'),
        ([], ["--backend", "float"], '--backend was "int8" and is now "float"'),
    ],
)
def test_it_does_not_go_on_with_other_flags(batch, capsys, first, second, cause):
    assert batch("in.txt", f"{ROME}\n{OSLO}\n", *first)[0] == 0
    whole = batch.out.read_bytes()
    for kept in (whole, whole[:-20]):
        batch.out.write_bytes(kept)
        assert main(["batch", *MODEL, str(batch.out.with_name("in.txt")), str(batch.out), *second]) == 1
        assert cause in capsys.readouterr().err and batch.out.read_bytes() == kept


def test_it_goes_on_with_flags_that_change_no_answer(batch):
    batch("in.txt", ROME, "--temperature", "0", "--stop", "zz", "--max-tokens", "16")
    again = ["--max-tokens", "16", "--stop", "zz", "--temperature", "0.0", "--max-answers", "1"]
    status, lines = batch("in.txt", f"{ROME}\n{OSLO}", *again)
    assert (status, [line["text"] for line in lines]) == (0, ANSWERS)


def test_a_model_is_known_by_its_weights_and_not_by_its_place(batch, capsys, tmp_path):
    copy = shutil.copytree(TOY, tmp_path / TOY.name)
    batch("in.txt", ROME, "--backend", "float")
    flags = ["--backend", "float", "--model", str(copy)]
    assert batch("in.txt", f"{ROME}\n{OSLO}", *flags)[0] == 0
    whole, weights = batch.out.read_bytes(), (TOY / "model.safetensors").read_bytes()
    (copy / "model.safetensors").write_bytes(weights[:-4] + bytes(4))
    assert batch("in.txt", f"{ROME}\n{OSLO}\n{ROME}", *flags)[0] == 1
    assert "--model was" in capsys.readouterr().err and batch.out.read_bytes() == whole


def test_the_model_that_loaded_counts_where_none_is_named(batch, capsys, monkeypatch, toy_engine, causal_engine):
    source = batch.out.with_name("in.txt")
    for engine, prompts, status in ((toy_engine, ROME, 0), (causal_engine, f"{ROME}\n{OSLO}", 1)):
        monkeypatch.setattr("lfm2_diffusion.cli.batch.load_engine", lambda *_, engine=engine: engine)
        source.write_text(prompts)
        assert main(["batch", str(source), str(batch.out)]) == status
    assert '--model was "toy-lfm2" and is now "random-nemotron"' in capsys.readouterr().err
    assert json.loads(batch.out.read_text())["text"] == ANSWERS[0]


@pytest.mark.parametrize("name", ["ids.csv", "lines.txt", "one_column.csv", "quotes.tsv", "requests.jsonl"])
def test_a_file_that_the_first_release_began_is_finished(batch, name):
    source, old = (FIRST_RELEASE / name).read_bytes(), (FIRST_RELEASE / f"{name}.out").read_bytes().splitlines(True)
    for kept in range(1, len(old) + 1):
        start = b"".join(old[:kept])
        batch.out.write_bytes(start + b"".join(old[kept:])[:30])
        _, lines = batch(name, source)
        assert batch.out.read_bytes().startswith(start) and (len(lines), lines[-1]["text"]) == (len(old), ANSWERS[1])
        assert batch(name, source)[1] == lines


def test_a_file_of_the_first_release_is_still_held_to_its_input_and_later_flags(batch, capsys):
    source, old = (FIRST_RELEASE / "lines.txt").read_text(), (FIRST_RELEASE / "lines.txt.out").read_bytes()
    batch.out.write_bytes(old)
    assert batch("in.txt", source.replace("1,000", "2,000"))[0] == 1 and "Line 2 of" in capsys.readouterr().err
    assert batch("in.txt", source + ROME)[0] == 0
    assert batch("in.txt", source + ROME, "--seed", "2")[0] == 1 and "--seed was" in capsys.readouterr().err


def test_a_file_of_the_first_release_keeps_its_default_mode(batch, plans, causal_folder):
    source, flags = (FIRST_RELEASE / "lines.txt").read_text(), ["--model", str(causal_folder), "--max-tokens", "2"]
    batch("in.txt", ROME, *flags)
    batch.out.write_bytes((FIRST_RELEASE / "lines.txt.out").read_bytes())
    batch("in.txt", source + ROME, *flags)
    assert [plan.denoising.mode for plan in plans] == ["speculative", "diffusion"]


def test_a_killed_batch_loses_and_repeats_nothing(batch, tmp_path):
    prompts = f"{ROME}\n{OSLO}\n" * 400
    (tmp_path / "in.txt").write_text(prompts)
    with subprocess.Popen([*COMMAND, "batch", *MODEL, tmp_path / "in.txt", batch.out]) as process:
        eventually(lambda: batch.out.exists() and batch.out.stat().st_size, pause=0.005)
        process.send_signal(signal.SIGKILL)
    assert batch.out.read_bytes().count(b"\n") < 800
    _, lines = batch("in.txt", prompts)
    assert [(line["id"], line["text"]) for line in lines] == list(enumerate(ANSWERS * 400, 1))


def test_python_answers_many_together_and_reads_only_a_little_ahead(toy_engine):
    taken, before = [], toy_engine.batcher.batches
    answers = toy_engine.answer_all(
        taken.append(number) or (ROME, Request(prompt=OSLO))[number % 2] for number in range(999)
    )
    first = [next(answers) for _ in range(16)]
    assert [frame.text for frame in first] == ANSWERS * 8 and len(taken) < 60
    assert toy_engine.batcher.batches - before < sum(frame.step for frame in first) / 2

    answers = toy_engine.answer_all([ROME, ""])
    assert next(answers).text == ANSWERS[0]
    with pytest.raises(ValueError, match="empty prompt"):
        next(answers)
    with pytest.raises(TypeError, match="answer_all"):
        toy_engine.generate([ROME])
