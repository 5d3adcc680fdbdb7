"""The verb `screen`."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from functools import partial
from itertools import islice

import numpy as np
from joblib import cpu_count
from scipy.stats import false_discovery_control

from eigenslide.core.arrays import Array
from eigenslide.core.errors import InputError
from eigenslide.core.locations import absolute, write_file
from eigenslide.core.progress import track
from eigenslide.core.settings import Frozen, Workspace, verb
from eigenslide.core.tables import csv_bytes, write_csv
from eigenslide.store.feature_set import FeatureSet
from eigenslide.store.feature_store import FeatureStore
from eigenslide.training.aggregators.pooling import PoolingSettings
from eigenslide.training.aggregators.summaries import Mean
from eigenslide.training.data.bags import Summaries
from eigenslide.training.data.dataset import Dataset, Notes
from eigenslide.training.data.splits import groups_of, leaves_hospitals_out
from eigenslide.training.evaluation.scores import exact_interval, shown
from eigenslide.training.evaluation.selection import MIN_JACKKNIFE_HOSPITALS, jackknife_reach
from eigenslide.training.registry.live_run import LiveRun, live_run
from eigenslide.training.registry.tracking import attach
from eigenslide.training.screening.association import RidgeScreen
from eigenslide.training.screening.columns import MIN_PATIENTS, ScreenedTable, Target
from eigenslide.training.settings import ScreenSettings
from eigenslide.training.tasks.base import Chart
from eigenslide.training.tasks.metrics import defined
from eigenslide.training.tasks.predictions import Patients
from eigenslide.training.tasks.registry import task_class

MAX_PATIENTS = 20_000
MAX_REPORTED = 500
COLUMNS = ("target", "task", "patients", "score", "low", "high", "p", "q", "metric", "classes")
_MODEL = PoolingSettings(C=1, hospital_penalty=2)
_TARGETS_AT_ONCE = 256
_JACKKNIFE_GROUPS = 20


class Screened(Frozen):
    target: str
    task: str
    patients: int
    score: float | None
    """The task's main metric, out of fold."""
    low: float | None
    high: float | None
    p: float
    q: float
    """The least false discovery rate at which this target counts as a discovery."""
    metric: str
    classes: str
    """Of two, the second is the positive one."""

    @property
    def shown(self) -> str:
        return shown(
            self.score, None if self.low is None or self.high is None else (self.low, self.high)
        )


class Screen(Frozen):
    features: str
    patients: int
    method: str
    fdr: float
    targets: list[Screened]
    """From the smallest p-value."""
    skipped: dict[str, str]
    """The columns that couldn't be used, each with the reason."""
    notes: list[str]
    out: str | None
    report: str | None = None
    run_id: str = ""

    @property
    def discoveries(self) -> list[Screened]:
        return [each for each in self.targets if each.q <= self.fdr]


@verb(ScreenSettings)
def screen(settings: ScreenSettings) -> Screen:
    """Ask of every column in a table whether the tissue predicts it at other hospitals."""
    workspace, notes = Workspace.of(settings), Notes()
    if settings.out and absolute(settings.out) in map(absolute, settings.labels):
        raise InputError(f"--out would overwrite the input {settings.out!r}; name another file")
    features = FeatureStore.of(settings).open(settings.features).as_it_is_now()
    if features.recipe.folds or features.recipe.holds == "pixels":
        raise InputError(
            "screen takes the vectors of an encoder that has seen no labels, unlike "
            f"{features.name!r}"
        )
    table = ScreenedTable(features, settings, notes)
    dataset = table.dataset
    if not MIN_PATIENTS <= len(dataset) <= MAX_PATIENTS:
        raise InputError(
            f"a screen takes {MIN_PATIENTS} to {MAX_PATIENTS:,} patients, and there are "
            f"{len(dataset):,}"
        )
    patients = dataset.patients(_folds(dataset, settings))
    with live_run(workspace, "screen", asdict(settings)) as run:
        return _recorded(_screen(features, table, patients, settings, notes), settings, run)


def _screen(
    features: FeatureSet,
    table: ScreenedTable,
    patients: Patients,
    settings: ScreenSettings,
    notes: Notes,
) -> Screen:
    dataset, columns = table.dataset, table.columns()
    across = leaves_hospitals_out(dataset, patients.folds)
    ridge = RidgeScreen(
        _mean_vectors(features, dataset),
        patients,
        replace(_MODEL, hospital_penalty=_MODEL.hospital_penalty * across),
    )
    rows, skipped, names = [], {}, iter(columns)
    with track("Screening", total=len(columns), unit="targets") as meter:
        while batch := list(islice(names, _TARGETS_AT_ONCE)):
            targets = []
            for column in batch:
                try:
                    targets.append(table.target(column, columns[column]))
                except InputError as error:
                    skipped[column] = str(error)
            rows += _screened(targets, ridge, patients) if targets else []
            meter.advance(len(batch))
    if not rows:
        column, reason = next(iter(skipped.items()), ("", "the table has no other column"))
        raise InputError(f"no column can be screened; {column!r}, for one: {reason}")
    q_values = false_discovery_control([row.p for row in rows])
    rows = [row.model_copy(update={"q": float(q)}) for row, q in zip(rows, q_values, strict=True)]
    return Screen(
        features=features.name,
        patients=len(dataset),
        method=f"{patients.folds.max() + 1}-fold cross-validation{' by hospital' * across}",
        fdr=settings.fdr,
        targets=sorted(rows, key=lambda row: (row.p, row.target)),
        skipped=skipped,
        notes=notes,
        out=settings.out,
    )


def _folds(dataset: Dataset, settings: ScreenSettings) -> Array:
    """All targets share them, so they are balanced in size and not by label."""
    by_hospital = settings.hospital_folds
    if by_hospital is None:
        by_hospital = len(set(dataset.hospitals or ())) > 1
    groups = groups_of(dataset, by_hospital=by_hospital)
    sizes = np.bincount(groups)
    if len(sizes) < 2:
        raise InputError("these patients are of one hospital; pass --no-hospital-folds")
    shuffled = np.random.default_rng(settings.seed).permutation(len(sizes))
    fold_of, filled = np.empty(len(sizes), int), np.zeros(settings.folds)
    for group in shuffled[np.argsort(-sizes[shuffled], kind="stable")]:
        fold_of[group] = filled.argmin()
        filled[fold_of[group]] += sizes[group]
    return np.asarray(fold_of[groups])


def _mean_vectors(features: FeatureSet, dataset: Dataset) -> Array:
    summaries, means = Summaries(features), []
    with (
        track("Summarising", total=len(dataset), unit="patients") as meter,
        ThreadPoolExecutor(min(cpu_count(), 8)) as pool,
    ):
        for (mean,) in pool.map(partial(summaries.of, Mean()), dataset.whole_bags()):
            means.append(mean)
            meter.advance()
    return np.stack(means)


def _screened(targets: Sequence[Target], ridge: RidgeScreen, patients: Patients) -> list[Screened]:
    ideal = [np.full((len(patients), each.task.n_scores), np.nan) for each in targets]
    for each, columns in zip(targets, ideal, strict=True):
        columns[each.rows] = each.task.ideal_scores(each.targets)
    together, ends = np.hstack(ideal), np.cumsum([each.task.n_scores for each in targets])[:-1]
    predicted = np.split(ridge.predictions(together), ends, axis=1)
    p_values = np.split(ridge.p_values(together), ends)
    without = _jackknife_weights(patients)
    rows = []
    for (name, task, known, labels), scores, p in zip(targets, predicted, p_values, strict=True):
        own = replace(patients.take(known), targets=labels)
        score, *left_out = np.split(
            task.main_score(
                scores[known, None], own, np.vstack([own.once(), *(w[:, known] for w in without)])
            ),
            [1, 1 + len(without[0])],
        )
        metric, ends = task.metrics[task.main_metric()], np.full(2, np.nan)
        if not np.isnan(score[0]):
            reach = (
                max(map(jackknife_reach, left_out))
                or exact_interval(0, task.sample_size(task.main_metric(), own))[1]
            )
            ends = np.clip(score + np.array([-reach, reach]), metric.low, metric.high)
        rows.append(
            Screened(
                target=name,
                task=task.name,
                patients=len(known),
                score=defined(score[0]),
                low=defined(ends[0]),
                high=defined(ends[1]),
                # Of more than two classes any one may stand out, so the least p-value pays for all.
                p=min(1, p.min() * task.n_outputs),
                q=1,
                metric=task.main_metric(),
                classes=" | ".join(task.score_names),
            )
        )
    return rows


def _jackknife_weights(patients: Patients) -> tuple[Array, Array]:
    """Without each of some random groups of patients, and without each group of hospitals."""
    random = np.random.default_rng(0).permutation(len(patients)) % _JACKKNIFE_GROUPS
    hospitals = np.unique(patients.hospitals, return_inverse=True)[1] % _JACKKNIFE_GROUPS
    if hospitals.max() + 1 < MIN_JACKKNIFE_HOSPITALS:
        hospitals = np.zeros_like(hospitals)
    first, second = (np.asarray(g != np.unique(g)[:, None], float) for g in (random, hospitals))
    return first, second


def _recorded(result: Screen, settings: ScreenSettings, run: LiveRun) -> Screen:
    rows = [[getattr(target, column) for column in COLUMNS] for target in result.targets]
    files = {"screen.csv": csv_bytes(COLUMNS, rows)}
    if settings.out:
        write_csv(settings.out, COLUMNS, rows)
    if settings.report:
        files["report.html"] = _page(result)
    counts = {
        "patients": result.patients,
        "targets": len(rows),
        "discoveries": len(result.discoveries),
    }
    attach(run, files, counts)
    report = None
    if settings.report:
        report = str(
            run.workspace.folder("reports") / result.features / f"screen-{run.id[:8]}.html"
        )
        write_file(report, files["report.html"])
    return result.model_copy(update={"run_id": run.id, "report": report})


def _page(result: Screen) -> bytes:
    from eigenslide.training.reports.page import Grid, picture_of, render

    observed = -np.log10(np.maximum([each.p for each in result.targets], 1e-12))
    expected = -np.log10((np.arange(len(observed)) + 0.5) / len(observed))
    some = np.unique(np.geomspace(1, len(observed), MAX_REPORTED).round().astype(int)) - 1
    chart = Chart(
        "The p-values against those of chance, down to 10⁻¹². Signal lifts them off the line.",
        "Expected −log₁₀ p",
        "Observed −log₁₀ p",
        {"targets": (expected[some], observed[some])},
        "points",
        diagonal=True,
    )
    table = Grid(
        ("Target", "Task", "Patients", "Metric", "Score", "p", "q", "Classes"),
        [
            (
                t.target,
                t.task,
                t.patients,
                task_class(t.task).main_title(),
                t.shown,
                f"{t.p:.2g}",
                f"{t.q:.2g}",
                t.classes,
            )
            for t in result.targets[:MAX_REPORTED]
        ],
    )
    skipped = Grid(("Column", "Reason"), list(result.skipped.items())[:MAX_REPORTED])
    return render(
        "screen.html", result=result, pictures=[picture_of(chart)], targets=table, skipped=skipped
    )
