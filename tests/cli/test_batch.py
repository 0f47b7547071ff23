import json
import signal
import subprocess

import pytest
from filelock import FileLock

from lfm2_diffusion import Request
from lfm2_diffusion.cli import main
from tests.cli.test_commands import COMMAND, MODEL
from tests.serving import eventually

ROME, OSLO = "Where is Rome?", "Where is Oslo?"
ANSWERS = ["Rome is in Italy.", "Oslo is in Norway."]


@pytest.fixture
def batch(tmp_path):
    def run(name, content, *flags):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        status = main(["batch", *MODEL, str(tmp_path / name), str(run.out), *flags])
        return status, [json.loads(line) for line in run.out.read_bytes().splitlines()] if run.out.exists() else None

    run.out = tmp_path / "out.jsonl"
    return run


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


def test_a_bad_row_gets_its_own_line_and_a_rows_fields_win(batch, capsys):
    rows = [b"{oops", b'{"prompt": "caf\xe9"}', b'{"id": 9, "promt": "Hi"}', b"[1]", b'{"prompt": "Where is Rome?"}']
    status, lines = batch(
        "in.jsonl", b"\n".join([*rows, b'{"prompt": "Where is Rome?", "stop": "It"}']), "--stop", " is"
    )
    causes = ["not JSON", "not valid Unicode", "promt: This field is unknown", "must be a JSON object"]
    assert all(cause in line["error"] for cause, line in zip(causes, lines, strict=False)) and lines[2]["id"] == 9
    assert [line["text"] for line in lines[4:]] == ["Rome", "Rome is in"]
    assert status == 1 and "4 have an error" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("in.csv", "a,b\n1,2\n", "--column"),
        ("in.txt", "Hi".encode("utf-16"), "UTF-8"),
        ("in.csv", "\n", "no prompts"),
        ("in.csv", "A title\nprompt\nHi", "heading must come first"),
        ("in.json", "[{}]", "JSON array"),
    ],
)
def test_a_fault_of_the_whole_file_writes_nothing(batch, capsys, name, content, cause):
    assert batch(name, content) == (1, None)
    assert cause in capsys.readouterr().err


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
