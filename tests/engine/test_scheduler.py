import threading
from itertools import groupby, islice

import pytest

from lfm2_diffusion.engine import job as module
from lfm2_diffusion.engine.job import Place, ServiceError, Step
from lfm2_diffusion.engine.scheduler import Scheduler, most_open_jobs
from lfm2_diffusion.request.request import Request
from lfm2_diffusion.settings import Settings
from tests.serving import eventually
from tests.web.scripted import engine_for

ENGINE = engine_for(Settings())


def make(**settings):
    settings = Settings(**{"queue_size": 8, "max_answers": 1} | settings)
    scheduler = Scheduler(settings)
    scheduler.batcher = engine_for(settings).batcher
    return scheduler


def submit(scheduler, *prompts, visitor="a", allowance=1000, gone=lambda: False, slots=16):
    plans = [ENGINE.plan(Request(prompt=prompt, max_tokens=slots)) for prompt in prompts]
    return scheduler.submit(plans, visitor=visitor, allowance=allowance, gone=gone)


def work_off(scheduler):
    """Runs what is queued, on this thread. Returns the prompts of the open answers, each time that they change."""
    batcher, step, steps = scheduler.batcher, scheduler.batcher.step, []
    batcher.step = lambda: (
        steps.append([answer.plan.prompt.messages[0].content for answer in batcher.running]) or step()
    )
    scheduler.drain(60)
    scheduler.serve(batcher)
    return [prompts for prompts, _ in groupby(steps) if prompts]


def texts(job):
    return [event.frame.text for event in job.events() if isinstance(event, Step) and event.frame.finish_reason]


def failure(job):
    with pytest.raises(ServiceError) as error:
        texts(job)
    return error.value.code


def test_jobs_run_in_order_of_arrival_and_hear_each_place():
    scheduler = make()
    jobs = [submit(scheduler, "one"), submit(scheduler, "two", "2"), submit(scheduler, "three")]
    assert work_off(scheduler) == [["one"], ["two"], ["2"], ["three"]]
    assert list(islice(jobs[2].events(), 3)) == [Place(2), Place(1), Place(0)]
    assert [texts(job) for job in jobs] == [["one"], ["two", "2"], ["three"]]
    assert scheduler.totals.tokens == len("onetwo2three")


def test_a_job_that_leaves_the_queue_never_runs_and_moves_up_those_behind():
    scheduler = make()
    first, leaver, last = (submit(scheduler, prompt) for prompt in "abc")
    scheduler.release(leaver)
    scheduler.release(leaver)
    assert list(islice(last.events(), 2)) == [Place(2), Place(1)]
    work_off(scheduler)
    assert (texts(first), leaver.passes, leaver.outcome, texts(last)) == (["a"], 0, "disconnected", ["c"])


def test_no_pass_begins_for_a_client_that_is_gone_and_its_answer_is_closed():
    scheduler = make()
    job = submit(scheduler, "endless|x", "never", gone=lambda: scheduler.batcher.batches >= 3)
    assert work_off(scheduler) == [["endless|x"]]
    assert (job.passes, failure(job), scheduler.batcher.sequences) == (3, "disconnected", [])


def test_a_job_of_many_choices_shares_the_places_with_those_behind_it():
    scheduler = make(max_answers=2)
    many, other = submit(scheduler, "a", "b", "c", "d"), submit(scheduler, "other")
    assert work_off(scheduler) == [["a", "other"], ["other", "b"], ["other", "c"], ["d"]]
    assert (texts(many), texts(other)) == (list("abcd"), ["other"])


def test_a_newcomer_takes_a_place_from_a_job_that_has_them_all():
    scheduler, late = make(max_answers=3), []
    many, step = submit(scheduler, "first answer", "second answer", "third answer"), scheduler.batcher.step

    def step_and_arrive():
        if scheduler.batcher.batches == 2:
            scheduler._closed, closed = None, scheduler._closed
            late.append(submit(scheduler, "hi"))
            scheduler._closed = closed
        return step()

    scheduler.batcher.step = step_and_arrive
    all_three, shared = ["first answer", "second answer", "third answer"], ["first answer", "second answer", "hi"]
    assert work_off(scheduler)[:3] == [all_three, shared, all_three]
    assert next(late[0].events()) == Place(0)
    assert (texts(many), texts(late[0])) == (all_three, ["hi"])


def test_many_choices_leave_some_of_the_pool_to_others():
    scheduler = make(max_answers=8, pool_megabytes=1)
    submit(scheduler, *"abcd", slots=250)
    assert work_off(scheduler) == [["a", "b", "c"], ["d"]]


def test_what_does_not_fit_the_pool_waits_and_is_told_so():
    scheduler = make(max_answers=8, pool_megabytes=1)
    jobs = [submit(scheduler, prompt, slots=400) for prompt in "abc"]
    assert work_off(scheduler) == [["a", "b"], ["c"]]
    assert list(islice(jobs[2].events(), 2)) == [Place(1), Place(0)]


def test_a_reader_of_last_frames_stops_when_its_client_has_left():
    scheduler, left = make(max_answers=2), []
    plans = [ENGINE.plan(Request(prompt=prompt)) for prompt in ("one", "three")]
    job = scheduler.submit(plans, visitor="a", allowance=1, gone=lambda: bool(left), every_frame=False)
    work_off(scheduler)
    steps = job.last_frames()
    left.append(next(steps).frame.text)
    with pytest.raises(ServiceError, match="client left"):
        next(steps)
    assert left == ["one"]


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
    threading.Thread(target=scheduler.serve, args=(scheduler.batcher,), daemon=True).start()
    for _ in range(most_open_jobs(Settings(queue_size=0, max_answers=1))):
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
    scheduler = make(max_answers=2)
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
        scheduler.serve(scheduler.batcher)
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
    thread = threading.Thread(target=scheduler.serve, args=(scheduler.batcher,), daemon=True)
    thread.start()
    jobs = [submit(scheduler, "endless pace=0.1|x", slots=512), submit(scheduler, "y")]
    eventually(lambda: scheduler.totals.passes)
    scheduler.drain(0)
    with pytest.raises(ServiceError, match="shutting down"):
        submit(scheduler, "z")
    assert [failure(job) for job in jobs] == ["shutdown", "shutdown"]
    eventually(lambda: not thread.is_alive())


def test_an_idle_server_gives_back_its_large_caches(monkeypatch):
    scheduler = make()
    pool, small = scheduler.batcher.kv_cache, 64 * ENGINE.backend.traits.bytes_per_position
    jobs = [submit(scheduler, "short"), submit(scheduler, "long " * 100)]
    monkeypatch.setattr("lfm2_diffusion.engine.scheduler.IDLE_SECONDS", 0.01)
    monkeypatch.setattr("lfm2_diffusion.engine.scheduler.IDLE_POOL_BYTES", 2 * small)
    thread = threading.Thread(target=scheduler.serve, args=(scheduler.batcher,))
    thread.start()
    assert all(map(texts, jobs))
    eventually(lambda: pool.bytes <= small)
    scheduler.drain(0)
    thread.join()
