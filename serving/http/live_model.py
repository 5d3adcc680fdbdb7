"""The model that an alias names now."""

import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from joblib import cpu_count

from eigenslide.serving.http.metrics import Metrics
from eigenslide.serving.settings import AppSettings
from eigenslide.store.workspace import Workspace
from eigenslide.training.model import TrainedModel
from eigenslide.training.predictor import Answer, Predictor
from eigenslide.training.registry import (
    existing_registry,
    find_version,
    is_registered,
    load_model,
)

log = logging.getLogger(__name__)

CORES_PER_ANSWER = 4


class _OnScoringThreads(Predictor):
    """Each thread that calls torch gets a team of its own, and idle teams slow the busy one."""

    _threads = ThreadPoolExecutor(max(1, cpu_count() // CORES_PER_ANSWER), "scoring")

    def answer(self, *args: Any, **kwargs: Any) -> Answer:
        return self._threads.submit(super().answer, *args, **kwargs).result()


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
