"""Pool the tiles into one vector, standardise it, and fit a linear model."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY
from itertools import chain
from typing import ClassVar

import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat

from eigenslide.core.arrays import Array, blocks, project
from eigenslide.core.settings import settings
from eigenslide.training.aggregators.base import Aggregator, Bags
from eigenslide.training.aggregators.summaries import Max, Mean
from eigenslide.training.tasks.linear import fit_linear

_MAX_PATIENTS = 512


def tile_scaling(
    bags: Bags, moments: Callable[[Array], tuple[Array, Array]], rng: np.random.Generator
) -> tuple[Array, Array]:
    """Pool each bag's mean and variance, so that a large bag counts no more than a small one."""
    patients = rng.permutation(len(bags))[:_MAX_PATIENTS].tolist()
    sums = sum(_raw_moments(*moments(bags[patient][0])) for patient in patients)
    centre, square = np.asarray(sums) / len(patients)
    return centre, usable_scale(centre, square - centre**2)


def _raw_moments(mean: Array, variance: Array) -> Array:
    mean = mean.astype(np.float64)
    return np.stack([mean, variance + mean**2])


def usable_scale(centre: Array, variance: Array) -> Array:
    """Standard deviations, kept from magnifying features that barely vary in training.

    Such a feature, a nearly dead ReLU for one, would swamp the rest in a new patient.
    """
    deviation = np.sqrt(np.maximum(variance, 0))
    varies = deviation > np.abs(centre) * np.finfo(np.float32).eps
    if not varies.any():
        return np.ones_like(deviation)
    typical = np.median(deviation[varies])
    floor = np.where(varies, typical / 100, np.maximum(typical, np.abs(centre)))
    return np.asarray(np.maximum(deviation, floor))


def as_table(bags: Bags, labels: Array, weights: Array) -> tuple[Array, Array, Array]:
    """Stack one-vector summaries: rows, their labels, and their shares of the patient's weight."""
    counts = np.array([len(summaries) for summaries in bags])
    row_type = np.dtype((np.float32, len(bags[0][0])))
    rows = np.fromiter(chain.from_iterable(bags), row_type, count=counts.sum())
    return rows, np.repeat(labels, counts, axis=0), np.repeat(weights / counts, counts)


@settings
class PoolingSettings:
    _: KW_ONLY
    C: PositiveFloat = 10.0
    """Inverse strength of the L2 penalty. It is divided by the width, to suit every encoder."""
    hospital_penalty: NonNegativeFloat = 0.0
    """How strongly to avoid the directions in which the training hospitals' means differ."""


class _Pooling(Aggregator[PoolingSettings]):
    Settings = PoolingSettings
    tasks = None
    grid: ClassVar = {"C": (1.0, 10.0, 100.0)}
    hospital_grid: ClassVar = {"C": (0.3, 1.0, 10.0, 100.0), "hospital_penalty": (0.0, 2.0, 30.0)}

    @property
    def complexity(self) -> tuple[float, ...]:
        """A near tie goes to what does best at other hospitals, and else to a middling penalty."""
        inverse, resistance = self.settings.C, self.settings.hospital_penalty
        if resistance:
            return (1, 0, abs(math.log(inverse)) + abs(math.log(resistance / 2)), inverse)
        # Sub-bags are noisier than whole bags, so on them a near tie shouldn't go to the lowest C.
        return (1, 1, abs(math.log(inverse / PoolingSettings().C)), inverse)

    def fit(self, bags: Bags, labels: Array, *, seed: int, device: str = "cpu") -> None:
        rows, targets, weights = as_table(bags, labels, self.task.weights(labels))
        centre, variance = np.empty(self.width), np.empty(self.width)
        shares = weights / weights.sum()
        for columns in blocks(self.width, values_each=len(rows)):
            centre[columns] = shares @ rows[:, columns]
            variance[columns] = shares @ np.square(rows[:, columns] - centre[columns])
        scale = usable_scale(centre, variance)
        rows -= centre
        rows /= scale
        goals = self.task.loss_targets(targets)
        fit = fit_linear(
            lambda outputs: self.task.loss(outputs, goals, weights),
            rows,
            self.task.n_outputs,
            penalty=self.width / self.settings.C,
            avoided=self._hospital_means(rows, [len(summaries) for summaries in bags]),
        )
        slopes = self.task.for_each_score(fit.slopes.T).T / scale
        intercepts = self.task.for_each_score(fit.intercepts) - slopes @ centre
        self.load_state({"slopes": slopes, "intercepts": intercepts})

    def _hospital_means(self, rows: Array, counts: Sequence[int]) -> Array | None:
        """Scaled so that at a penalty of 1, hospitals' mean outputs cost as much as errors do."""
        if self.hospitals is None or not self.settings.hospital_penalty:
            return None
        members = (self.hospitals == np.unique(self.hospitals)[:, None]) / counts
        shares = np.repeat(members, counts, axis=1).astype(rows.dtype)
        patients, sums = shares.sum(axis=1, keepdims=True), shares @ rows
        deviations = sums / patients - sums.sum(axis=0) / len(counts)
        return np.asarray(deviations * np.sqrt(patients * self.settings.hospital_penalty / 4))

    def predict(self, summaries: Sequence[Array]) -> Array:
        outputs = np.reshape([self._slopes @ row for row in summaries], (-1, self.task.n_scores))
        return self.task.scores(outputs + self._intercepts)

    def tile_scores(self, features: Array, *, class_index: int = 1) -> Array:
        """The logit that each tile would get as a bag of its own."""
        return np.asarray(
            project(features, self._slopes[class_index]) + self._intercepts[class_index]
        )

    def state(self) -> dict[str, Array]:
        return {"slopes": self._slopes, "intercepts": self._intercepts}

    def load_state(self, state: Mapping[str, Array]) -> None:
        self._slopes = np.ascontiguousarray(state["slopes"])
        self._intercepts = state["intercepts"]


class MeanPooling(_Pooling):
    """A linear model on the mean tile. For classes, a class-balanced logistic regression."""

    name = "mean"

    @property
    def summary(self) -> Mean:
        return Mean()


class MaxPooling(_Pooling):
    """The same on each feature's maximum over the tiles."""

    name = "max"

    @property
    def summary(self) -> Max:
        return Max()
