"""An MLflow run that shows a job while it works, and says how it ended."""

import json
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from eigenslide.core.settings import Workspace
from eigenslide.training.registry import run_watcher
from eigenslide.training.registry.client import (
    DATABASE,
    EXPERIMENT,
    artifact_root,
    mlflow_client,
    shared_uri,
    tracking_uri,
)

if TYPE_CHECKING:
    from mlflow import MlflowClient

UPDATE_EVERY_S = 5
SILENT_S = 600
"""A run that has shown no sign of life for this long has lost its machine."""
_OUTCOME, _LAST_SEEN = "outcome", "last_seen"
_LONGEST_PARAMETER = 500


@dataclass(frozen=True)
class LiveRun:
    workspace: Workspace
    experiment: str
    id: str


Update = Callable[["MlflowClient", str], None]
"""Logs a job's state so far to the run of this id."""


@contextmanager
def live_run(
    workspace: Workspace, name: str, settings: Mapping[str, object], update: Update | None = None
) -> Iterator[LiveRun]:
    """Opened before the work, it also finds a broken MLflow while that is cheap."""
    with mlflow_client(workspace) as client:
        experiment = _experiment(client, workspace)
        _end_silent_runs(client, experiment)
        tags = {_LAST_SEEN: str(int(time.time()))}
        run = LiveRun(
            workspace, experiment, client.create_run(experiment, None, tags, name).info.run_id
        )
        log(client, run.id, settings, {})
    with _watched(run):
        try:
            with _updated(client, run.id, update):
                yield run
        except BaseException as error:
            # The message could name a patient, so the run gets only its kind.
            failed = isinstance(error, Exception)
            outcome = f"failed with {type(error).__name__}" if failed else "interrupted"
            with suppress(Exception):
                _end(client, run.id, "FAILED" if failed else "KILLED", outcome)
            raise
        with mlflow_client(workspace) as client:
            _end(client, run.id, "FINISHED", "finished")


def log(
    client: MlflowClient,
    run_id: str,
    parameters: Mapping[str, object],
    series: Mapping[str, Sequence[float | None]],
    *,
    first_step: int = 0,
) -> None:
    """One call for many values. An undefined metric is left out."""
    from mlflow.entities import Metric, Param

    def text(value: object) -> str:
        lone = isinstance(value, tuple) and len(value) == 1
        return str(value[0] if lone else value)[:_LONGEST_PARAMETER]  # type: ignore[index]

    now_ms = int(time.time() * 1000)
    client.log_batch(
        run_id,
        params=[Param(k, text(v)) for k, v in parameters.items() if v not in (None, (), {})],
        metrics=[
            Metric(name, value, now_ms, step)
            for name, values in series.items()
            for step, value in enumerate(values, first_step)
            if value is not None
        ],
    )


def _experiment(client: MlflowClient, workspace: Workspace) -> str:
    from mlflow import MlflowException

    try:
        return str(client.create_experiment(EXPERIMENT, artifact_root(workspace)))
    except MlflowException:
        existing = client.get_experiment_by_name(EXPERIMENT)
        if existing is None:
            raise
    if existing.lifecycle_stage == "deleted":
        client.restore_experiment(existing.experiment_id)
    return str(existing.experiment_id)


def _end(client: MlflowClient, run_id: str, status: str, outcome: str) -> None:
    client.set_tag(run_id, _OUTCOME, outcome)
    client.set_terminated(run_id, status)


def _end_silent_runs(client: MlflowClient, experiment: str) -> None:
    for run in client.search_runs([experiment], "attributes.status = 'RUNNING'"):
        seen = run.data.tags.get(_LAST_SEEN, "")
        if seen.isdecimal() and time.time() - int(seen) > SILENT_S:
            client.set_tag(run.info.run_id, _OUTCOME, "lost with its machine")
            client.set_terminated(run.info.run_id, "KILLED", int(seen) * 1000)


@contextmanager
def _updated(client: MlflowClient, run_id: str, update: Update | None) -> Iterator[None]:
    def keep_up() -> None:
        while not ended.wait(UPDATE_EVERY_S):
            # A tracking server that is away for a moment must not cost the work.
            with suppress(Exception):
                client.set_tag(run_id, _LAST_SEEN, str(int(time.time())))
                if update:
                    update(client, run_id)

    ended, thread = threading.Event(), threading.Thread(target=keep_up, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join(UPDATE_EVERY_S)


@contextmanager
def _watched(run: LiveRun) -> Iterator[None]:
    """The URI may hold a password, so it goes through the pipe and not the command line."""
    described = {
        "uri": tracking_uri(run.workspace),
        "database": None if shared_uri() else str(run.workspace.root / DATABASE),
        "id": run.id,
        "tag": (_OUTCOME, "killed"),
    }
    with subprocess.Popen(
        [sys.executable, "-P", run_watcher.__file__],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as watcher:
        try:
            assert watcher.stdin is not None
            watcher.stdin.write(json.dumps(described).encode())
            yield
        finally:
            watcher.kill()
