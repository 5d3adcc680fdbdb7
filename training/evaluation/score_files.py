"""The tables that let someone else check a reported number."""

import json
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from eigenslide.core.arrays import Array
from eigenslide.core.errors import InputError, some_of
from eigenslide.core.settings import Workspace
from eigenslide.core.tables import Table, read_table
from eigenslide.training.data.cohort import NO_FOLD
from eigenslide.training.data.dataset import Sample
from eigenslide.training.registry.client import mlflow_client
from eigenslide.training.registry.models import load_model
from eigenslide.training.tasks.metrics import Calls
from eigenslide.training.tuning.results import Sheet, Trial

_SHEETS = ("test.csv", "test_sub_bags.csv", "out_of_fold.csv", "folds.csv")


def score_sheet(sample: Sample, final: Calls, image: Calls) -> Sheet:
    """A row for each patient, or for each sub-bag where sizes were matched."""
    classes, draws = sample.cohort.classes, final.predictions.shape[1]
    by_class = [f"probability_{name}" for name in classes] if len(classes) > 2 else []
    rows: list[list[object]] = []
    for patient, draw in np.ndindex(final.predictions.shape):
        predicted, probabilities = (
            final.predictions[patient, draw],
            final.probabilities[patient, draw],
        )
        shown = predicted if by_class else 1
        rows.append(
            [
                sample.cohort.patient_ids[patient],
                classes[sample.cohort.labels[patient]],
                float(probabilities[shown]),
                classes[predicted],
                float(image.probabilities[patient, draw, shown]),
                *probabilities[: len(by_class)].tolist(),
                *[draw] * (draws > 1),
            ]
        )
    columns = ["patient_id", "label", "probability", "prediction", "image_probability"]
    return Sheet([*columns, *by_class, *["draw"] * (draws > 1)], rows)


def fold_sheet(sample: Sample, folds: Array) -> Sheet:
    cohort = sample.cohort
    columns = zip(
        cohort.patient_ids, cohort.labels, folds.tolist(), sample.sizes.tolist(), strict=True
    )
    return Sheet(
        ["patient_id", "label", "fold", "tiles"],
        [[p, cohort.classes[label], None if f == NO_FOLD else f, n] for p, label, f, n in columns],
    )


def leaderboard_sheet(trials: Sequence[Trial]) -> Sheet:
    return Sheet(
        ["aggregator", "settings", "state", "folds", "selection_auroc"],
        [
            [t.aggregator, json.dumps(t.settings), t.state, len(t.fold_aurocs), t.selection_auroc]
            for t in trials
        ],
    )


@dataclass(frozen=True)
class ScoreSheet:
    """Scores by patient id. Sub-bags of one patient are columns."""

    patient_ids: list[str]
    labels: Array
    probabilities: Array
    predictions: Array
    by_class: dict[str, Array]
    """Empty with two classes. With more, `probabilities` are of whichever was predicted."""

    def of(self, patient_ids: set[str]) -> Self:
        rows = [row for row, patient in enumerate(self.patient_ids) if patient in patient_ids]
        columns = (self.labels[rows], self.probabilities[rows], self.predictions[rows])
        by_class = {name: values[rows] for name, values in self.by_class.items()}
        return type(self)([self.patient_ids[row] for row in rows], *columns, by_class)


@dataclass(frozen=True)
class Evidence:
    """The scores that are known for a model."""

    held_out: ScoreSheet | None
    out_of_fold: ScoreSheet | None = None
    folds: dict[str, str] | None = None
    classes: tuple[str, ...] = ()


def evidence_of(location: str, workspace: Workspace) -> Evidence:
    if not location.startswith("models:"):
        if Path(location).is_dir():
            raise InputError(
                f"{location!r} is a folder; give models:/NAME/VERSION, or run `evaluate --out` "
                "with the model and give that file"
            )
        return Evidence(_scores_in(read_table(location, wanted=["patient_id", "label"])))
    model = load_model(location, workspace)
    with mlflow_client(workspace) as client, tempfile.TemporaryDirectory() as scratch:
        run_id = str(client.get_model_version(model.name, str(model.version)).run_id)
        sheets = {
            Path(file.path).stem: read_table(client.download_artifacts(run_id, file.path, scratch))
            for file in client.list_artifacts(run_id)
            if file.path in _SHEETS
        }
    folds, test = sheets["folds"], sheets.get("test_sub_bags", sheets.get("test"))
    return Evidence(
        held_out=None if test is None else _scores_in(test),
        out_of_fold=_scores_in(sheets["out_of_fold"]),
        folds=dict(zip(folds.cells("patient_id"), folds.cells("fold"), strict=True)),
        classes=model.classes,
    )


def require_comparable(a: ScoreSheet, b: ScoreSheet) -> None:
    if unshared := sorted({*a.patient_ids} ^ {*b.patient_ids}):
        raise InputError(
            f"only one of the two was scored on {some_of(unshared)}; run `evaluate --out` with "
            "both on one cohort, and compare those files"
        )
    if (differ := a.labels != b.labels).any():
        raise InputError(
            f"the two give different labels to {some_of(np.array(a.patient_ids)[differ])}"
        )
    if (a.predictions.shape[1] > 1) != (b.predictions.shape[1] > 1):
        raise InputError(
            "one of the two was scored on size-matched sub-bags and the other on whole bags, "
            "which hold more evidence; tune both with the same --bag-size"
        )


def _scores_in(sheet: Table) -> ScoreSheet:
    ids, labels, predictions = (
        np.array(sheet.cells(name)) for name in ("patient_id", "label", "prediction")
    )
    if not len(ids):
        raise InputError(f"{sheet.source} scores no patient; write it with `evaluate --out`")
    patients, counts = np.unique(ids, return_counts=True)
    if np.ptp(counts) or (counts[0] > 1 and not sheet.find("draw")):
        raise InputError(f"{sheet.source} scores {str(patients[counts.argmax()])!r} more than once")
    rows = np.argsort(ids, kind="stable").reshape(len(patients), -1)
    columns = [name for name in sheet.columns if name.startswith("probability_")]
    by_class = {
        name.removeprefix("probability_"): _numbers(sheet, name)[rows]
        for name in (columns if len(columns) > 2 else ())
    }
    probabilities = _numbers(sheet, "probability")[rows]
    return ScoreSheet(
        patients.tolist(), labels[rows[:, 0]], probabilities, predictions[rows], by_class
    )


def _numbers(sheet: Table, column: str) -> Array:
    try:
        numbers = np.char.replace(sheet.cells(column), ",", ".").astype(float)
    except ValueError as error:
        raise InputError(f"{sheet.source} has a probability that is no number: {error}") from None
    if not (finite := np.isfinite(numbers)).all():
        raise InputError(f"{sheet.where(int(finite.argmin()))}: the probability is no number")
    return numbers
