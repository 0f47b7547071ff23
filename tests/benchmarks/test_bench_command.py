import json
from collections import deque

from lfm2_diffusion.cli import main
from lfm2_diffusion.engine.timing import medians, time_answers


def test_json_counts_the_tokens_of_the_answer_and_not_its_filler(toy_folder, toy_engine, capsys):
    assert main(["bench", "--model", str(toy_folder), "--threads", "1", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    last = deque(toy_engine.generate(toy_engine.config.examples[0])).pop()

    assert (report["kernel"], report["threads"]) == (toy_engine.kernel, 1)
    assert [one["rows"] for one in report["passes"]] == [1, 8, 16, 32, 96, 192]
    [answer] = report["answers"]
    assert (answer["mode"], answer["passes"]) == ("diffusion", last.step)
    assert answer["tokens"] == last.completion_tokens < len(last.tokens)


def test_the_tables_name_the_model_and_its_mode(toy_folder, capsys):
    assert main(["bench", "--model", str(toy_folder), "--threads", "1"]) == 0
    shown = capsys.readouterr().out
    assert shown.startswith("toy-lfm2 on int8")
    assert all(text in shown for text in ("Rows in a pass", "Tokens a second", "diffusion"))


def test_every_mode_reads_the_prompt_itself(causal_engine, monkeypatch):
    backend, starts = causal_engine.backend, []
    run = backend.run
    monkeypatch.setattr(backend, "run", lambda batch: starts.append(batch[0][1].start) or run(batch))
    answers = time_answers(causal_engine, "Why?", max_tokens=8, rounds=2)
    assert [answer["mode"] for answer in answers] == list(causal_engine.config.scheme.modes)
    assert starts.count(0) == 2 * len(answers) == 6


def test_contenders_take_turns():
    called = []
    assert list(medians({name: lambda name=name: called.append(name) for name in "abc"}, rounds=4)) == list("abc")
    rounds = ["".join(called[start : start + 3]) for start in range(0, 12, 3)]
    assert all(sorted(order) == list("abc") for order in rounds)
    assert len(set(rounds)) > 1
