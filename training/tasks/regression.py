"""Predicting a measurement. Models learn it on a standard scale, and answer in its own unit."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from scipy.special import ndtri

from eigenslide.core.arrays import Array
from eigenslide.core.errors import InputError
from eigenslide.core.settings import Frozen
from eigenslide.training.cohorts.patients import PatientTable
from eigenslide.training.cohorts.settings import TargetSettings
from eigenslide.training.cohorts.spellings import numbers_in
from eigenslide.training.tasks.base import Chart, Decision, DecisionRule, Task
from eigenslide.training.tasks.classes import MAX_NUMERIC_CLASSES
from eigenslide.training.tasks.metrics import Metric, correlation, ratio
from eigenslide.training.tasks.predictions import Patients, Predictions

MAX_SKEW = 1.0
_KNOTS = 21
_MIN_SPREAD = 0.05


class Scale(Frozen):
    """A rising line, in straight pieces, from a measurement to a value with mean 0 and spread 1."""

    measured: tuple[float, ...] = (0, 1)
    standard: tuple[float, ...] = (0, 1)
    soft_floor: float = 0
    """0 if a training value was negative."""

    @classmethod
    def fit(cls, values: Array) -> Self:
        """A skewed measurement goes to normal scores, so that a few patients can't rule the fit."""
        centre, spread = values.mean(), values.std()
        floor = values[values > 0].min() / 2 if values.min() >= 0 else 0
        if abs(np.mean(((values - centre) / spread) ** 3)) <= MAX_SKEW:
            return cls(measured=(centre, centre + spread), soft_floor=floor)
        ordered = np.sort(values)
        knots = np.unique(np.quantile(ordered, np.linspace(0, 1, _KNOTS), method="nearest"))
        ranks = sum(np.searchsorted(ordered, knots, side) for side in ("left", "right")) / 2
        standard = tuple(ndtri(ranks / len(values)))
        return cls(measured=tuple(knots), standard=standard, soft_floor=floor)

    def standardise(self, values: Array) -> Array:
        return _along(values, self.measured, self.standard)

    def restore(self, values: Array) -> Array:
        """Values under the soft floor approach zero, and still keep their order."""
        restored = _along(values, self.standard, self.measured)
        if not (floor := self.soft_floor):
            return restored
        return np.where(
            restored < floor, floor**2 / (2 * floor - np.minimum(restored, floor)), restored
        )


def _along(values: Array, xs: Sequence[float], ys: Sequence[float]) -> Array:
    """The end pieces go on for ever, so that values beyond the training range keep their order."""
    piece = np.clip(np.searchsorted(xs, values) - 1, 0, len(xs) - 2)
    slopes = np.diff(ys) / np.diff(xs)
    return np.asarray(np.take(ys, piece) + slopes[piece] * (values - np.take(xs, piece)))


class RegressionDecision(Decision):
    """A line that undoes the aggregator's shrinkage, and then the way back to the unit."""

    slope: float
    intercept: float
    scale: Scale

    def apply(self, scores: Array, patients: Patients) -> Predictions:
        return Predictions.of(patients, self.scale.restore(self.slope * scores + self.intercept))


class Regression(Task):
    name = "regression"
    metrics = {
        "spearman": Metric("Spearman's ρ", low=-1),
        "pearson": Metric("Pearson's r", low=-1),
        "r2": Metric("R²", low=-np.inf),
        "mae": Metric("Mean absolute error", high=np.inf, higher_is_better=False),
    }
    chance = 0
    hospital_metrics = ("mae",)
    answer_fields = {"prediction": float, "image_prediction": float}
    decision_class = RegressionDecision

    scale: Scale = Scale()

    @classmethod
    def suits(cls, table: PatientTable, settings: TargetSettings) -> bool:
        if settings.positive or settings.negative or settings.relabel:
            return False
        numbers = numbers_in(table.table.cells(settings.target))
        return len(set(numbers.values()) - {None}) > MAX_NUMERIC_CLASSES

    def for_labels(
        self, labels: Sequence[float], training: Sequence[float], target: str
    ) -> tuple[Self, list[str]]:
        if len(set(training)) < 2:
            raise InputError(
                f"column {target!r} needs two different numbers among training patients"
            )
        scale = Scale.fit(np.array(training))
        note = f"{target!r} is skewed, so models learn its ranks; predictions are in its own unit"
        return type(self)(scale=scale), [note] * (len(scale.measured) > 2)

    def ideal_scores(self, targets: Array) -> Array:
        return self.scale.standardise(targets)[:, None]

    def loss(self, outputs: Array, targets: Array, weights: Array) -> tuple[float, Array]:
        """Squared error, as curved as cross-entropy is, so that penalties compare."""
        errors = outputs - targets
        gradient = weights[:, None] * errors / 4
        return float(np.vdot(gradient, errors)) / 2, gradient

    def fit_decision(
        self, rule: DecisionRule, scores: Array, patients: Patients, weights: Array
    ) -> RegressionDecision:
        fit = self.fit_on_scores(scores, patients, weights, min_spread=_MIN_SPREAD)
        return RegressionDecision(
            slope=fit.base_slope, intercept=fit.intercepts[0], scale=self.scale
        )

    def measure(self, predictions: Predictions, weights: Array) -> dict[str, Array]:
        patients, predicted = predictions.patients, predictions.scores[..., 0]
        observed, total = patients.targets - patients.targets.mean(), weights.sum(axis=1)
        errors = predicted - patients.targets[:, None]
        spread = weights @ observed**2 - ratio((weights @ observed) ** 2, total)
        return {
            "spearman": self.main_score(predictions.scores, patients, weights),
            "pearson": correlation(predicted, observed, weights, patients.folds, of_ranks=False),
            "r2": 1
            - ratio(
                weights @ np.square(errors).mean(axis=1),
                spread * (spread > 1e-9 * (weights @ observed**2)),
            ),
            "mae": ratio(weights @ np.abs(errors).mean(axis=1), total),
        }

    def main_score(self, scores: Array, patients: Patients, weights: Array) -> Array:
        return correlation(scores[..., 0], patients.targets, weights, patients.folds, of_ranks=True)

    def answer(self, predictions: Predictions, row: int, draw: int) -> dict[str, Any]:
        return {
            "prediction": float(predictions.scores[row, draw, 0]),
            "image_prediction": float(predictions.image_alone.scores[row, draw, 0]),
        }

    def describe(self, targets: Array) -> str:
        low, middle, high = np.quantile(targets, (0, 0.5, 1))
        return f"from {low:.4g} to {high:.4g}, with a median of {middle:.4g}"

    def charts(self, groups: Mapping[str, Predictions]) -> list[Chart]:
        return [
            Chart(
                f"Predicted against observed ({title.lower()}).",
                "Observed",
                "Predicted",
                {title: (group.patients.targets, group.scores[:, 0, 0])},
                "points",
                diagonal=True,
                log=len(self.scale.measured) > 2 and group.patients.targets.min() >= 0,
            )
            for title, group in groups.items()
        ]
