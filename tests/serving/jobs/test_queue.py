import threading
from contextlib import ExitStack, contextmanager

import pytest
from servers import wait_until

from eigenslide.core.errors import JobError
from eigenslide.serving.jobs import queue
from eigenslide.serving.jobs.records import JobFiles, JobSpec, Pending

ORDER = JobSpec(slides=("a.svs",), regions=None, slide_mpp=None, clinical_value=None, top_tiles=0)


class Waiting:
    """Runs each job until it is let go."""

    def __init__(self, *, let_go=False):
        self.let_go = let_go

    def run(self, job_id, order, progress):
        while not self.let_go:
            progress(1, 2)
            threading.Event().wait(0.02)
        return {"heatmaps": list(order.slides)}

    def close(self):
        pass


@contextmanager
def running(folder, runner):
    jobs = queue.JobQueue(JobFiles(str(folder)), runner, capacity=2, on_finish=lambda job: None)
    jobs.start()
    try:
        yield jobs
    finally:
        jobs.stop()


def submit(jobs):
    with jobs.place() as job_id:
        return jobs.submit(job_id, ORDER).id


def reaches(jobs, job_id, state):
    return wait_until(lambda: jobs.files.job(job_id).state == state, patience_s=60)


@pytest.fixture(autouse=True)
def quick_beats(monkeypatch):
    monkeypatch.setattr(queue, "BEAT_S", 0.05)


@pytest.mark.parametrize("on_s3", [False, True])
def test_the_queue_is_bounded_and_the_next_server_finishes_it(tmp_path, request, on_s3):
    folder = request.getfixturevalue("s3") if on_s3 else tmp_path
    with running(folder, Waiting()) as first:
        ids = [submit(first), submit(first)]
        with pytest.raises(queue.QueueFullError):
            submit(first)
        wait_until(lambda: first.files.job(ids[0]).tiles_done == 1)
    assert [first.files.pending(each).attempts for each in ids] == [0, 0]
    with running(folder, Waiting(let_go=True)) as second:
        assert all(reaches(second, each, "done") for each in ids)
    assert second.files.job(ids[0]).heatmaps == ["a.svs"]
    assert not second.files.pending_ids()


def test_a_live_servers_job_is_left_alone_and_any_server_can_delete_it(tmp_path):
    with ExitStack() as stack:
        first = stack.enter_context(running(tmp_path, Waiting()))
        second = stack.enter_context(running(tmp_path, Waiting(let_go=True)))
        job_id = submit(first)
        reaches(second, job_id, "running")
        assert reaches(second, submit(second), "done")
        threading.Event().wait(0.3)
        assert second.files.job(job_id).state == "running"
        second.delete(job_id)
        wait_until(lambda: not len(first), patience_s=60)
        assert first.files.job(job_id) is None


@pytest.mark.parametrize(("attempts", "state"), [(1, "done"), (3, "failed")])
def test_a_killed_servers_job_is_taken_over_but_not_for_ever(
    tmp_path, monkeypatch, attempts, state
):
    monkeypatch.setattr(queue, "SILENCE_S", 0.2)
    files = JobFiles(str(tmp_path))
    job = queue.JobQueue(files, Waiting(), capacity=1, on_finish=print).submit("0" * 32, ORDER)
    files.beat("killed")
    files.save(Pending(job=job, order=ORDER, server="killed", attempts=attempts))
    with running(tmp_path, Waiting(let_go=True)) as jobs:
        assert reaches(jobs, job.id, state)


def test_a_job_outlasts_a_brief_outage(tmp_path, monkeypatch):
    monkeypatch.setattr(queue, "AFTER_OUTAGE_S", 0)
    outages = [JobError("the storage failed")] * 2

    class Unlucky(Waiting):
        def run(self, *_):
            if outages:
                raise outages.pop()
            return {}

    with running(tmp_path, Unlucky()) as jobs:
        assert reaches(jobs, submit(jobs), "done")
    assert not outages
