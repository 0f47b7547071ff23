"""Starting, failing and stopping."""

import os
import re
import signal
import subprocess
import sys
import threading
import time

import openai
import pytest

from lfm2_diffusion.errors import LoadError
from lfm2_diffusion.settings import Settings
from lfm2_diffusion.web import create_app
from lfm2_diffusion.web import server as server_module
from tests.serving import ROOT, eventually, serve
from tests.web import scripted as script
from tests.web.raw import ENDLESS, lines, occupy, user
from tests.web.scripted import APP

DOCKER_PATIENCE_SECONDS = 10


def workers(server):
    return [int(pid) for pid in re.findall(r"Booting worker with pid: (\d+)", server.log)]


def loading(signal_file, **options):
    return serve(app=APP, ready=False, environment={"SCRIPTED_LOAD": str(signal_file)}, **options)


def test_a_load_slower_than_the_worker_timeout_shows_progress_and_then_serves(tmp_path):
    with loading(tmp_path / "go", arguments=["--timeout", "3"]) as server:
        eventually(lambda: server.get("/api/ready").json()["stage"] == "calibrating")
        ready = server.get("/api/ready")
        state = {"ready": False, "stage": "calibrating", "progress": 0.25, "notice": "A notice.", "auth": False}
        assert (ready.status_code, ready.json()) == (503, state)
        assert (server.get("/").status_code, server.get("/health").status_code) == (200, 503)
        refused = server.get("/api/generate?prompt=hi")
        assert (refused.status_code, refused.json()["code"], refused.headers["Retry-After"]) == (503, "loading", "5")
        assert server.get("/v1/models").json()["error"]["code"] == "loading"
        time.sleep(4.5)
        (tmp_path / "go").touch()
        assert server.settled()["ready"]
        assert server.generate(prompt="hi")[-1]["text"] == "hi"
        assert (server.get("/health").status_code, len(workers(server))) == (200, 1)


@pytest.mark.parametrize(
    ("fault", "shown", "logged"),
    [("refuse", "The folder is empty: fill it.", "fill it"), ("crash", "the server's log has the cause", "secret")],
)
def test_a_failed_load_reports_its_cause_but_no_exception(tmp_path, fault, shown, logged):
    (tmp_path / "go").write_text(fault)
    with loading(tmp_path / "go") as server:
        assert server.settled()["stage"] == "failed"
        for path in ("/api/ready", "/health", "/api/generate?prompt=hi"):
            response = server.get(path)
            assert response.status_code == 503
            assert shown in response.json()["error"]
            assert "secret" not in response.text
        eventually(lambda: logged in server.log)
        assert ("Traceback" in server.log) == (fault == "crash")


def test_a_folder_without_a_model_is_one_sentence_in_the_log_and_for_the_page(tmp_path):
    with serve(tmp_path, ready=False) as server:
        sentence = server.settled()["error"]
        assert "config.json" in sentence
        eventually(lambda: sentence in server.log)
        assert "Traceback" not in server.log


def test_a_worker_killed_while_calibrating_or_serving_comes_back_on_two_threads(toy_folder, toy_answers, tmp_path):
    prompt, answer = next(iter(toy_answers.items()))
    with serve(toy_folder, ready=False, threads=2, cache_dir=tmp_path) as server:
        eventually(lambda: "Loading: calibrating" in server.log, 300)
        for count in (2, 3):
            os.kill(workers(server)[-1], signal.SIGKILL)
            eventually(lambda count=count: len(workers(server)) == count)
            assert server.settled()["ready"]
            assert server.generate(prompt=prompt)[-1]["text"] == answer
        assert "calibrating" not in server.log.rpartition("Booting worker")[2]


def test_a_port_in_use_is_one_line_that_names_the_setting(scripted):
    with pytest.raises(SystemExit, match=rf"^Address already in use.*{scripted.port}.*LFM2_HOST or PORT\.$"):
        server_module.serve(Settings(port=scripted.port), script.load)


def test_the_process_that_forks_imports_no_torch():
    code = "import sys, lfm2_diffusion.web.server; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


def test_a_failure_ends_its_request_alone(scripted, client_of):
    *frames, last = scripted.generate(prompt="fail=3|private words")
    assert (len(frames), last) == (3, {"error": "The model failed on this request.", "code": "internal"})
    create = client_of(scripted).chat.completions.create
    with pytest.raises(openai.InternalServerError, match="The model failed"):
        create(model="", messages=user("fail=3|private words"))
    with pytest.raises(openai.APIError, match="The model failed"):
        list(create(model="", messages=user("fail=3|private words"), stream=True))
    assert scripted.generate(prompt="fine")[-1]["text"] == "fine"
    assert "KeyError" in scripted.log
    assert "private words" not in scripted.log


def test_deadline_hang_and_death():
    with serve(app=APP, deadline_seconds=1, stall_seconds=1) as server:
        assert server.generate(prompt=ENDLESS, max_tokens=512)[-1]["code"] == "deadline"
        late = server.post("/v1/completions", {"prompt": ENDLESS, "max_tokens": 512})
        assert (late.status_code, late.json()["error"]["code"]) == (504, "deadline")
        assert server.get("/health").status_code == 200

        assert server.generate(prompt="hang=1|abc")[-1]["code"] == "deadline"
        eventually(lambda: server.get("/health").status_code == 503, script.HANG_SECONDS)
        eventually(lambda: server.get("/health").status_code == 200)

        assert server.generate(prompt="die=1|abc")[-1]["code"] == "unavailable"
        for path in ("/health", "/api/ready", "/v1/models", "/api/generate?prompt=hi"):
            assert server.get(path).status_code == 503
        assert server.metric("lfm2_ready") == 0


def test_sigterm_finishes_short_answers_and_ends_long_ones_cleanly():
    with serve(app=APP, max_answers=1) as server:
        bodies = [{"prompt": "pace=0.1|short"}, {"prompt": ENDLESS, "max_tokens": 512}, {"prompt": "behind"}]
        streams = [lines(server.post("/api/generate", body, stream=True)) for body in bodies]
        server.process.terminate()
        assert server.process.wait(DOCKER_PATIENCE_SECONDS) == 0
        short, long, behind = (list(stream)[-1] for stream in streams)
        assert (short["text"], long["code"], behind["code"]) == ("short", "shutdown", "shutdown")
        assert "SIGKILL" not in server.log


def test_sigterm_does_not_wait_for_a_load(tmp_path):
    with loading(tmp_path / "never") as server:
        server.get("/")
        server.process.terminate()
        assert server.process.wait(DOCKER_PATIENCE_SECONDS) == 0
        assert "SIGKILL" not in server.log


def test_a_new_connection_after_sigterm_is_refused_while_others_finish():
    with serve(app=APP) as server, occupy(server):
        server.process.terminate()
        eventually(lambda: server.get("/health").status_code == 503)
        refused = server.post("/api/generate", {"prompt": "late"})
        assert (refused.status_code, refused.json()["code"]) == (503, "shutdown")
        assert server.get("/api/ready").json()["stage"] == "stopping"
        assert server.process.wait(DOCKER_PATIENCE_SECONDS) == 0


def test_ctrl_c_does_not_wait_for_an_answer_and_says_so_to_its_reader():
    with serve(app=APP, max_answers=1) as server:
        bodies = [{"prompt": ENDLESS, "max_tokens": 512}, {"prompt": "behind"}]
        streams = [lines(server.post("/api/generate", body, stream=True)) for body in bodies]
        os.killpg(server.process.pid, signal.SIGINT)
        assert server.process.wait(DOCKER_PATIENCE_SECONDS) == 0
        assert [list(stream)[-1]["code"] for stream in streams] == ["shutdown", "shutdown"]
        assert not re.search("SIGKILL|Traceback", server.log)


def test_a_host_can_wait_for_the_model_and_signal_that_a_client_is_gone():
    app, gone = create_app(Settings(), wait=True, load=script.load), threading.Event()
    client = app.test_client()
    assert client.get("/health").status_code == 200
    scope = {"asgi.scope": {"client_gone": gone}}
    response = client.post("/api/generate", json={"prompt": ENDLESS, "max_tokens": 512}, environ_base=scope)
    gone.set()
    assert response.text.endswith('"code":"disconnected"}\n')
    app.extensions["service"].scheduler.drain(0)


def test_a_host_that_waits_hears_of_a_failed_load():
    def refuse(settings, report):
        raise LoadError("No such model.")

    with pytest.raises(LoadError, match="No such model"):
        create_app(Settings(), wait=True, load=refuse)


def test_the_collector_passes_over_what_loading_has_left():
    with serve(app="tests.web.scripted:app_that_tells_of_its_heap()") as server:
        eventually(lambda: int(server.get("/frozen").text) > 10_000)
