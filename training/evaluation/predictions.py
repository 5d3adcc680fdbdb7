"""Predictions in CSV files, which let anyone check a reported number, and comparing two sets."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from eigenslide.core.errors import InputError, some_of
from eigenslide.core.tables import Table, write_csv
from eigenslide.training.tasks.base import Task
from eigenslide.training.tasks.metrics import Difference, paired_t_test
from eigenslide.training.tasks.predictions import Patients, Predictions
from eigenslide.training.tasks.registry import DEFAULT_TASK, task_class


def write_answers(
    uri: str,
    task: Task,
    answers: Iterable[Mapping[str, Any]],
    *,
    before: Sequence[str],
    after: Sequence[str],
) -> None:
    """A row for each answer, with the task's own columns between those that are named."""
    columns, rows, further = [*before, *task.answer_fields, *after], [], task.further_columns({})
    for answer in answers:
        further = task.further_columns(answer)
        rows.append([*map(answer.get, columns), *further.values()])
    write_csv(uri, [*columns, *further], rows)


def write_predictions(uri: str, task: Task, predictions: Predictions) -> None:
    """A row for each patient, or for each sub-bag where sizes were matched."""
    patients = predictions.patients
    known = {"patient_id": patients.ids.tolist(), **task.labels(patients.targets)}
    answers = (
        {name: values[row] for name, values in known.items()}
        | task.answer(predictions, row, draw)
        | {"draw": draw, "task": task.name}
        for row, draw in np.ndindex(predictions.calls.shape)
    )
    after = ["draw"] * (predictions.draws > 1) + ["task"] * (task.name != DEFAULT_TASK)
    write_answers(uri, task, answers, before=list(known), after=after)


def task_of_files(
    files: Sequence[tuple[Table, Task | None]], *, positive: str | None = None
) -> Task:
    """The task that files of predictions share. Each comes with its model's, if that is known."""
    for file, _ in files:
        if not len(file):
            raise InputError(f"{file.source} scores no patient; write it with `evaluate --out`")
    names = {file.cells("task")[0] if file.find("task") else DEFAULT_TASK for file, _ in files}
    if len(names) > 1:
        raise InputError(f"the two are of different tasks, {some_of(sorted(names))}")
    return task_class(names.pop()).of_files(files, positive=positive)


def read_predictions(
    file: Table, task: Task, folds: Mapping[str, str] | None = None
) -> Predictions:
    """In order of patient id. Without `folds`, one model scored them all."""
    ids = np.array(file.cells("patient_id"))
    patients, counts = np.unique(ids, return_counts=True)
    if np.ptp(counts) or (counts[0] > 1 and not file.find("draw")):
        raise InputError(f"{file.source} scores {str(patients[counts.argmax()])!r} more than once")
    rows = np.argsort(ids, kind="stable").reshape(len(patients), -1)
    targets, scores, calls = task.read_answers(file)
    numbers = np.unique([(folds or {}).get(p, "") for p in patients], return_inverse=True)[1]
    return Predictions(
        Patients.of(targets[rows[:, 0]], ids=patients.tolist(), folds=numbers),
        scores[rows],
        calls[rows],
    )


def require_comparable(first: Predictions, second: Predictions) -> None:
    ids = first.patients.ids
    if unshared := sorted({*ids} ^ {*second.patients.ids}):
        raise InputError(
            f"only one of the two was scored on {some_of(unshared)}; run `evaluate --out` with "
            "both on one cohort, and compare those files"
        )
    differ = (first.patients.targets != second.patients.targets).reshape(len(ids), -1).any(axis=1)
    if differ.any():
        raise InputError(f"the two give different labels to {some_of(ids[differ])}")
    if (first.draws > 1) != (second.draws > 1):
        raise InputError(
            "one of the two was scored on size-matched sub-bags and the other on whole bags, "
            "which hold more evidence; tune both with the same --bag-size"
        )


def compare_folds(task: Task, first: Predictions, second: Predictions, metric: str) -> Difference:
    """A paired t-test of one metric over the folds, which the two must share."""
    weights = first.patients.by_fold()
    by_fold = np.array([task.measure(each, weights)[metric] for each in (first, second)])
    both = by_fold[:, ~np.isnan(by_fold).any(axis=0)]
    means = both.mean(axis=1).tolist() if both.size else (None, None)
    return Difference(
        test="paired t",
        measure=f"{task.metrics[metric].title} over folds",
        first=means[0],
        second=means[1],
        p_value=paired_t_test(*by_fold),
    )
