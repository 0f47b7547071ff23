import json

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from tests.cli.test_batch import ANSWERS, OSLO, ROME

CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"


def row(custom_id, url, **body):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": {"model": "any", **body}}) + "\n"


def chat(custom_id, prompt, **body):
    return row(custom_id, CHAT, messages=[{"role": "user", "content": prompt}], **body)


def texts(line):
    return [choice.message.content for choice in ChatCompletion.model_validate(line["response"]["body"]).choices]


def test_each_route_answers_in_the_format_of_openai(batch, toy_server, client_of):
    rows = chat("a", ROME, n=2) + row("b", COMPLETIONS, prompt=["Rome is", "Oslo"], max_tokens=4)
    status, lines = batch("in.jsonl", rows + row("c", RESPONSES, input=OSLO) + chat("d", OSLO, stream=True))
    assert status == 0 and len({line["id"] for line in lines}) == 4
    assert [(line["custom_id"], line["response"]["status_code"], line["error"]) for line in lines] == [
        (name, 200, None) for name in "abcd"
    ]
    assert (texts(lines[0]), texts(lines[3])) == ([ANSWERS[0]] * 2, [ANSWERS[1]])
    served = client_of(toy_server).completions.create(model="any", prompt=["Rome is", "Oslo"], max_tokens=4)
    assert Completion.model_validate(lines[1]["response"]["body"]).choices == served.choices
    assert Response.model_validate(lines[2]["response"]["body"]).output_text == ANSWERS[1]


def test_a_bad_body_gets_its_own_line_and_the_batch_goes_on_from_any_line(batch, capsys):
    rows = chat("a", ROME, top_p=5) + chat("b", ROME, n=2) + chat("c", OSLO)
    batch("in.jsonl", rows)
    start = b"".join(batch.out.read_bytes().splitlines(True)[:2])
    batch.out.write_bytes(batch.out.read_bytes()[:-50])
    status, lines = batch("in.jsonl", rows)
    assert status == 1 and "1 of them new. 1 have an error" in capsys.readouterr().err
    assert batch.out.read_bytes().startswith(start) and [line["custom_id"] for line in lines] == ["a", "b", "c"]
    assert (lines[0]["response"]["status_code"], lines[0]["response"]["body"]["error"]["param"]) == (400, "top_p")
    assert texts(lines[2]) == [ANSWERS[1]]
    assert batch("in.jsonl", rows.replace('"b"', '"x"'))[1] == lines and "Line 2 of" in capsys.readouterr().err


def test_the_flags_fill_in_what_a_body_leaves_out(batch, plans):
    own = [{"role": "developer", "content": "Own."}, {"role": "user", "content": ROME}]
    rows = chat("a", ROME, max_tokens=None) + row("b", CHAT, messages=own, max_completion_tokens=5)
    rows += row("c", RESPONSES, input=ROME) + row("d", RESPONSES, input=ROME, instructions="Own.", max_output_tokens=5)
    assert batch("in.jsonl", rows, "--system", "Shared.", "--max-tokens", "3")[0] == 0
    asked = [([message.content for message in plan.prompt.messages], len(plan.canvas)) for plan in plans]
    assert asked == [(["Shared.", ROME], 3), (["Own.", ROME], 5)] * 2


def test_a_grammar_holds_for_every_chat(batch):
    _, lines = batch("in.jsonl", chat("a", ROME) + row("b", RESPONSES, input=ROME), "--schema", '{"const": 7}')
    assert (texts(lines[0]), Response.model_validate(lines[1]["response"]["body"]).output_text) == (["7"], "7")


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        (chat("a", OSLO), "Line 1 has the same custom_id"),
        (row("b", "/v1/embeddings", input=OSLO), "url: Input should be '/v1/chat/completions'"),
        (json.dumps({"url": CHAT, "body": {}}), "custom_id: Field required"),
        (row("b", COMPLETIONS, prompt=OSLO), "/v1/completions has no messages, so it cannot take --system"),
    ],
)
def test_a_fault_of_the_format_refuses_the_file(refusal, second, cause):
    assert f"line 2: {cause}" in refusal("in.jsonl", chat("a", ROME) + second, "--system", "Be brief.")
