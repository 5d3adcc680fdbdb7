"""One server's jobs, run one after another.

Servers that share a folder answer for each other's jobs, and take over those of one that falls
silent. Two may then run the same job, which costs time and changes no result.
"""

import logging
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any, Protocol
from uuid import uuid4

from eigenslide.core.errors import EigenslideError, JobError
from eigenslide.serving.jobs.records import Job, JobFiles, JobSpec, Pending

log = logging.getLogger(__name__)

BEAT_S, SILENCE_S, AFTER_OUTAGE_S = 2, 20, 15
MAX_ATTEMPTS = 3

Progress = Callable[[int, int], None]
"""Takes the tiles done and their total. It raises if the job is no longer wanted."""


class Runner(Protocol):
    def run(self, job_id: str, spec: JobSpec, progress: Progress) -> dict[str, Any]:
        """The fields of the finished job."""

    def close(self) -> None:
        """Make a `run` in another thread end soon."""


class QueueFullError(EigenslideError):
    pass


class _UnwantedError(Exception):
    """The job was deleted or taken over, or the server is stopping."""


class JobQueue:
    def __init__(
        self, files: JobFiles, runner: Runner, *, capacity: int, on_finish: Callable[[Job], None]
    ) -> None:
        self.files, self._runner = files, runner
        self._capacity, self._on_finish = capacity, on_finish
        self._name = uuid4().hex
        self._held: dict[str, None] = {}
        self._arriving = 0
        self._places, self._writing = threading.Condition(), threading.Lock()
        self._stopping = threading.Event()
        self._threads = [threading.Thread(target=t, daemon=True) for t in (self._work, self._keep)]

    def __len__(self) -> int:
        return len(self._held) + self._arriving

    @property
    def is_working(self) -> bool:
        return all(thread.is_alive() for thread in self._threads)

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        """Leave unfinished jobs to the next server, which needn't wait for this one's silence."""
        self._stopping.set()
        with self._places:
            self._places.notify()
        self._runner.close()
        for thread in self._threads:
            thread.join()
        self.files.sign_off(self._name)

    @contextmanager
    def place(self) -> Iterator[str]:
        """Hold a place, and give the id of the job to submit in it."""
        with self._places:
            if len(self) >= self._capacity:
                raise QueueFullError(f"the queue holds its {self._capacity} jobs; try again later")
            self._arriving += 1
        job_id = uuid4().hex
        try:
            yield job_id
        finally:
            with self._places:
                self._arriving -= 1

    def submit(self, job_id: str, spec: JobSpec) -> Job:
        job = Job(id=job_id, created=datetime.now(UTC))
        self._hold(Pending(job=job, order=spec, server=self._name))
        return job

    def delete(self, job_id: str) -> None:
        with self._writing:
            self.files.forget(job_id)
        self._release(job_id)

    def _hold(self, pending: Pending) -> None:
        self.files.beat(self._name)
        self.files.save(pending)
        with self._places:
            self._held[pending.job.id] = None
            self._places.notify()

    def _release(self, job_id: str) -> None:
        with self._places:
            self._held.pop(job_id, None)

    def _keep(self) -> None:
        with _logged("clearing abandoned uploads"):
            self.files.drop_abandoned_uploads()
        while not self._stopping.is_set():
            with _logged("looking after the jobs' folder"):
                if self._held:
                    self.files.beat(self._name)
                self._adopt()
            self._stopping.wait(BEAT_S)

    def _adopt(self) -> None:
        others = filter(None, map(self.files.pending, self.files.pending_ids() - set(self._held)))
        for pending in sorted(others, key=lambda pending: pending.job.created):
            # One of our own is here if the storage failed while it ran.
            ours = pending.server == self._name and not self._arriving
            if len(self) < self._capacity and (
                ours or self.files.silent_for_s(pending.server) > SILENCE_S
            ):
                job = Job(id=pending.job.id, created=pending.job.created)
                with self._writing:
                    if self.files.pending(job.id) == pending:
                        self._hold(pending.model_copy(update={"job": job, "server": self._name}))

    def _work(self) -> None:
        while True:
            with self._places:
                self._places.wait_for(lambda: self._held or self._stopping.is_set())
                if self._stopping.is_set():
                    return
                job_id = next(iter(self._held))
            with _logged("recording a job"):
                self._attempt(job_id)
            self._release(job_id)

    def _attempt(self, job_id: str) -> None:
        def progress(done: int, total: int) -> None:
            if self._stopping.is_set():
                raise _UnwantedError
            self._update(job_id, tiles_done=done, tiles_total=total)

        try:
            pending = self._update(job_id, attempts=1, state="running")
            result = self._result(pending, progress)
            with self._writing:
                job = self._ours(job_id).job.model_copy(update=result)
                self.files.finish(job)
            self._on_finish(job)
        except _UnwantedError:
            if self.files.job(job_id) is None:
                self.files.forget(job_id)
            elif self._stopping.is_set():
                self._update(job_id, attempts=-1, state="queued", tiles_done=0)

    def _result(self, pending: Pending, progress: Progress) -> dict[str, Any]:
        if pending.attempts > MAX_ATTEMPTS:
            return {"state": "failed", "error": f"it was interrupted {MAX_ATTEMPTS} times"}
        try:
            return {"state": "done", **self._runner.run(pending.job.id, pending.order, progress)}
        except Exception as error:
            if self._stopping.is_set() or isinstance(error, _UnwantedError):
                raise _UnwantedError from None
            if isinstance(error, JobError) and pending.attempts < MAX_ATTEMPTS:
                self._stopping.wait(AFTER_OUTAGE_S)
                raise
            if isinstance(error, EigenslideError):
                return {"state": "failed", "error": str(error)}
            log_error("a slide job", error)
            return {"state": "failed", "error": f"the server met a {type(error).__name__}"}

    def _update(self, job_id: str, *, attempts: int = 0, **changes: object) -> Pending:
        with self._writing:
            old = self._ours(job_id)
            job = old.job.model_copy(update=changes)
            new = old.model_copy(update={"job": job, "attempts": old.attempts + attempts})
            self.files.save(new)
        return new

    def _ours(self, job_id: str) -> Pending:
        pending = self.files.pending(job_id)
        if pending is None or pending.server != self._name:
            raise _UnwantedError
        return pending


def log_error(doing: str, error: BaseException) -> None:
    """Without its message, which may hold a patient's id or a slide's name."""
    frames = traceback.extract_tb(error.__traceback__)
    where = " < ".join(f"{frame.filename}:{frame.lineno}" for frame in frames[:-4:-1])
    log.error("%s failed with %s at %s", doing, type(error).__name__, where)


@contextmanager
def _logged(doing: str) -> Iterator[None]:
    """The storage may fail and return, and the queue's threads must outlive that."""
    try:
        yield
    except Exception as error:
        log_error(doing, error)
