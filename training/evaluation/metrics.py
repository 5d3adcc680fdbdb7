"""Classification metrics under many weightings of the same patients. Undefined values are NaN.

With two classes a metric is about the positive one. With more, it is the mean over the classes,
each against the rest.
"""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from eigenslide.training.aggregators.bags import Array
from eigenslide.training.evaluation.ranking import auroc, average_precision, ratio


@dataclass(frozen=True)
class Patients:
    """What scores are judged against. Every array has an entry for each patient."""

    labels: Array
    folds: Array
    """Which model scored each patient."""
    clinical: Array
    """Places in `clinical_values`."""
    clinical_values: tuple[str | None, ...] = (None,)
    hospitals: Array = field(default_factory=lambda: np.empty(0, object))

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: Array) -> Self:
        hospitals = self.hospitals[rows] if len(self.hospitals) else self.hospitals
        columns = self.labels[rows], self.folds[rows], self.clinical[rows]
        return type(self)(*columns, self.clinical_values, hospitals)


@dataclass(frozen=True)
class Calls:
    """A model's answers for each draw of each patient."""

    probabilities: Array
    """(patients, draws, classes)."""
    predictions: Array
    """(patients, draws)."""

    def take(self, rows: Array) -> Self:
        return type(self)(self.probabilities[rows], self.predictions[rows])


def judged_classes(n_classes: int) -> list[int]:
    return [1] if n_classes == 2 else list(range(n_classes))


def discrimination(probabilities: Array, patients: Patients, weights: Array | None = None) -> Array:
    """The AUROC of (patients, draws, classes) probabilities under each weighting."""
    weights = np.ones((1, len(patients))) if weights is None else weights
    each = [
        auroc(probabilities[..., c], patients.labels == c, weights, patients.folds)
        for c in judged_classes(probabilities.shape[-1])
    ]
    return np.asarray(np.mean(each, axis=0))


def measure(calls: Calls, patients: Patients, weights: Array) -> dict[str, Array]:
    """Every metric, by name, under each weighting."""
    n_classes = calls.probabilities.shape[-1]
    judged, one_hot = judged_classes(n_classes), np.eye(n_classes)
    truth, shares = one_hot[patients.labels], one_hot[calls.predictions].mean(axis=1)
    actual, called, right = weights @ truth, weights @ shares, weights @ (truth * shares)
    total = actual.sum(axis=1, keepdims=True)
    cleared = weights @ ((1 - truth) * (1 - shares))
    sensitivity = ratio(right, actual)
    accuracy = ratio(right, total).sum(axis=1)
    chance = ratio(actual * called, total**2).sum(axis=1)
    by_class = {
        "f1": ratio(2 * right, (actual + called) * (actual > 0)),
        "sensitivity": sensitivity,
        "specificity": ratio(cleared, total - actual),
        "npv": ratio(cleared, weights @ (1 - shares)),
    }
    precisions = [
        average_precision(calls.probabilities[..., c], patients.labels == c, weights)
        for c in judged
    ]
    return {
        "auroc": discrimination(calls.probabilities, patients, weights),
        "auprc": np.mean(precisions, axis=0),
        "kappa": ratio(accuracy - chance, (1 - chance) * ((actual > 0).sum(axis=1) > 1)),
        "accuracy": accuracy,
        "balanced_accuracy": sensitivity.mean(axis=1),
        **{name: values[:, judged].mean(axis=1) for name, values in by_class.items()},
    }
