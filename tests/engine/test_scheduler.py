import threading
from itertools import islice

import pytest

from lfm2_diffusion.decoding.request import Request
from lfm2_diffusion.engine import scheduler as module
from lfm2_diffusion.engine.scheduler import Place, Scheduler, ServiceError, Step, most_open_jobs
from tests.serving import eventually
from tests.web.scripted import Engine

ENGINE = Engine()


def make(queue_size=8, deadline_seconds=60):
    return Scheduler(queue_size=queue_size, deadline_seconds=deadline_seconds, stall_seconds=60)


def submit(scheduler, *prompts, visitor="a", allowance=1000, gone=lambda: False, slots=16):
    plans = [ENGINE.plan(Request(prompt=prompt, max_tokens=slots)) for prompt in prompts]
    return scheduler.submit(plans, visitor=visitor, allowance=allowance, gone=gone)


def work_off(scheduler, run=ENGINE.run):
    """Runs what is queued, on this thread."""
    scheduler.drain(60)
    scheduler.serve(run)


def texts(job):
    return [event.frame.text for event in job.events() if isinstance(event, Step) and event.frame.finish_reason]


def failure(job):
    with pytest.raises(ServiceError) as error:
        texts(job)
    return error.value.code


def test_jobs_run_in_order_of_arrival_and_hear_each_place():
    scheduler, order = make(), []
    jobs = [submit(scheduler, "one"), submit(scheduler, "two", "2"), submit(scheduler, "three")]
    work_off(scheduler, lambda plan: order.append(plan.messages[0].content) or ENGINE.run(plan))
    assert order == ["one", "two", "2", "three"]
    assert list(islice(jobs[2].events(), 3)) == [Place(2), Place(1), Place(0)]
    assert [texts(job) for job in jobs] == [["one"], ["two", "2"], ["three"]]
    assert scheduler.tokens == len("onetwo2three")


def test_a_job_that_leaves_the_queue_never_runs_and_moves_up_those_behind():
    scheduler = make()
    first, leaver, last = (submit(scheduler, prompt) for prompt in "abc")
    scheduler.release(leaver)
    scheduler.release(leaver)
    assert list(islice(last.events(), 2)) == [Place(2), Place(1)]
    work_off(scheduler)
    assert (texts(first), leaver.passes, leaver.outcome, texts(last)) == (["a"], 0, "disconnected", ["c"])


def test_no_pass_begins_for_a_client_that_is_gone_and_its_decoder_is_closed():
    scheduler, closed = make(), []

    def run(plan):
        try:
            yield from ENGINE.run(plan)
        finally:
            closed.append(plan)

    job = submit(scheduler, "endless|x", "never", gone=lambda: scheduler.passes >= 3)
    work_off(scheduler, run)
    assert (job.passes, failure(job), closed) == (3, "disconnected", [job.plans[0]])


def test_the_queue_is_bounded_and_a_freed_place_can_be_taken():
    scheduler = make(queue_size=2)
    jobs = [submit(scheduler, "x") for _ in range(3)]
    with pytest.raises(ServiceError, match="queue is full") as error:
        submit(scheduler, "x", visitor="b")
    assert error.value.retry_seconds >= 1
    scheduler.release(jobs[1])
    assert next(submit(scheduler, "x").events()) == Place(2)


def test_an_allowance_binds_one_visitor_alone():
    scheduler = make()
    first = submit(scheduler, "x", allowance=1)
    with pytest.raises(ServiceError, match="your address"):
        submit(scheduler, "x", allowance=1)
    submit(scheduler, "x", visitor="b", allowance=1)
    scheduler.release(first)
    submit(scheduler, "x", allowance=1)


def test_unread_answers_cannot_take_every_thread():
    scheduler = make(queue_size=0)
    threading.Thread(target=scheduler.serve, args=(ENGINE.run,), daemon=True).start()
    for _ in range(most_open_jobs(0)):
        assert texts(submit(scheduler, "x")) == ["x"]
    with pytest.raises(ServiceError, match="queue is full"):
        submit(scheduler, "x")
    scheduler.drain(0)


def test_a_reader_that_falls_far_behind_is_cut_off(monkeypatch):
    monkeypatch.setattr(module, "MAX_UNREAD_SLOTS", 64 * 10)
    scheduler = make()
    job = submit(scheduler, "endless|x", slots=64)
    work_off(scheduler)
    assert (failure(job), job.passes) == ("unread", 11)


def test_a_failure_ends_one_job_and_its_text_is_neither_shown_nor_logged(caplog):
    scheduler = make()
    failing, sound = submit(scheduler, "fail=2|private"), submit(scheduler, "fine")
    work_off(scheduler)
    with pytest.raises(ServiceError, match=r"^The model failed on this request\.$"):
        texts(failing)
    assert texts(sound) == ["fine"]
    assert "KeyError" in caplog.text
    assert "private" not in caplog.text


def test_when_the_thread_dies_every_job_hears_of_it():
    scheduler = make()
    jobs = [submit(scheduler, "die=2|abc"), submit(scheduler, "x")]
    with pytest.raises(SystemExit):
        scheduler.serve(ENGINE.run)
    assert [failure(job) for job in jobs] == ["unavailable", "unavailable"]
    with pytest.raises(ServiceError, match="has stopped"):
        submit(scheduler, "x")


def test_the_deadline_holds_even_if_the_model_never_comes():
    assert failure(submit(make(deadline_seconds=0.01), "x")) == "deadline"


def test_a_client_that_left_is_noticed_although_its_place_keeps_changing(monkeypatch):
    monkeypatch.setattr(module, "POLL_SECONDS", 0.05)
    scheduler = make(queue_size=50)
    ahead = [submit(scheduler, "x") for _ in range(50)]
    with pytest.raises(ServiceError, match="client left"):
        for _ in submit(scheduler, "y", gone=lambda: True).events():
            threading.Timer(0.01, scheduler.release, [ahead.pop()]).start()
    assert len(ahead) > 25


def test_a_waiting_job_repeats_its_place(monkeypatch):
    monkeypatch.setattr(module, "HEARTBEAT_SECONDS", 0)
    scheduler = make()
    submit(scheduler, "x")
    assert list(islice(submit(scheduler, "y").events(), 2)) == [Place(1), Place(1)]


def test_draining_refuses_new_jobs_and_ends_those_that_outlast_it():
    scheduler = make()
    thread = threading.Thread(target=scheduler.serve, args=(ENGINE.run,), daemon=True)
    thread.start()
    jobs = [submit(scheduler, "endless pace=0.1|x", slots=512), submit(scheduler, "y")]
    eventually(lambda: scheduler.passes)
    scheduler.drain(0)
    with pytest.raises(ServiceError, match="shutting down"):
        submit(scheduler, "z")
    assert [failure(job) for job in jobs] == ["shutdown", "shutdown"]
    eventually(lambda: not thread.is_alive())
