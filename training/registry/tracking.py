"""A search in MLflow: a parent run, a child for each configuration, and the model."""

import json
import tempfile
import threading
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, NamedTuple

from eigenslide.core.tables import csv_bytes, write_csv
from eigenslide.training.data.cohort import NO_FOLD
from eigenslide.training.evaluation.predictions import write_predictions
from eigenslide.training.evaluation.scores import Metrics, Scores
from eigenslide.training.registry.client import mlflow_client
from eigenslide.training.registry.live_run import LiveRun, log
from eigenslide.training.registry.models import register
from eigenslide.training.tasks.registry import task_class
from eigenslide.training.tuning.fits import FitCache
from eigenslide.training.tuning.results import LeaderboardRow, SearchResult
from eigenslide.training.tuning.select import leaderboard

if TYPE_CHECKING:
    from mlflow import MlflowClient

_RUN_STATUS = {"complete": "FINISHED", "stopped early": "KILLED", "failed": "FAILED"}


class Registered(NamedTuple):
    run_id: str
    version: int
    alias: str


class SearchProgress:
    """Logs a running search's best score and leaderboard, whenever they have changed."""

    def __init__(self, cache: FitCache) -> None:
        self._cache, self._logged = cache, 0
        self._lock, self._ended = threading.Lock(), False

    def __call__(self, client: MlflowClient, run_id: str) -> None:
        cache, metric = self._cache, self._cache.spec.task.main_metric()
        with self._lock:
            if not self._ended and (fits := len(cache.scores)) != self._logged:
                values = {"fits": fits, f"best_{metric}_so_far": cache.best_so_far()}
                log(client, run_id, {}, {k: [v] for k, v in values.items()}, first_step=fits)
                _log_leaderboard(client, run_id, metric, list(leaderboard(cache).values()))
                self._logged = fits

    def end(self) -> None:
        """From now on, the final leaderboard is safe from being overwritten."""
        with self._lock:
            self._ended = True


def record_search(run: LiveRun, result: SearchResult) -> Registered:
    """Log a finished search and register its winner."""
    summary, model = result.summary, result.model
    winner, metric = summary.winner, model.task.main_metric()
    with mlflow_client(run.workspace) as client:
        parameters = {
            "features": winner.features,
            "store_tag": model.spec.lineage.store_tag,
            "winner": winner.label,
            "winner_prior": winner.prior,
        }
        metrics = {f"selection_{metric}": winner.selection_score, "threshold": winner.threshold}
        metrics |= _flat(summary.cv, "cv") | _flat(summary.test, "test")
        log(client, run.id, parameters, {name: [value] for name, value in metrics.items()})
        for row in summary.leaderboard:
            tags = {"mlflow.parentRunId": run.id, "state": row.state}
            child = client.create_run(run.experiment, tags=tags, run_name=row.label).info.run_id
            own = {"features": row.features, "aggregator": row.aggregator, **row.settings}
            series = {
                f"selection_{metric}": [row.selection_score],
                f"fold_{metric}": row.fold_scores,
            }
            try:
                log(client, child, own, series)
            finally:
                client.set_terminated(child, _RUN_STATUS[row.state])
        client.log_text(run.id, summary.model_dump_json(indent=1), "findings.json")
        _log_leaderboard(client, run.id, metric, summary.leaderboard)
        with tempfile.TemporaryDirectory() as scratch:
            _write_tables(result, scratch)
            client.log_artifacts(run.id, scratch)
        return Registered(run.id, *register(client, model, summary, run.id))


def _log_leaderboard(
    client: MlflowClient, run_id: str, metric: str, rows: Sequence[LeaderboardRow]
) -> None:
    columns = "aggregator", "settings", "state", "folds", f"selection_{metric}", "features"
    cells = []
    for row in rows:
        scores = [score for score in row.fold_scores if score is not None]
        own = json.dumps(row.settings), row.state, len(row.fold_scores), row.selection_score
        cells.append((row.aggregator, *own, row.features, fmean(scores) if scores else None))
    content = csv_bytes([*columns, f"mean_fold_{metric}"], cells)
    client.log_text(run_id, content.decode(), "leaderboard.csv")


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


def attach(
    run: LiveRun, files: Mapping[str, bytes], metrics: Mapping[str, float] | None = None
) -> None:
    with mlflow_client(run.workspace) as client:
        log(client, run.id, {}, {name: [value] for name, value in (metrics or {}).items()})
        for name, content in files.items():
            client.log_text(run.id, content.decode(), name)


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
