"""A finished search in MLflow: a parent run, a child for each configuration, and the model."""

import json
import tempfile
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from eigenslide.core.settings import Workspace
from eigenslide.core.tables import write_csv
from eigenslide.training.data.cohort import NO_FOLD
from eigenslide.training.evaluation.predictions import write_predictions
from eigenslide.training.evaluation.scores import Metrics, Scores
from eigenslide.training.registry.client import EXPERIMENT, artifact_root, mlflow_client
from eigenslide.training.registry.models import register
from eigenslide.training.tasks.registry import task_class
from eigenslide.training.tuning.results import SearchResult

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


def record_search(
    workspace: Workspace, experiment: str, result: SearchResult, settings: Mapping[str, object]
) -> Registered:
    """Log a search and register its winner."""
    summary, model = result.summary, result.model
    winner, metric = summary.winner, model.task.main_metric()
    with mlflow_client(workspace) as client:
        parent = client.create_run(experiment, run_name=model.name).info.run_id
        status = "FAILED"
        try:
            parameters = {
                **settings,
                "features": winner.features,
                "store_tag": model.spec.lineage.store_tag,
                "winner": winner.label,
                "winner_prior": winner.prior,
            }
            metrics = {f"selection_{metric}": winner.selection_score, "threshold": winner.threshold}
            metrics |= _flat(summary.cv, "cv") | _flat(summary.test, "test")
            _log(client, parent, parameters, {name: [value] for name, value in metrics.items()})
            for row in summary.leaderboard:
                tags = {"mlflow.parentRunId": parent, "state": row.state}
                child = client.create_run(experiment, tags=tags, run_name=row.label).info.run_id
                series = {
                    f"selection_{metric}": [row.selection_score],
                    f"fold_{metric}": row.fold_scores,
                }
                _log(
                    client,
                    child,
                    {"features": row.features, "aggregator": row.aggregator, **row.settings},
                    series,
                )
                client.set_terminated(child, _RUN_STATUS[row.state])
            client.log_text(parent, summary.model_dump_json(indent=1), "findings.json")
            with tempfile.TemporaryDirectory() as scratch:
                _write_tables(result, scratch)
                client.log_artifacts(parent, scratch)
            registered = Registered(parent, *register(client, model, summary, parent))
            status = "FINISHED"
        finally:
            client.set_terminated(parent, status)
    return registered


def _write_tables(result: SearchResult, folder: str) -> None:
    """What lets someone else check the reported numbers."""
    task, train, test = result.spec.task, result.input.train, result.test
    write_predictions(f"{folder}/out_of_fold.csv", task, result.out_of_fold)
    if test:
        write_predictions(f"{folder}/test.csv", task, test.whole_bags)
        if test.scores.bag_sizes_matched:
            write_predictions(f"{folder}/test_sub_bags.csv", task, test.judged)
    columns = {
        "patient_id": list(train.patient_ids),
        **task.labels(train.targets),
        "fold": [None if fold == NO_FOLD else fold for fold in result.spec.folds.tolist()],
        "tiles": train.sizes.tolist(),
    }
    write_csv(f"{folder}/folds.csv", list(columns), zip(*columns.values(), strict=True))
    write_csv(
        f"{folder}/leaderboard.csv",
        ["aggregator", "settings", "state", "folds", f"selection_{task.main_metric()}", "features"],
        (
            (
                r.aggregator,
                json.dumps(r.settings),
                r.state,
                len(r.fold_scores),
                r.selection_score,
                r.features,
            )
            for r in result.summary.leaderboard
        ),
    )


def record_screen(
    workspace: Workspace,
    experiment: str,
    settings: Mapping[str, object],
    counts: Mapping[str, float],
    files: Mapping[str, bytes],
) -> str:
    """One run for a whole screen. Gives its id."""
    with mlflow_client(workspace) as client:
        run_id = str(client.create_run(experiment, run_name="screen").info.run_id)
        _log(client, run_id, settings, {name: [value] for name, value in counts.items()})
        for name, content in files.items():
            client.log_text(run_id, content.decode(), name)
        client.set_terminated(run_id)
    return run_id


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
        for part in ("without_prior", "image_alone", "covariates_alone"):
            flat |= _flat(getattr(metrics, part), f"{prefix}_{part}")
        if (gain := metrics.gain) and gain.interval:
            values = gain.value, *gain.interval
            flat |= {
                f"{prefix}_gain{end}": v
                for end, v in zip(("", "_low", "_high"), values, strict=True)
            }
        main = task_class(metrics.task).main_metric()
        flat |= {f"{prefix}_{name}_alone_{main}": value for name, value in metrics.shortcuts}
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
        params=[
            Param(
                name,
                str(value[0] if isinstance(value, tuple) and len(value) == 1 else value)[
                    :_LONGEST_PARAMETER
                ],
            )
            for name, value in parameters.items()
            if value not in (None, (), {})
        ],
        metrics=[
            Metric(name, value, now_ms, step)
            for name, values in series.items()
            for step, value in enumerate(values)
            if value is not None
        ],
    )
