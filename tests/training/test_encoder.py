"""`convert` on an encoder: its noise, its gradients, and the command as a user runs it."""

import csv
import json
import random
import re

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForMaskedLM

from lfm2_diffusion import Request, load
from lfm2_diffusion.cli import main
from lfm2_diffusion.models.modernbert import as_chat_model
from lfm2_diffusion.training.canvases import Canvases, padding_id
from lfm2_diffusion.training.chats import Chat
from tests.checkpoints import read
from tests.passes import both_ways, float_backend, run, some_ids
from tests.serving import serve
from tests.web.raw import user

ANSWER = "It is blue."
PROMPTS = [f"What is colour number {number}?" for number in range(40)]


def convert(base, out, *flags, minutes=0.1):
    return main(["convert", str(base), str(out), "--threads=1", f"--minutes={minutes}", *map(str, flags)])


def jsonl(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def converted(encoder_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder")
    with (folder / "chats.csv").open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file).writerows([("Prompt", "Reply"), *((prompt, ANSWER) for prompt in PROMPTS)])
    assert convert(encoder_folder, folder / "out", "--prompts", folder / "chats.csv", "--answers=reply", minutes=2) == 0
    return folder / "out"


def test_an_encoder_learns_the_users_answers_and_where_they_end(converted, client_of):
    assert "Its maker gave the prompts and their answers" in (converted / "README.md").read_text()
    with serve(converted, threads=1) as server:
        reply = client_of(server).chat.completions.create(model="", messages=user("What is colour number 77?"))
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (ANSWER, "stop")


def test_the_merged_adapter_gives_the_logits_of_peft(encoder_folder, converted):
    checkpoint, ids = read(converted), some_ids(40)
    assert not any(map(checkpoint.weights.adapts, checkpoint.network.linears))
    with torch.no_grad():
        theirs = PeftModel.from_pretrained(AutoModelForMaskedLM.from_pretrained(encoder_folder), converted)
        expected = theirs(torch.tensor([ids])).logits[0]
    torch.testing.assert_close(run(float_backend(checkpoint), both_ways(ids)), expected, atol=2e-3, rtol=0)
    assert (run(float_backend(read(encoder_folder)), both_ways(ids)) - expected).abs().max() > 1


def test_a_teacher_writes_the_chats_and_a_second_run_goes_on(encoder_folder, llama, tmp_path, capsys):
    assert convert(encoder_folder, tmp_path, "--teacher", llama, minutes=0.05) == 0
    report, progress = capsys.readouterr()
    losses = [float(loss) for loss in re.findall(r"held-out loss ([\d.]+)", progress)]
    assert min(losses) < losses[0] and "answers end by themselves" in report
    assert "A model, `llama`, wrote the answers" in (tmp_path / "README.md").read_text()
    first = json.loads((tmp_path / "training.json").read_text())
    assert convert(encoder_folder, tmp_path, "--teacher", llama, minutes=0.1) == 0
    assert json.loads((tmp_path / "training.json").read_text())["steps"] > first["steps"]
    assert convert(encoder_folder, tmp_path, minutes=0.2) and "another teacher" in capsys.readouterr().err
    assert load(tmp_path, threads=1).answer(Request(prompt="Hi", max_tokens=8)).finish_reason


def test_messages_may_end_with_their_answer_and_the_teacher_writes_the_rest(encoder_folder, llama, tmp_path):
    answered = [{"messages": [*user(prompt), {"role": "assistant", "content": ANSWER}]} for prompt in PROMPTS]
    file = jsonl(tmp_path / "chats.jsonl", [*answered, *({"prompt": f"Why {number}?"} for number in range(9))])
    assert convert(encoder_folder, tmp_path / "out", "--prompts", file, "--teacher", llama, minutes=0.05) == 0
    assert json.loads((tmp_path / "out/training.json").read_text())["teacher"] == str(llama)


@pytest.mark.parametrize(
    ("row", "cause"),
    [({"prompt": "Hi"}, "line 41: The row has no field 'answer'"), ({"prompt": "Hi", "answer": 5}, "is not text")],
)
def test_a_row_without_a_usable_answer_is_named(encoder_folder, tmp_path, capsys, row, cause):
    file = jsonl(tmp_path / "chats.jsonl", [*({"prompt": prompt, "answer": ANSWER} for prompt in PROMPTS), row])
    assert convert(encoder_folder, tmp_path / "out", "--prompts", file, "--answers=answer")
    assert cause in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_a_causal_model_takes_no_teacher(llama, tmp_path, capsys):
    assert convert(llama, tmp_path / "out", "--teacher", llama)
    assert "are for encoders" in capsys.readouterr().err and not (tmp_path / "out").exists()


@pytest.mark.parametrize("has_ended", [True, False])
def test_every_target_is_a_mask_over_its_token_and_a_cut_answer_teaches_no_end(encoder_folder, has_ended):
    base, rng = read(encoder_folder), random.Random(0)
    _, config = as_chat_model(base.source, base.tokenizer, None)
    for length in (1, 2, 15, 16, 17, 64, 150) * 20:
        answer = some_ids(length, length) + [*config.closing_ids, padding_id(config)] * has_ended
        for block in Canvases(config)(Chat(some_ids(9), answer, has_ended, []), rng):
            start = block.targets[0].row - block.targets[0].slot
            assert all(block.ids[row] == config.blank_id and row - slot == start for row, slot, _ in block.targets)
            assert has_ended or max(slot for _, slot, _ in block.targets) < length
            shown = zip(block.ids[start:], answer[:length], strict=False)
            assert all(token in (right, config.blank_id) for token, right in shown)
