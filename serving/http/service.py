"""What the routes share: the model that an alias names now, the open sets, and the metrics."""

import logging
import os
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import lru_cache
from typing import Any

import anyio
import numpy as np
from joblib import cpu_count
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector

from eigenslide.core.arrays import Array
from eigenslide.core.errors import storage_errors
from eigenslide.core.identifiers import short_hash
from eigenslide.core.settings import Workspace
from eigenslide.core.slide_table import SlideTable
from eigenslide.pipelines.runtime.processes import IsolatedProcess
from eigenslide.serving.jobs.queue import JobQueue
from eigenslide.serving.jobs.records import Job, JobFiles, Roots
from eigenslide.serving.jobs.runner import SlideRunner
from eigenslide.serving.settings import AppSettings
from eigenslide.serving.stored import PatientRule, StoredPatients
from eigenslide.store.feature_store import FeatureStore
from eigenslide.training.model.predictor import Answer, Predictor
from eigenslide.training.model.trained import TrainedModel
from eigenslide.training.registry.models import (
    existing_registry,
    find_version,
    is_registered,
    load_model,
)

log = logging.getLogger(__name__)

CORES_PER_ANSWER = 4


_MAX_OPEN_SETS = 16
_MAX_BODIES_IN_MEMORY = 8
_DRAWING_TIMEOUT_S = 300


class Metrics:
    """For Prometheus. No label holds anything that a request said."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.model = Info("eigenslide_model", "The model that answers", registry=registry)
        self.alias_errors = Counter(
            "eigenslide_alias_errors", "Failures to follow the alias", registry=registry
        )
        self.jobs_held = Gauge("eigenslide_jobs_held", "Jobs that wait or run", registry=registry)
        self._jobs = Counter("eigenslide_jobs", "Finished jobs", ["state"], registry=registry)
        self._answers = Counter("eigenslide_answers", "Answers", ["outcome"], registry=registry)
        self._requests = Counter(
            "eigenslide_requests", "Requests", ["route", "status"], registry=registry
        )
        self._seconds = Histogram(
            "eigenslide_request_seconds", "Time to answer", ["route"], registry=registry
        )

    def count_request(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)

    def count_answer(self, answer: Answer) -> Answer:
        scored = "unlike_training" if answer.unlike_training else "scored"
        self._answers.labels("not_scored" if answer.not_scored else scored).inc()
        return answer

    def count_job(self, job: Job) -> None:
        self._jobs.labels(job.state).inc()
        if job.answer:
            self.count_answer(job.answer)


class _OnScoringThreads(Predictor):
    """Each thread that calls torch gets a team of its own, and idle teams slow the busy one."""

    _threads = ThreadPoolExecutor(max(1, cpu_count() // CORES_PER_ANSWER), "scoring")

    def explained(self, *args: Any, **kwargs: Any) -> tuple[Answer, Array]:
        return self._threads.submit(super().explained, *args, **kwargs).result()


class LiveModel:
    """A request reads `predictor` once, so a swap changes nothing under it."""

    def __init__(
        self, settings: AppSettings, metrics: Metrics, *, check: Callable[[TrainedModel], None]
    ) -> None:
        """`check` raises for a model that this server can't use."""
        self._settings, self._metrics, self._check = settings, metrics, check
        self._workspace = Workspace.of(settings)
        self._stopping = threading.Event()
        os.environ.setdefault("OMP_NUM_THREADS", str(min(cpu_count(), CORES_PER_ANSWER)))
        self.predictor = self._load(settings.model)

    def start(self) -> None:
        if is_registered(self._settings.model):
            threading.Thread(target=self._follow, daemon=True).start()

    def stop(self) -> None:
        self._stopping.set()

    def _follow(self) -> None:
        complaint = ""
        while not self._stopping.wait(self._settings.poll_s):
            try:
                with existing_registry(self._workspace) as client:
                    found = find_version(client, self._settings.model)
                # A name that was deleted and registered again counts its versions from 1 again.
                held = self.predictor.model
                if (int(found.version), found.run_id) != (held.version, held.run_id):
                    self.predictor = self._load(f"models:/{found.name}/{found.version}")
                    log.info("now serving %s version %s", found.name, found.version)
                complaint = ""
            except Exception as error:  # whatever is wrong, the model in hand still works
                self._metrics.alias_errors.inc()
                if complaint != (complaint := str(error)):
                    log.warning("can't follow %s: %s", self._settings.model, complaint)

    def _load(self, location: str) -> Predictor:
        """On a thread that then ends, and takes its team with it."""
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(self._loaded, location).result()

    def _loaded(self, location: str) -> Predictor:
        model = load_model(location, self._workspace)
        self._check(model)
        # It must have answered once before any request depends on it.
        model.explain(np.zeros((1, model.recipe.width), np.float32))
        self._metrics.model.info({"model": model.name, "version": str(model.version or "")})
        return _OnScoringThreads(model, least_tiles=self._settings.least_tiles)


class Service:
    def __init__(self, settings: AppSettings) -> None:
        self.settings, self.metrics = settings, Metrics()
        self.roots = Roots(settings.slide_root)
        self._store = store = FeatureStore.of(settings)
        self._table = SlideTable(settings.slide_table)
        self._open = lru_cache(_MAX_OPEN_SETS)(
            lambda name, _, rule: StoredPatients(store.open(name), rule)
        )
        self.live = LiveModel(settings, self.metrics, check=self._check)
        self.drawing = IsolatedProcess(timeout_s=_DRAWING_TIMEOUT_S)

        # Servers of other models may share the folder, and must not take over these jobs.
        folder = settings.jobs or str(Workspace.of(settings).root / "jobs")
        files = JobFiles(f"{folder.rstrip('/')}/{short_hash(settings.model)[:12]}")
        runner = SlideRunner(settings, lambda: self.live.predictor, files, self.roots, self._table)
        self.jobs = JobQueue(
            files, runner, capacity=settings.most_jobs, on_finish=self.metrics.count_job
        )
        self.metrics.jobs_held.set_function(lambda: len(self.jobs))
        self.bodies = anyio.Semaphore(_MAX_BODIES_IN_MEMORY)
        self._cores = anyio.CapacityLimiter(cpu_count())

    @asynccontextmanager
    async def running(self, _: object) -> AsyncIterator[None]:
        self.live.start()
        self.jobs.start()
        try:
            yield
        finally:
            self.live.stop()
            self.drawing.close()
            await anyio.to_thread.run_sync(self.jobs.stop)

    def patients(self, features: str | None, model: TrainedModel) -> StoredPatients:
        name = features or self.settings.features or model.spec.lineage.features
        rule = PatientRule.of(model, self.settings, self._table)
        stored = self._open(name, self._store.identity(name), rule)
        model.check_recipe(stored.features.recipe, features=stored.features.name)
        return stored

    def _check(self, model: TrainedModel) -> None:
        if self.settings.features:
            self.patients(None, model)

    async def compute[R](self, work: Callable[[], R]) -> R:
        """On a thread, when a core is free. The event loop stays free for health checks."""
        return await anyio.to_thread.run_sync(storage_errors()(work), limiter=self._cores)
