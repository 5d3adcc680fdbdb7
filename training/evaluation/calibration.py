"""Platt scaling (Platt 1999), for any number of classes: one slope, and an offset per class.

It departs from Platt in keeping the slope above a positive floor. Where the signal is weak, the
likeliest slope is zero or negative, which would erase or reverse the ranking of new patients.
"""

from typing import Self

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

from eigenslide.store.recipe import Frozen
from eigenslide.training.aggregators.bags import Array

LEAST_LOGIT_SPREAD = 0.2
_SMOOTHING = 1e-4
_NO_SPREAD = 1e-3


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

        bounds = [(LEAST_LOGIT_SPREAD, None), (0, 0), *[(None, None)] * (n_classes - 1)]
        start = np.append(1, np.log((counts + 1) / (counts[0] + 1)))
        x = minimize(loss, start, jac=True, bounds=bounds, method="L-BFGS-B", tol=1e-6).x
        return cls(slope=x[0] / spread, offsets=tuple(x[1:] - x[0] / spread * centre))


def _log_ratios(probabilities: Array) -> Array:
    """Log odds against the first class, classes first. Adding, unlike clipping, keeps the order."""
    logs = np.log(np.ascontiguousarray(np.moveaxis(probabilities, -1, 0), np.float64) + _SMOOTHING)
    return np.asarray(logs - logs[0])
