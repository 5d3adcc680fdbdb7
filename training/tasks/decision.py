"""From an aggregator's own probabilities to a call: calibration, the prior, then the threshold.

Calibration is Platt scaling (Platt 1999), with one slope and an offset for each class. It departs
from Platt in keeping the slope above a positive floor. Where the signal is weak, the
likeliest slope is zero or negative, which would erase or reverse the ranking of new patients.
"""

from collections.abc import Sequence
from typing import Self

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

from eigenslide.core.arrays import Array
from eigenslide.core.settings import Frozen
from eigenslide.training.tasks.base import Decision, DecisionRule
from eigenslide.training.tasks.metrics import mean_auroc
from eigenslide.training.tasks.predictions import Patients, Predictions
from eigenslide.training.tasks.priors import Prior

MIN_LOGIT_SPREAD = 0.2
_SMOOTHING = 1e-4
_NO_SPREAD = 1e-3

MIN_PRIOR_GAIN = 0.005


class Calibration(Frozen):
    slope: float
    offsets: tuple[float, ...]

    def apply(self, probabilities: Array) -> Array:
        """Calibrate (..., classes) probabilities."""
        offsets = np.reshape(self.offsets, (-1, *[1] * (probabilities.ndim - 1)))
        logs = log_softmax(self.slope * _log_ratios(probabilities) + offsets, axis=0)
        return np.asarray(np.moveaxis(np.exp(logs), 0, -1))

    @classmethod
    def fit(cls, probabilities: Array, labels: Array, weights: Array) -> Self:
        """Learn from (patients, draws, classes) probabilities, and each patient's weight."""
        _, draws, n_classes = probabilities.shape
        shares = np.repeat(weights / weights.sum() / draws, draws)
        ratios = _log_ratios(probabilities).reshape(n_classes, -1)
        centre = ratios @ shares
        ratios -= centre[:, None]
        spread = max(float(np.sqrt((ratios[1:] ** 2 @ shares).mean())), _NO_SPREAD)
        ratios /= spread
        # Platt's targets stop short of 0 and 1, so that separable classes give a finite slope.
        counts = np.bincount(labels, weights, n_classes)
        table = (np.diag(counts) + 1) / (counts + n_classes)
        targets = table[:, labels.repeat(draws)] * shares

        def loss(x: Array) -> tuple[float, Array]:
            logs = log_softmax(x[0] * ratios + x[1:, None], axis=0)
            errors = np.exp(logs) * shares - targets
            return -(targets * logs).sum(), np.append((errors * ratios).sum(), errors.sum(axis=1))

        bounds = [(MIN_LOGIT_SPREAD, None), (0, 0), *[(None, None)] * (n_classes - 1)]
        start = np.append(1, np.log((counts + 1) / (counts[0] + 1)))
        x = minimize(loss, start, jac=True, bounds=bounds, method="L-BFGS-B", tol=1e-6).x
        return cls(slope=x[0] / spread, offsets=tuple(x[1:] - x[0] / spread * centre))


def _log_ratios(probabilities: Array) -> Array:
    """Log odds against the first class, classes first. Adding, unlike clipping, keeps the order."""
    logs = np.log(np.ascontiguousarray(np.moveaxis(probabilities, -1, 0), np.float64) + _SMOOTHING)
    return np.asarray(logs - logs[0])


def choose_threshold(
    scores: Array, positive: Array, weights: Array, *, sensitivity: float | None
) -> float:
    """The threshold of best F1, or the highest that reaches `sensitivity`.

    `scores` is (patients, draws). The threshold lies midway between two scores, so that rounding
    can't move a patient across it.
    """
    draws = scores.shape[1]
    levels, level = np.unique(scores.ravel(), return_inverse=True)
    called = np.bincount(level, weights.repeat(draws))[::-1].cumsum()
    true = np.bincount(level, (weights * positive).repeat(draws))[::-1].cumsum()
    if sensitivity is None:
        chosen = np.argmax(true / (called + true[-1]))
    else:
        chosen = np.argmax(true / true[-1] >= sensitivity)
    return float(np.append(levels[::-1], 0)[chosen : chosen + 2].mean())


def calibrated_threshold(scores: Array, positive: Array, weights: Array) -> float:
    """For calibrated scores the F1 is best at half its own maximum (Lipton et al. 2014).

    The peak's height is far steadier than its place, which a few patients decide. The place is
    kept where calibration fits so poorly that half the height loses more than a standard error.
    """

    def f1(threshold: float) -> float:
        called = weights * (scores >= threshold).mean(axis=1)
        return float(2 * called[positive].sum() / (called.sum() + positives))

    positives = weights[positive].sum()
    peak = choose_threshold(scores, positive, weights, sensitivity=None)
    best = f1(peak)
    error = np.sqrt(max(best * (1 - best), 0) / positives)
    return best / 2 if f1(best / 2) >= best - error else peak


def calls(probabilities: Array, threshold: float | None) -> Array:
    """The class of each row of (..., classes) probabilities. Past two classes, the likeliest."""
    if threshold is None:
        return np.asarray(probabilities.argmax(axis=-1))
    return np.asarray(probabilities[..., 1] >= threshold, np.intp)


class ClassDecision(Decision):
    """With more than two classes it has no threshold, and calls the likeliest."""

    calibration: Calibration | None
    image_threshold: float | None
    """The threshold that the same rule gives without the prior."""

    def apply(self, scores: Array, patients: Patients) -> Predictions:
        image = self.calibration.apply(scores) if self.calibration else scores
        final = _updated(image, self.prior, patients)
        alone = Predictions(patients, image, calls(image, self.image_threshold))
        return Predictions(
            patients, final, calls(final, self.threshold), alone if self.prior else None
        )

    @classmethod
    def fit(cls, rule: DecisionRule, scores: Array, patients: Patients, weights: Array) -> Self:
        rows = np.flatnonzero(weights)
        scores, patients, weights = scores[rows], patients.take(rows), weights[rows].astype(float)
        calibration = None
        if rule.threshold is None:
            calibration = Calibration.fit(scores, patients.targets, weights)
        image = calibration.apply(scores) if calibration else scores
        prior = _best_prior(rule.priors, image, patients, weights)
        alone = _threshold(rule, image, None, patients, weights)
        return cls(
            calibration=calibration,
            prior=prior,
            threshold=_threshold(rule, image, prior, patients, weights) if prior else alone,
            image_threshold=alone,
        )


def _best_prior(
    priors: Sequence[Prior | None], image: Array, patients: Patients, weights: Array
) -> Prior | None:
    """The first stays unless another raises the AUROC by `MIN_PRIOR_GAIN`.

    If the first is None, the column must also be shown to tell more than the image does.
    """
    first, last = priors[0], priors[-1]
    if first is None and not (last and last.is_informative(image, patients, weights)):
        return None
    fitted = [prior and prior.fit(image, patients, weights) for prior in priors]
    if len(fitted) == 1:
        return fitted[0]
    aurocs = np.concatenate(
        [mean_auroc(_updated(image, prior, patients), patients, weights[None]) for prior in fitted]
    )
    return fitted[np.argmax(aurocs > aurocs.max() - MIN_PRIOR_GAIN)]


def _threshold(
    rule: DecisionRule, image: Array, prior: Prior | None, patients: Patients, weights: Array
) -> float | None:
    if rule.threshold is not None or image.shape[-1] > 2:
        return rule.threshold
    scores, positive = _updated(image, prior, patients)[..., 1], patients.targets == 1
    if rule.sensitivity is None and (prior is None or prior.kind == "odds"):
        return calibrated_threshold(scores, positive, weights)
    return choose_threshold(scores, positive, weights, sensitivity=rule.sensitivity)


def _updated(image: Array, prior: Prior | None, patients: Patients) -> Array:
    return prior.update(image, patients) if prior else image
