"""A finished search in MLflow: a parent run, a child for each configuration, and the model."""

import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, NamedTuple

from eigenslide.core.settings import Workspace
from eigenslide.core.tables import write_csv
from eigenslide.training.evaluation.scores import Metrics, Scores
from eigenslide.training.model.trained import TrainedModel
from eigenslide.training.registry.client import EXPERIMENT, artifact_root, mlflow_client
from eigenslide.training.registry.models import register
from eigenslide.training.settings import TuneSettings
from eigenslide.training.tuning.results import Findings, Sheet

if TYPE_CHECKING:
    from mlflow import MlflowClient

_RUN_STATUS = {"complete": "FINISHED", "stopped early": "KILLED", "failed": "FAILED"}
_LONGEST_PARAMETER = 500


class Registered(NamedTuple):
    run_id: str
    version: int
    alias: str


def open_experiment(workspace: Workspace) -> str:
    """The experiment's id. Called before a search, it finds a broken MLflow while that is cheap."""
    with mlflow_client(workspace) as client:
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


def record(
    settings: TuneSettings,
    experiment: str,
    findings: Findings,
    sheets: Mapping[str, Sheet],
    model: TrainedModel,
) -> Registered:
    """Log a search and register its winner."""
    winner = findings.winner
    with mlflow_client(Workspace.of(settings)) as client:
        parent = client.create_run(experiment, run_name=settings.model).info.run_id
        status = "FAILED"
        try:
            parameters = {
                **{k: v for k, v in asdict(settings).items() if v not in (None, (), {})},
                "store_tag": model.spec.lineage.store_tag,
                "winner": winner.label,
                "winner_prior": winner.prior,
            }
            metrics = {"selection_auroc": winner.selection_auroc, "threshold": winner.threshold}
            metrics |= _flat(findings.cv, "cv") | _flat(findings.test, "test")
            _log(client, parent, parameters, {name: [value] for name, value in metrics.items()})
            for trial in findings.leaderboard:
                tags = {"mlflow.parentRunId": parent, "state": trial.state}
                child = client.create_run(experiment, tags=tags, run_name=trial.label).info.run_id
                series = {
                    "selection_auroc": [trial.selection_auroc],
                    "fold_auroc": trial.fold_aurocs,
                }
                _log(client, child, {"aggregator": trial.aggregator, **trial.settings}, series)
                client.set_terminated(child, _RUN_STATUS[trial.state])
            client.log_text(parent, findings.model_dump_json(indent=1), "findings.json")
            with tempfile.TemporaryDirectory() as scratch:
                for name, sheet in sheets.items():
                    write_csv(f"{scratch}/{name}.csv", *sheet)
                client.log_artifacts(parent, scratch)
            registered = Registered(parent, *register(client, model, findings, parent))
            status = "FINISHED"
        finally:
            client.set_terminated(parent, status)
    return registered


def attach_report(workspace: Workspace, run_id: str, page: bytes) -> None:
    with mlflow_client(workspace) as client:
        client.log_text(run_id, page.decode(), "report.html")


def _flat(metrics: Metrics | None, prefix: str) -> dict[str, float | None]:
    if metrics is None:
        return {}
    flat = {f"{prefix}_{name}": value for name, value in metrics.values().items()}
    for name, (low, high) in metrics.intervals.items():
        flat |= {f"{prefix}_{name}_low": low, f"{prefix}_{name}_high": high}
    if isinstance(metrics, Scores):
        flat |= _flat(metrics.without_prior, f"{prefix}_without_prior")
        flat |= {f"{prefix}_{name}_alone_auroc": value for name, value in metrics.shortcuts}
    return flat


def _log(
    client: "MlflowClient",
    run_id: str,
    parameters: Mapping[str, object],
    series: Mapping[str, Sequence[float | None]],
) -> None:
    """One call for a whole run. An undefined metric is left out."""
    from mlflow.entities import Metric, Param

    now_ms = int(time.time() * 1000)
    client.log_batch(
        run_id,
        params=[Param(name, str(value)[:_LONGEST_PARAMETER]) for name, value in parameters.items()],
        metrics=[
            Metric(name, value, now_ms, step)
            for name, values in series.items()
            for step, value in enumerate(values)
            if value is not None
        ],
    )
