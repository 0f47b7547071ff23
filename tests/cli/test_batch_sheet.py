"""`batch` with a table as its output, read back by the standard library's `csv`."""

import csv
import json

import pytest

from lfm2_diffusion.cli import main
from lfm2_diffusion.tasks.extract.request import Extraction
from tests.cli.test_commands import MODEL

INPUT = 'id,Text,,note,note\r\n7,"Ada is 36,\nand ""well"".",x,Zoë,\r\n8,Where is Rome?,,,b\r\n'
BOTH = ("--labels", "good, bad", "--fields", "name, age: integer")
OWN = ["batch note", "batch error", "batch flags"]


@pytest.fixture
def sheet(tmp_path):
    def run(content, *flags, delimiter=",", name="in.csv"):
        (tmp_path / name).write_bytes(content.encode())
        status = main(["batch", *MODEL, str(tmp_path / name), str(run.out), "--column", "text", *flags])
        with run.out.open(encoding="utf-8-sig", newline="") as file:
            return status, [*csv.reader(file, delimiter=delimiter, strict=True)]

    run.out = tmp_path / "out.csv"
    return run


@pytest.fixture
def finding(monkeypatch):
    """Makes these the values that are found, as the toy finds none worth having."""

    def set_values(values):
        found = {"values": values, "spans": {}, "confidence": dict.fromkeys(values, 0.75)}
        monkeypatch.setattr(Extraction, "result", lambda *_: found)

    return set_values


def test_every_column_comes_back_with_the_label_and_the_fields(sheet, toy_engine):
    status, (heading, *rows) = sheet(INPUT, *BOTH)
    given_heading, *given = csv.reader(INPUT.splitlines(keepends=True))
    added = ["label", "label confidence", "name", "name confidence", "age", "age confidence"]
    assert (status, heading, [row[:5] for row in rows]) == (0, [*given_heading, *added, *OWN], given)
    assert sheet.out.read_bytes().startswith(b"\xef\xbb\xbf")
    texts = [row[1] for row in given]
    labelled = toy_engine.classify("What is this text about?", ["good", "bad"], texts)
    for row, label, found in zip(rows, labelled, toy_engine.extract("name, age: integer", texts), strict=True):
        assert (row[5], float(row[6])) == (label["label"], pytest.approx(max(label["scores"].values()), abs=1e-3))
        assert (row[7], float(row[8])) == (found["values"]["name"] or "", found["confidence"]["name"])


def test_a_plain_answer_has_one_column_and_says_when_it_was_cut_off(sheet):
    assert sheet("text\nWhere is Rome?")[1][1][:3] == ["Where is Rome?", "Rome is in Italy.", ""]
    sheet.out.unlink()
    heading, row = sheet('{"text": "Where is Rome?", "answer": [1]}', "--max-tokens", "2", name="in.jsonl")[1]
    assert heading == ["text", "answer", "predicted answer", *OWN] and "cut off" in row[3]


def test_no_cell_is_a_formula_and_a_negative_number_stays_one(sheet, finding):
    finding({"a": "=1+1", "b": -45.2, "c": ["@x", 2], "d": "-2+3"})
    _, (heading, row) = sheet('text,=h,n,m\n+SUM(A1),"\t=A1",-3.5,-1-1', "--fields", "a, b, c, d")
    assert heading[1] == "'=h"
    assert row[:4] + row[4:12:2] == ["'+SUM(A1)", "'\t=A1", "-3.5", "'-1-1", "'=1+1", "-45.2", "'@x; 2", "'-2+3"]


def test_a_table_with_semicolons_comes_back_so_with_decimal_commas(sheet, finding):
    finding({"total": -1234.5})
    assert sheet("text;n\nBo;1,5", "--fields", "total: number", delimiter=";")[1][1][:4] == [
        "Bo",
        "1,5",
        "-1234,5",
        "0,75",
    ]


def test_it_goes_on_from_any_cut(sheet):
    _, rows = sheet(INPUT, *BOTH)
    whole = sheet.out.read_bytes()
    for size in (2, 40, whole.index(b"\n") + 1, whole.index(b"and "), whole.index(b'"8"') - 1, whole.index(b'"8"'), -1):
        sheet.out.write_bytes(whole[:size])
        assert sheet(INPUT, *BOTH) == (0, rows) and sheet.out.read_bytes() == whole


def test_it_never_goes_on_with_another_input_other_flags_or_a_strangers_file(sheet, capsys):
    _, rows = sheet(INPUT, *BOTH)
    for content, flags, cause in [
        (INPUT.replace("Rome", "Oslo"), BOTH, "Row 3 of out.csv is not an answer"),
        (INPUT, (*BOTH, "--locale", "de"), "--locale was not given"),
        (INPUT, ("--labels", "good: fine, bad", *BOTH[2:]), "--labels was not given"),
        (INPUT, BOTH[:2], "other columns"),
    ]:
        assert sheet(content, *flags) == (1, rows) and cause in capsys.readouterr().err
    sheet.out.write_text(INPUT)
    assert sheet(INPUT, *BOTH)[0] == 1 and sheet.out.read_bytes() == INPUT.encode()


def test_a_csv_file_that_was_begun_as_jsonl_goes_on_so(batch, tmp_path):
    batch("in.txt", "Where is Rome?")
    batch.out = batch.out.rename(tmp_path / "out.csv")
    assert [line["id"] for line in batch("in.txt", "Where is Rome?\nWhere is Oslo?")[1]] == [1, 2]


def test_true_values_are_counted_also_once_it_has_finished(sheet, finding, toy_engine, capsys):
    finding({"total": 59.95, "cities": ["Rome", "Oslo"], "paid": True})
    [label] = (one["label"] for one in toy_engine.classify("What is this text about?", ["good", "bad"], ["a"]))
    other = "bad" if label == "good" else "good"
    content = f'text,team,sum,cities,paid\na,{label.title()} ,"59,95 EUR","oslo, Rome",yes\na,{other},60,,TRUE\na,,,,'
    flags = ("--labels", "good, bad", "--fields", "total: number, cities: list, paid: bool")
    for _ in range(2):
        assert sheet(content, *flags, "--truth", "team", "--truth", "total=sum")[0] == 0
        assert {
            *("Labels: 1 of 2 right (50%)", f"  '{label}': 1 of 1 right (100%)", f"  '{other}': 0 of 1 right (0%)"),
            *("Fields: 4 of 6 right (67%)", "  'total': 1 of 2 right (50%)", "  'cities': 1 of 2 right (50%)"),
            *("  'paid': 2 of 2 right (100%)", "Whole rows: 1 of 2 right (50%)"),
        } == {*capsys.readouterr().out.splitlines()}


def test_fields_may_come_from_a_file(batch, tmp_path_factory, capsys):
    (path := tmp_path_factory.mktemp("fields") / "fields.json").write_text('\ufeff{"amount": "number"}\r\n')
    _, lines = batch("in.txt", "It is 5.", "--fields", str(path))
    assert "'amount' (number)" in capsys.readouterr().err
    assert batch("in.txt", "It is 5.", "--fields", "amount: number") == (0, lines)


def test_a_table_of_examples_is_read_as_jsonl_is_and_its_faults_name_their_line(batch, tmp_path_factory, capsys):
    folder, text = tmp_path_factory.mktemp("examples"), "Rome and Oslo cost 59,95 EUR"
    flags = ("--labels", "good, bad", "--fields", "total: number, cities: list", "--examples")
    example = {"text": text, "label": "good", "values": {"total": 59.95, "cities": ["Rome", "Oslo"]}}
    (folder / "e.jsonl").write_text(json.dumps(example))
    (folder / "e.csv").write_text(table := f'text,label,total,cities\n\n"{text}",Good ,59.95,"Rome, Oslo"')
    found = []
    for name in ("e.jsonl", "e.csv"):
        [line] = batch("in.txt", "Bonn is 3.", *flags, str(folder / name))[1]
        found.append((line["scores"], line["confidence"]))
        batch.out.unlink()
    assert found[0] == found[1]
    (folder / "e.csv").write_text(table.replace("59.95", "60"))
    assert batch("in.txt", "a", *flags, str(folder / "e.csv"))[0] == 1
    assert "e.csv, line 3: total: '60' is not in the text" in capsys.readouterr().err


def test_a_missing_file_or_column_is_named_before_the_model_loads(refusal):
    assert "fields.json cannot be used" in refusal("in.csv", "prompt\na", "--fields", "fields.json")
    assert "no such column" in refusal("in.csv", "prompt\na", "--labels", "a, b", "--truth", "team")
