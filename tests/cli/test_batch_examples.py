"""`batch` with `--fields` and `--examples`."""

import json

import pytest

TEXTS = ["Ada is 36.", "Where is Rome?"]
LABELLED = [{"text": "It is warm, and dry.", "label": "good"}, {"text": "It broke.", "label": "bad"}]
FILLED = [{"text": "Bo is 7.", "values": {"name": "Bo", "age": "7"}}, {"text": "Hi, Al!", "values": {"name": "Al"}}]
CHOICES = ("--choice", "good", "--choice", "bad", "--system", "How is it?")


def as_jsonl(examples):
    return "\n".join(map(json.dumps, examples))


@pytest.fixture
def examples_in(tmp_path_factory):
    def write(name, content):
        (path := tmp_path_factory.mktemp("examples") / name).write_text(content)
        return "--examples", str(path)

    return write


@pytest.mark.parametrize(
    ("name", "content", "examples"),
    [
        ("", "", []),
        ("e.jsonl", as_jsonl(LABELLED), LABELLED),
        ("e.csv", '\ufeffLabel,Text\r\ngood,"It is warm, and dry."\r\n\r\nbad,It broke.\r\n', LABELLED),
    ],
)
def test_choice_scores_as_classify_does(batch, toy_engine, examples_in, name, content, examples):
    status, lines = batch("in.txt", "\n".join(TEXTS), *CHOICES, *(examples_in(name, content) if name else ()))
    results = toy_engine.classify("How is it?", ["good", "bad"], TEXTS, examples)
    assert status == 0 and [line["text"] for line in lines] == [result["label"] for result in results]
    assert [line["scores"] for line in lines] == [pytest.approx(result["scores"], abs=1e-4) for result in results]


@pytest.mark.parametrize(
    ("fields", "name", "content"),
    [
        ("name, age", "e.jsonl", as_jsonl(FILLED)),
        ('["name", "age"]', "e.csv", "text;name;age\nBo is 7.;Bo;7\nHi, Al!;Al;"),
    ],
)
def test_fields_are_those_of_extract(batch, toy_engine, examples_in, fields, name, content):
    status, lines = batch("in.txt", "\n".join(TEXTS), "--fields", fields, *examples_in(name, content))
    results = json.loads(json.dumps(toy_engine.extract(["name", "age"], TEXTS, FILLED)))
    assert (status, [{key: line[key] for key in results[0]} for line in lines]) == (0, results)


def test_other_fields_or_examples_do_not_go_on_with_a_file(batch, examples_in, capsys):
    _, lines = batch("in.txt", TEXTS[0], "--fields", "name,age")
    for flags in (["--fields", "name"], ["--fields", "name,age", *examples_in("e.jsonl", as_jsonl(FILLED))]):
        assert batch("in.txt", "\n".join(TEXTS), *flags) == (1, lines)
        assert f"{flags[-2]} was" in capsys.readouterr().err


def test_bad_flags_are_refused_before_the_model_loads(refusal, examples_in):
    labelled = examples_in("e.jsonl", as_jsonl(LABELLED))
    assert "needs --choice or --fields" in refusal("in.jsonl", '{"prompt": "a"}', *labelled)
    assert "e.jsonl, line 2: label: 'bad' is not one of the labels" in refusal(
        "in.jsonl", '{"prompt": "a"}', "--choice", "good", *labelled
    )
    assert "no.csv cannot be used" in refusal("in.jsonl", '{"prompt": "a"}', *CHOICES, "--examples", "no.csv")
    assert "do not close" in refusal("in.jsonl", '{"prompt": "a"}', "--fields", "[a")
    assert "leave out" in refusal("in.jsonl", '{"prompt": "a"}', "--fields", "a", "--temperature", "1")
    assert "line 1: With --fields" in refusal("in.jsonl", '{"text": "a"}', "--fields", "a")
