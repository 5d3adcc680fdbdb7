"""What the routes share."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import lru_cache
from typing import TypeVar

import anyio
from joblib import cpu_count

from eigenslide.pipelines.isolation import IsolatedProcess
from eigenslide.serving.http.live_model import LiveModel
from eigenslide.serving.http.metrics import Metrics
from eigenslide.serving.jobs.queue import JobQueue
from eigenslide.serving.jobs.records import JobFiles
from eigenslide.serving.jobs.roots import Roots
from eigenslide.serving.jobs.runner import SlideRunner
from eigenslide.serving.settings import AppSettings
from eigenslide.serving.stored import PatientRule, StoredPatients
from eigenslide.store.feature_store import FeatureStore
from eigenslide.store.layout import short_hash
from eigenslide.store.outages import storage_errors
from eigenslide.store.slide_table import SlideTable
from eigenslide.store.workspace import Workspace
from eigenslide.training.model import TrainedModel

R = TypeVar("R")

_MOST_OPEN_SETS = 16
_MOST_BODIES_IN_MEMORY = 8
_DRAWING_PATIENCE_S = 300


class Service:
    def __init__(self, settings: AppSettings) -> None:
        self.settings, self.metrics = settings, Metrics()
        self.roots = Roots(settings.slide_root)
        self._store = store = FeatureStore.of(settings)
        self._table = SlideTable(settings.slide_table)
        self._open = lru_cache(_MOST_OPEN_SETS)(
            lambda name, _, rule: StoredPatients(store.open(name), rule)
        )
        self.live = LiveModel(settings, self.metrics, check=self._check)
        self.drawing = IsolatedProcess(patience_s=_DRAWING_PATIENCE_S)

        # Servers of other models may share the folder, and must not take over these jobs.
        folder = settings.jobs or str(Workspace.of(settings).root / "jobs")
        files = JobFiles(f"{folder.rstrip('/')}/{short_hash(settings.model)[:12]}")
        runner = SlideRunner(settings, lambda: self.live.predictor, files, self.roots, self._table)
        self.jobs = JobQueue(
            files, runner, most=settings.most_jobs, on_finish=self.metrics.count_job
        )
        self.metrics.jobs_held.set_function(lambda: len(self.jobs))
        self.bodies = anyio.Semaphore(_MOST_BODIES_IN_MEMORY)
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

    async def compute(self, work: Callable[[], R]) -> R:
        """On a thread, when a core is free. The event loop stays free for health checks."""
        return await anyio.to_thread.run_sync(storage_errors()(work), limiter=self._cores)
