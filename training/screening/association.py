"""One ridge regression for any number of targets, and a test of what it predicts.

With its penalty fixed, ridge regression is linear in the target. So one matrix takes any target to
its out-of-fold predictions, and nothing is selected that an estimate would have to pay for.

The null hypothesis is that within each hospital, the label is unrelated to the tissue. Under it the
labels may be shuffled within a hospital, however hospitals differ in stain and in label. The
statistic is the product of a target and its predictions, both centred within hospitals. Its first
three moments over all such shuffles are worked out, and a gamma distribution gives the tail, as in
Mielke (1984). That counts the dependence of the folds, which each train on the others.
"""

import numpy as np
from scipy.linalg import solve
from scipy.sparse import csr_array
from scipy.stats import pearson3

from eigenslide.core.arrays import Array
from eigenslide.training.aggregators.pooling import PoolingSettings, usable_scale
from eigenslide.training.tasks.predictions import Patients

_MAX_PATIENTS_FOR_SKEW = 2000
_SKEW_MARGIN = 0.3
"""Three moments make the far tail too thin for rare classes. This covers that in simulations."""


class RidgeScreen:
    def __init__(self, vectors: Array, patients: Patients, settings: PoolingSettings) -> None:
        """`vectors` has a row for each patient. The penalties are as for `mean`."""
        count, width = vectors.shape
        rows = vectors - (centre := vectors.mean(axis=0, dtype=float))
        rows /= usable_scale(centre, rows.var(axis=0))
        if width > count:
            rows = np.asarray(np.linalg.qr(rows.T, mode="r")).T
        self._folds = patients.folds
        hospitals = np.unique(patients.hospitals, return_inverse=True)[1]
        self._hat = np.zeros((count, count), np.float32)
        for fold in np.unique(patients.folds):
            held_out = patients.folds == fold
            centred = rows - rows[~held_out].mean(axis=0)
            train = centred[~held_out]
            between = _Groups(hospitals[~held_out]).means(train)
            gram = train.T @ train + settings.hospital_penalty * between.T @ between
            gram[np.diag_indices_from(gram)] += 4 * width / settings.C
            solved = solve(gram, centred[held_out].T, assume_a="pos")
            self._hat[np.ix_(held_out, ~held_out)] = solved.T @ train.T

        self._blocks = _Groups(hospitals * (patients.folds.max() + 1) + patients.folds)
        form = (self._hat + self._hat.T) / 2
        for _ in range(2):
            form = (form - self._blocks.means(form)).T
        self._form = form / (np.abs(form).max() or 1)
        self._squared, self._cubed = np.square(self._form), np.square(self._form) * self._form
        # Thinning the patients leaves this part of the skewness as it is.
        some = np.random.default_rng(0).permutation(count)[:_MAX_PATIENTS_FOR_SKEW]
        part = self._form[np.ix_(some, some)]
        self._skew = 8 * np.vdot(part @ part, part) / max(2 * np.vdot(part, part), 1e-30) ** 1.5

    def predictions(self, targets: Array) -> Array:
        """Out of fold, for (patients, columns) of targets in which a missing one is NaN."""
        known, predicted = ~np.isnan(targets), np.empty(targets.shape)
        values = np.where(known, targets, 0)
        for fold in np.unique(self._folds):
            held_out = self._folds == fold
            means = values[~held_out].sum(axis=0) / np.maximum(known[~held_out].sum(axis=0), 1)
            predicted[held_out] = self._hat[held_out] @ ((values - means) * known).astype(
                np.float32
            )
        return predicted

    def p_values(self, targets: Array) -> Array:
        """One-sided, for each column. It is 1 for a target that varies within no two folds."""
        known = ~np.isnan(targets)
        values = np.where(known, targets, 0)
        counts = self._blocks.sums(known.astype(float))
        centred = (values - self._blocks.sums(values) / np.maximum(counts, 1)) * known
        centred[np.abs(centred) < 1e-9] = 0
        # Each block's unbiased cumulants, which are what shuffling it gives.
        second = self._blocks.sums(centred**2) / np.maximum(counts - 1, 1) * known
        third = self._blocks.sums(centred**2 * centred) * counts * known
        third /= np.maximum((counts - 1) * (counts - 2), 1)

        def quadratic(matrix: Array, columns: Array) -> Array:
            return np.asarray(((matrix @ columns.astype(np.float32)) * columns).sum(axis=0))

        variance = 2 * quadratic(self._squared, second)
        spread = np.sqrt(np.where(variance > 1e-9, variance, np.nan))
        skew = self._skew + np.maximum(4 * quadratic(self._cubed, third) / spread**3, 0)
        tails = pearson3.sf(quadratic(self._form, centred) / spread, skew + _SKEW_MARGIN)
        return np.asarray(np.nan_to_num(tails, nan=1))


class _Groups:
    """Gives each row the sum or the mean of its group's rows."""

    def __init__(self, groups: Array) -> None:
        _, self._codes, self._sizes = np.unique(groups, return_inverse=True, return_counts=True)
        self._members = csr_array(
            (np.ones(len(groups), np.float32), (self._codes, np.arange(len(groups))))
        )

    def sums(self, values: Array) -> Array:
        return np.asarray((self._members @ values)[self._codes])

    def means(self, values: Array) -> Array:
        return np.asarray(self.sums(values) / self._sizes[self._codes, None].astype(np.float32))
