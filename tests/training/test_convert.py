"""`lfm2-diffusion convert`, as a user runs it."""

import itertools
import json
import re
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
from filelock import FileLock
from huggingface_hub import ModelCard
from transformers import AutoModelForCausalLM, AutoTokenizer

from lfm2_diffusion import Request, load
from lfm2_diffusion.cli import main
from lfm2_diffusion.engine.engine import Engine
from lfm2_diffusion.training import counting, drafts, resources, schedule, trainer
from tests.causal_checkpoints import UNUSED
from tests.checkpoints import TOY
from tests.serving import eventually, serve

FILES = {"README.md", "adapter_config.json", "adapter_model.safetensors"}
FILES |= {"diffusion_config.json", "drafts.safetensors", "training.json"}
CHAT = [{"role": "user", "content": "Why is the sky blue?"}]


def convert(base, out, *flags, minutes=0.1):
    return main(["convert", str(base), str(out), "--threads=1", f"--minutes={minutes}", *map(str, flags)])


def record_of(out):
    return json.loads((out / "training.json").read_text())


def contents(out):
    return {file.name: file.read_bytes() for file in out.iterdir()}


@pytest.fixture(scope="module", autouse=True)
def short_runs():
    """The clock ticks when it is read, so a run does the same work on every machine."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(schedule, "time", SimpleNamespace(monotonic=itertools.count(step=0.02).__next__))
        patch.setattr(drafts, "LEAST_SCORED_SLOTS", 1)
        yield


@pytest.fixture(scope="module")
def converted(llama, tmp_path_factory):
    out = tmp_path_factory.mktemp("converted") / "out"
    assert convert(llama, out) == 0
    return out


@pytest.fixture
def copy(converted, tmp_path):
    return shutil.copytree(converted, tmp_path / "copy")


def test_each_type_is_converted_and_served_with_its_own_text(base, tmp_path, capsys, client_of):
    out = tmp_path / "my model"
    assert convert(base, out) == 0
    report, progress = capsys.readouterr()
    losses = [float(loss) for loss in re.findall(r"held-out loss ([\d.]+)", progress)]
    assert min(losses) < losses[0] - 0.5 and record_of(out)["best_loss"] == pytest.approx(min(losses), abs=1e-3)
    assert "tokens a pass" in report and "the speed of ar" in report and "░" in report and f"'{out}'" in report
    assert contents(out).keys() == FILES and ModelCard.load(out / "README.md").data.library_name == "peft"

    tokenizer = AutoTokenizer.from_pretrained(base)
    assert json.loads((out / "diffusion_config.json").read_text())["mask_id"] == tokenizer.vocab[UNUSED[-1]]
    prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt")
    expected = AutoModelForCausalLM.from_pretrained(base).generate(**prompt, max_new_tokens=12, do_sample=False)[
        0, -12:
    ]
    engine = load(out, backend="float", threads=1)
    for fields in ({"mode": "ar"}, {"mode": "speculative"}, {"mode": "diffusion", "tolerance": 1}):
        assert (
            list(engine.answer(Request(messages=CHAT, max_tokens=12, temperature=0, **fields)).ids) == expected.tolist()
        )

    with serve(out, threads=1) as server:
        create = client_of(server).chat.completions.create
        plain, denoised = (
            create(model="", messages=CHAT, max_tokens=12, extra_body=fields).choices[0].message.content
            for fields in ({"mode": "ar"}, {"mode": "diffusion", "tolerance": 1})
        )
    assert plain == denoised != ""


def test_a_finished_folder_is_only_reported_on_until_it_gets_more_minutes(llama, copy):
    before, record = contents(copy), record_of(copy)
    assert 0.8 * 6 <= record["seconds"] <= 6
    assert convert(llama, copy) == 0
    assert contents(copy) | {"README.md": b""} == before | {"README.md": b""}

    (copy / "README.md").write_text("Mine.")
    assert convert(llama, copy, minutes=0.2) == 0
    after = record_of(copy)
    assert after["slots"] > record["slots"] and after["best_loss"] < record["best_loss"] and after["seconds"] <= 12
    assert (copy / "README.md").read_text() == "Mine."


def test_an_adapter_that_gets_worse_does_not_replace_the_best(llama, copy, monkeypatch):
    before = contents(copy)
    monkeypatch.setattr(
        trainer.Trainer, "learn", lambda self, *_: [one.data.mul_(0.5) for one in self.adapter.parameters]
    )
    assert convert(llama, copy, minutes=0.15) == 0
    assert contents(copy)["adapter_model.safetensors"] == before["adapter_model.safetensors"]


def test_a_converted_model_is_trained_further_on_its_own_base(llama, converted, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer.Trainer, "learn", lambda *_: None)
    assert convert(converted, tmp_path) == 0
    assert contents(tmp_path)["adapter_model.safetensors"] == contents(converted)["adapter_model.safetensors"]
    assert record_of(tmp_path)["base"] == str(llama)


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_after_an_interruption_the_folder_is_served_and_the_command_goes_on(llama, tmp_path, stop, status, capsys):
    saves_often = "from lfm2_diffusion.training import schedule; schedule.LONGEST_UNSAVED_SECONDS = 0; import sys"
    as_in_a_terminal = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"  # not a background job
    program = f"{saves_often}; {as_in_a_terminal}; from lfm2_diffusion.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", program, "convert", llama, out := tmp_path / "out", "--threads=1", "--minutes=60"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            eventually(lambda: (out / "training.json").exists() and record_of(out)["slots"] > 500, 120)
        finally:
            process.send_signal(stop)
        assert "Traceback" not in process.communicate()[1] and process.returncode == status
    assert load(out, threads=1).answer(Request(prompt="Hi", mode="diffusion", max_tokens=8)).finish_reason

    record = record_of(out)
    assert convert(llama, out, minutes=record["seconds"] / 60 + 0.1) == 0
    first_loss = float(re.search(r"held-out loss ([\d.]+)", capsys.readouterr().err)[1])
    assert first_loss <= record["best_loss"] + 0.05 and record_of(out)["slots"] > record["slots"]
    assert contents(out).keys() == FILES


def test_the_users_prompts_are_read_as_batch_reads_them_and_never_counted(llama, tmp_path, monkeypatch):
    questions = [f"Is {number},000 a lot?" for number in range(20)]
    (tmp_path / "in.csv").write_text("\ufeffid;text\r\n" + "".join(f"{one[3:5]};{one}\r\n" for one in questions))
    asked, finish_all = set(), Engine.finish_all

    def recording(engine, plans):
        return finish_all(engine, (asked.add(engine.tokenizer.decode(plan.prompt.ids)) or plan for plan in plans))

    monkeypatch.setattr(Engine, "finish_all", recording)
    counted, add = [], counting.Counter.add
    monkeypatch.setattr(counting.Counter, "add", lambda self, chat: counted.append(chat) or add(self, chat))
    flags = ["--prompts", tmp_path / "in.csv", "--column", "text", "--system", "Be kind."]
    assert convert(llama, tmp_path / "out", *flags, minutes=0.2) == 0
    given = {f"system\n\nBe kind.user\n\n{one}assistant\n\n" for one in questions}
    assert {text for text in asked if "a lot?" in text} == given
    engine = load(tmp_path / "out", threads=1)
    assert counted and not any("a lot?" in engine.tokenizer.decode(chat.prompt) for chat in counted)
    assert "Be kind." in engine.tokenizer.decode(engine.plan(Request(prompt="Hi")).prompt.ids)


@pytest.fixture
def refusal(capsys):
    def run(*arguments, **options):
        assert convert(*arguments, **options) == 1
        return capsys.readouterr().err.splitlines()[-1]

    return run


def test_nothing_of_the_users_is_overwritten(llama, copy, refusal, tmp_path):
    (tmp_path / "prompts.txt").write_text("\n".join(map(str, range(20))))
    before, base_before = contents(copy), contents(llama)
    assert "no empty folder" in refusal(llama, llama)
    assert "no empty folder" in refusal(llama, tmp_path / "prompts.txt")
    assert "one folder" in refusal(copy, copy)
    assert "another --system" in refusal(llama, copy, "--system", "Be kind.")
    assert "other prompts" in refusal(llama, copy, "--prompts", tmp_path / "prompts.txt")
    assert "another base" in refusal(shutil.copytree(llama, tmp_path / "other"), copy)
    assert (contents(copy), contents(llama)) == (before, base_before)
    with FileLock(copy / ".convert.lock"):
        assert "Another convert" in refusal(llama, copy)


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ([], "has no prompts"),
        (['{"prompt": "Hi"}'] * 30, "1 different prompts: give at least 16"),
        (['{"prompt": "Hi"}', '{"promt": "Hi"}'], "in.jsonl, line 2: promt"),
        (['{"prompt": "Hi"}', json.dumps({"prompt": "?!" * 5000})], "in.jsonl, line 2: The prompt has"),
    ],
)
def test_bad_prompts_are_refused_and_can_be_mended(llama, tmp_path, refusal, lines, words):
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    assert words in refusal(llama, tmp_path / "out", "--prompts", tmp_path / "in.jsonl")
    assert not list(tmp_path.glob("out/*"))


def test_what_cannot_work_is_refused_at_the_start(llama, tmp_path, refusal, monkeypatch):
    out = tmp_path / "out"
    assert "'lfm2' cannot be converted" in refusal(TOY, out)
    assert "--minutes" in refusal(llama, out, minutes=0) and "--minutes" in refusal(llama, out, minutes="nan")
    assert "missing.txt cannot be used" in refusal(llama, out, "--prompts", tmp_path / "missing.txt")
    with monkeypatch.context() as patch:
        patch.setattr(resources, "memory_budget", lambda: 1 << 30)
        assert re.search(r"needs about [\d.]+ GB of memory, and there are 1.1 GB", refusal(llama, out))
    assert not out.exists()
    assert "raise --minutes" in refusal(llama, out, minutes=0.001)
    assert convert(llama, out) == 0
