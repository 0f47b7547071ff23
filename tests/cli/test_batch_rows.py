import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lfm2_diffusion.cli.batch.rows import read_rows

ROME = "Where is Rome?"


def read(path, content, column=None):
    path.write_bytes(content.encode())
    rows = list(read_rows(path, column))
    assert [row.fault for row in rows if row.fault] == []
    return [(row.id, row.fields["prompt"]) for row in rows]


@pytest.mark.parametrize(
    ("name", "content", "rows"),
    [
        ("in.csv", 'prompt\n1,000;  a,  "b"\n"Quoted, ""so"""\n', [(1, '1,000;  a,  "b"'), (2, 'Quoted, "so"')]),
        ("in.tsv", "prompt\nIs 1,000 big?\n", [(1, "Is 1,000 big?")]),
        ("in.csv", 'prompt\n"Hamlet" is by whom?\n', [(1, '"Hamlet" is by whom?')]),
        ("in.tsv", 'id\tprompt\n1\t"Hamlet" is by whom?\n2\t2"\n', [("1", '"Hamlet" is by whom?'), ("2", '2"')]),
        ("in.tsv", 'id\tprompt\n1\t"def f():\n\treturn ""a"""\n', [("1", 'def f():\n\treturn "a"')]),
        ("in.csv", f'prompt,"Due\ndate"\n{ROME},x\n', [(1, ROME)]),
        ("in.csv", f'"Due\ndate";prompt\nx;{ROME}\n', [(1, ROME)]),
        ("in.csv", f"id,prompt\n,{ROME}\n ,Hi\n", [(1, ROME), (2, "Hi")]),
        ("in.jsonl", '{"id": null, "prompt": "a"}\n{"id": 0, "prompt": "b"}', [(1, "a"), (0, "b")]),
        ("in.csv", f'prompt;"Price, net, in EUR"\n{ROME};1\n', [(1, ROME)]),
        ("in.tsv", f"prompt\tcity, region, country\n{ROME}\tx\n", [(1, ROME)]),
        ("in.csv", f"id|prompt\n1|{ROME}\n", [("1", ROME)]),
        ("in.csv", f"sep=;\r\nid;prompt\r\n1;{ROME}\r\n", [("1", ROME)]),
        ("in.csv", f"sep=\t\nid\tprompt\n1\t{ROME}\n", [("1", ROME)]),
        ("in.csv", f",,\nid,prompt,x\n1,{ROME},2\n", [("1", ROME)]),
        ("in.csv", f"prompt,x,x\n{ROME},1,2,\nHi,3,4,\n", [(1, ROME), (2, "Hi")]),
    ],
)
def test_what_is_read_is_what_was_typed(tmp_path, name, content, rows):
    assert read(tmp_path / name, content) == rows


@given(
    prompts=st.lists(st.text('a1 ,;"\n').map(str.strip).filter(bool), min_size=1),
    delimiter=st.sampled_from(",;\t"),
    others=st.sampled_from([[], ["a, b; c"]]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_a_csv_writer_wrote_is_read_back(tmp_path, prompts, delimiter, others, quoting):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows([*others, cell] for cell in ("prompt", *prompts))
    assert read(tmp_path / "in.csv", text.getvalue()) == list(enumerate(prompts, 1))


def test_the_model_is_asked_what_was_typed(batch, plans):
    assert batch("in.csv", "prompt\nIs 1,000 a big number?\n")[0] == 0
    assert [plan.prompt.messages[0].content for plan in plans] == ["Is 1,000 a big number?"]


def test_a_column_of_jsonl_is_read_alone(tmp_path, refusal):
    content = f'{{"id": "a", "question": "{ROME}", "source": "web"}}\n'
    assert read(tmp_path / "in.jsonl", content, "question") == [("a", ROME)]
    assert "line 1: The row has no field 'text'" in refusal("in.jsonl", content, "--column", "text")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("in.csv", "a,b\n1,2\n", "--column"),
        ("in.csv", ";\na;b\n1;2\n", "line 2: The first row has no 'prompt', only ['a', 'b']"),
        ("in.txt", "Hi".encode("utf-16"), "UTF-8"),
        ("in.csv", "\n", "no prompts"),
        ("in.csv", "A title\nprompt\nHi", "heading must come first"),
        ("in.json", "[{}]", "JSON array"),
        ("in.tsv", 'id\tprompt\n1\t"Open\n2\tRome?\n3\tA nail of 2"\n4\tParis?\n', "line 2: A quote opens a cell"),
        ("in.csv", 'id,prompt\n1,"Open\n2,Rome?\n3,Paris?\n', "line 2: A quote opens a cell that runs on to line 4"),
        ("in.csv", 'prompt\n"Open\nSay "Rome" now\n', "line 2: A quote opens a cell"),
        ("in.csv", 'id,prompt\n1,"Cut sho', "line 2: The row with the id '1' has a stray quote"),
        ("in.csv", "prompt,Prompt\nRome?,x\n", "line 1: Two columns are called 'prompt'"),
        ("in.csv", "id,prompt,id\n1,Rome?,x\n", "line 1: Two columns are called 'id'"),
        ("in.csv", "id,prompt\ncafé,Rome?\n".encode("cp1252"), "line 2: The row is not valid Unicode"),
        ("in.txt", "Hi\n\ncafé\n".encode("cp1252"), "line 3: The row is not valid Unicode"),
        ("in.csv", '\nid,prompt\n2,"Where is\nRome?"\n7,Hi, you\n', "line 5: The row with the id '7' has too many"),
        ("in.csv", "prompt,note\nRome?,\nHi, you,\n", "line 3: The row has too many cells"),
        ("in.csv", "id,prompt\n1,Where is\nRome?\n", "line 3: The row with the id 'Rome?' has too few cells"),
        ("in.csv", "id,prompt\n1,Rome?\nid,prompt\n2,Oslo?\n", "line 3: The heading is repeated"),
        ("in.jsonl", '{"prompt": "Rome?", "source": "web"}\n', "line 1: source: This field is unknown. To read only"),
        ("in.jsonl", '{"prompt": "Hi"}\n{"id": 9, "promt": "Hi"}', "line 2: promt: This field is unknown"),
        ("in.jsonl", '{"prompt": "Hi"}\n{"prompt": "Hi", "top_p": 5}', "line 2: top_p: Input should be less"),
        ("in.jsonl", '{"prompt": "Hi"}\n\n{oops}', "line 3: The row is not JSON: see column 2."),
        ("in.jsonl", '{"prompt": "Hi"}\n[1]', "line 2: The row must be a JSON object"),
        ("in.jsonl", b'{"prompt": "caf\xe9"}', "line 1: The row is not valid Unicode"),
        ("in.json", '{\n  "prompt": "Rome?"\n}\n', "line 1: The row is not JSON: see column 2. Give one object a line"),
    ],
)
def test_a_file_that_cannot_be_read_as_typed_is_refused_before_any_work(refusal, name, content, cause):
    assert cause in refusal(name, content)
