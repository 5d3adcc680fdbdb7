"""A penalised linear model under any task's loss."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

from eigenslide.core.arrays import Array

_NO_SPREAD = 1e-6


class LinearFit(NamedTuple):
    slopes: Array
    """(outputs, width)."""
    intercepts: Array
    base_slope: float

    def outputs(self, rows: Array, base: Array | float = 0) -> Array:
        return np.asarray(rows @ self.slopes.T + self.intercepts + self.base_slope * base)


def fit_linear(
    loss: Callable[[Array], tuple[float, Array]],
    rows: Array,
    n_outputs: int,
    *,
    penalty: float,
    avoided: Array | None = None,
    base: Array | None = None,
    min_base_spread: float = 0,
) -> LinearFit:
    """Minimise `loss` + (penalty × |slopes|² + |avoided @ slopes|²) / 2.

    `loss` gives its value and gradient at (rows, outputs). `base` holds the outputs of an earlier
    model. They join with one slope, which leaves them a spread of at least `min_base_spread`, so
    that their order is never reversed.
    """
    (count, width), size = rows.shape, n_outputs * rows.shape[1]
    avoided = np.empty((0, width)) if avoided is None else avoided
    base = np.zeros((count, n_outputs)) if base is None else base
    centre, spread = base.mean(axis=0), max(float(base.std(axis=0).mean()), _NO_SPREAD)
    base = (base - centre) / spread

    def objective(x: Array) -> tuple[float, Array]:
        slopes = x[:size].reshape(n_outputs, width)
        value, errors = loss(rows @ slopes.T.astype(rows.dtype) + x[size:-1] + x[-1] * base)
        pull = penalty * slopes + slopes @ avoided.T @ avoided
        gradient = errors.T.astype(rows.dtype) @ rows + pull
        parts = gradient.ravel(), errors.sum(axis=0), [np.vdot(errors, base)]
        return (value + np.vdot(pull, slopes) / 2) / count, np.concatenate(parts) / count

    start = np.append(np.zeros(size + n_outputs), min_base_spread)
    # SciPy checks bounds one by one in Python, which for wide rows outlasts the fit.
    bounds = [*[(None, None)] * (size + n_outputs), (min_base_spread, None)] if base.any() else None
    options = {"gtol": 1e-6, "ftol": 1e-10, "maxiter": 1000}
    x = minimize(objective, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options).x
    slope = float(x[-1] / spread) if base.any() else 1.0
    return LinearFit(x[:size].reshape(n_outputs, width), x[size:-1] - slope * centre, slope)
