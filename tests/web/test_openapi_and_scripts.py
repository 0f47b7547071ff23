"""The OpenAPI document, and the scripts that talk to a server."""

import json
import re
import subprocess
import sys
from decimal import Decimal

import pytest
from jsonschema import Draft202012Validator
from openapi_spec_validator import validate

from benchmarks import gsm8k, load
from lfm2_diffusion import Request
from lfm2_diffusion.settings import Settings
from lfm2_diffusion.web import create_app
from lfm2_diffusion.web.lines import DeltaLine, DoneLine, FirstLine, FrameLine
from tests.serving import ROOT
from tests.web import scripted as script
from tests.web.raw import user


def run(*command):
    return subprocess.run(list(map(str, command)), cwd=ROOT, capture_output=True, text=True)


def test_the_classifier_labels_each_line(toy_server):
    command = [sys.executable, "examples/classify.py", "--url", toy_server.url, "Where?", "Paris", "New York"]
    printed = subprocess.run(command, cwd=ROOT, input="A cat.\n\n" * 65, capture_output=True, text=True).stdout
    body = {"question": "Where?", "labels": ["Paris", "New York"], "texts": ["A cat."]}
    [result] = toy_server.post("/api/classify", body).json()["results"]
    assert printed == f"{result['label']}\t{max(result['scores'].values()):.3f}\tA cat.\n" * 65


def test_the_openapi_document_is_valid_and_has_every_route(scripted):
    document = scripted.get("/openapi.json").json()
    validate(document)
    app = create_app(Settings(), wait=True, load=script.load)
    app.extensions["service"].scheduler.drain(0)
    routes = {re.sub(r"<\w+:(\w+)>", r"{\1}", rule.rule) for rule in app.url_map.iter_rules()}
    assert routes - set(document["paths"]) == {"/", "/static/{filename}", "/openapi.json"}


def test_the_openapi_document_fits_real_requests_and_lines(toy_server):
    components = toy_server.get("/openapi.json").json()["components"]

    def fits(name, value):
        schema = {"$ref": f"#/components/schemas/{name}", "components": components}
        return Draft202012Validator(schema).is_valid(value)

    body = {"prompt": "What is the capital of France?", "details": True, "stop": "!"}
    first, *frames, done = toy_server.generate(**body)
    assert fits("Request", body)
    assert fits("FirstLine", first)
    assert all(fits("FrameLine", frame) for frame in frames)
    assert fits("DoneLine", done)
    assert fits("ChatBody", {"messages": [*user("a"), *user([{"type": "text", "text": "b"}])], "stop": ["c"]})
    assert all(fits("CompletionBody", {"prompt": prompt}) for prompt in ("a", [1], ["a"], [[1]]))
    assert not fits("Request", {"temperature": 3})
    assert not fits("FrameLine", done)


@pytest.mark.parametrize(
    ("interface", "source"),
    [
        ("Frame", FrameLine),
        ("FirstFrame", FirstLine),
        ("Delta", DeltaLine),
        ("Done", DoneLine),
        ("Settings", Request),
        ("Task", Request),
        ("Ask", Request),
    ],
)
def test_the_page_declares_no_field_that_the_server_lacks(interface, source):
    declarations = (ROOT / "lfm2_diffusion/static/stream/wire.d.ts").read_text()
    body = re.search(rf"interface {interface} [^\n]*{{\n(.*?)\n}}", declarations, re.DOTALL)[1]
    declared = set(re.findall(r"^\t(\w+)", body, re.MULTILINE))
    assert declared and declared <= set(getattr(source, "model_fields", source.__annotations__))


def test_a_short_crowd_on_the_toy_breaks_nothing(toy_server):
    report = load.measure(load.Server(toy_server.port), clients=50, seconds=8)
    assert list(load.faults(report)) == []
    assert all(report["counts"].get(name) for name in ("done", "left", "never_read", "junk_refused")), report
    assert "status_429" not in report["counts"]


def test_the_crowd_notices_a_wrong_or_cut_answer(scripted):
    crowd = load.Crowd(load.Server(scripted.port), {"right": "right", "wrong": "other", "fail=2|cut": "cut"}, 60)
    for prompt in crowd.answers:
        crowd.stream(prompt, leave_at=None)
    assert list(load.faults({"counts": crowd.counts, "stuck": 0})) == ["wrong: 1", "cut: 1"]


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("3 + 4 = 7\n#### 1,234", "1234"),
        (r"So 2 remain: \boxed{\$1{,}250.00} in 3 days.", "1250"),
        (r"\boxed{5} is wrong; \boxed{\text{about } -7}", "-7"),
        (r"\boxed{10,\!000}", "10000"),
        (r"It is 12. I put it in \boxed{}.", "12"),
        ("She loses -$5.", "-5"),
        ("It takes 10-12", "12"),
        ("The sizes are 3,4", "4"),
        ("That leaves $.50.", "0.5"),
        ("No idea.", None),
    ],
)
def test_gsm8k_finds_the_final_number(text, number):
    assert gsm8k.final_number(text) == (number and Decimal(number))


def test_gsm8k_scores_a_server_from_a_file_as_windows_saves_it(scripted, tmp_path):
    # The scripted model answers with what follows the bar.
    problems = [("|It is \\boxed{1,000}.", "10 * 100\n#### 1000"), ("|Perhaps 4.", "#### 5")]
    lines = [json.dumps({"question": question, "answer": answer}) for question, answer in problems]
    file, replies = tmp_path / "test.jsonl", tmp_path / "replies.jsonl"
    file.write_text("\r\n\r\n".join(lines), encoding="utf-8-sig")
    command = [sys.executable, "benchmarks/gsm8k.py", file, "--url", f"{scripted.url}/v1/"]

    assert run(*command, "--replies", replies).stdout.startswith("scripted: 1 of 2 right, 50.0%")
    assert [json.loads(line)["right"] for line in replies.read_text().splitlines()] == [True, False]
    assert "has no mode speculative" in run(*command, "--mode", "speculative").stderr
    file.write_text(json.dumps([json.loads(line) for line in lines], indent=2))
    assert gsm8k.read_problems(file) == [gsm8k.Problem(problems[0][0], 1000), gsm8k.Problem(problems[1][0], 5)]
    file.write_text(lines[0] + '\n{"question": "?"}')
    assert "line 2 is not" in run(*command).stderr
