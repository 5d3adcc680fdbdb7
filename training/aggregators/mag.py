"""MAg (Pang et al., 2022): an SVM on the histogram of a patient's tile probabilities.

The paper takes the margin's sign. The probability here is the margin's logistic function, so
0.5 makes the same decision; it is not calibrated. Past two classes there is one SVM a class.
"""

from collections.abc import Mapping, Sequence, Set
from dataclasses import KW_ONLY
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field, PositiveFloat
from scipy.special import expit, softmax
from sklearn.metrics.pairwise import pairwise_kernels
from sklearn.svm import SVC

from eigenslide.core.arrays import Array
from eigenslide.core.errors import InputError
from eigenslide.core.settings import settings
from eigenslide.training.aggregators.base import Aggregator, Bags
from eigenslide.training.aggregators.pooling import as_table
from eigenslide.training.aggregators.summaries import Histogram
from eigenslide.training.tasks.base import Task

Kernel = Literal["linear", "rbf", "sigmoid", "poly"]


@settings
class MagSettings:
    _: KW_ONLY
    bins: Annotated[int, Field(ge=2, le=1000)] = 10
    kernel: Kernel = "sigmoid"
    C: PositiveFloat = 1.0
    positive_weight: Annotated[float, Field(gt=0, lt=1)] | Literal["balanced"] = "balanced"
    """The negative class weighs one minus this. `balanced` weighs by inverse frequency."""


class Mag(Aggregator[MagSettings]):
    name = "mag"
    Settings = MagSettings
    grid: ClassVar = {
        "bins": (5, 10),
        "kernel": ("linear", "rbf", "sigmoid"),
        "C": (0.1, 1.0, 10.0),
        "positive_weight": ("balanced", 0.95),
    }
    takes = "probabilities"

    def __init__(self, settings: MagSettings, *, width: int, task: Task) -> None:
        super().__init__(settings, width=width, task=task)
        if self.n_classes > 2 and settings.positive_weight != "balanced":
            raise InputError(
                f"positive_weight needs two classes, but there are {self.n_classes}; leave it out"
            )

    @classmethod
    def search_space(cls, given: Set[str], task: Task) -> Mapping[str, Sequence[object]]:
        """A fully stated SVM is meant for the paper's ten bins, unless `bins` is given too."""
        if given >= {"kernel", "C", "positive_weight"}:
            return {}
        return cls.grid if task.n_scores == 2 else {**cls.grid, "positive_weight": ("balanced",)}

    @property
    def summary(self) -> Histogram:
        return Histogram(self.settings.bins)

    @property
    def complexity(self) -> tuple[float, ...]:
        weighted = self.settings.positive_weight != "balanced"
        return (1, self.settings.kernel != "linear", weighted, self.settings.bins, self.settings.C)

    def fit(self, bags: Bags, labels: Array, *, seed: int, device: str = "cpu") -> None:
        rows, targets, weights = as_table(bags, labels, self._weights(labels))
        rows = rows.astype(np.float64)
        # scikit-learn's gamma="scale", with each patient counted once.
        _, _, per_patient = as_table(bags, labels, np.ones(len(labels)))
        squares = np.square(rows - rows.mean()).sum(axis=1)
        gamma = 1 / (np.average(squares, weights=per_patient) or 1)
        classes = [1] if self.n_classes == 2 else range(self.n_classes)
        duals, intercepts = np.zeros((len(rows), len(classes))), np.empty(len(classes))
        for column, positive in enumerate(classes):
            svm = SVC(kernel=self.settings.kernel, C=self.settings.C, gamma=gamma)
            svm.fit(rows, targets == positive, sample_weight=weights)
            duals[svm.support_, column], intercepts[column] = svm.dual_coef_[0], svm.intercept_[0]
        used = duals.any(axis=1)
        self._state = {
            "support": rows[used],
            "duals": duals[used],
            "intercepts": intercepts,
            "gamma": np.array([gamma]),
        }

    def predict(self, summaries: Sequence[Array]) -> Array:
        if not len(summaries):
            return np.empty((0, self.n_classes))
        margins = self._margins(np.array(list(summaries), np.float64))
        return np.asarray(expit(margins) if self.n_classes == 2 else softmax(margins, axis=1))

    def tile_scores(self, features: Array, *, class_index: int = 1) -> Array:
        """How fast the margin grows as the histogram moves towards each tile's bin."""
        step = 1e-4
        histogram = self.summary.compute(features).astype(np.float64)
        nudged = np.vstack([histogram, histogram + step * np.eye(len(histogram))])
        margins = self._margins(nudged)[:, class_index]
        slopes = (margins[1:] - margins[0]) / step
        return np.asarray(slopes[self.summary.cells(features)].sum(axis=1) - slopes @ histogram)

    def state(self) -> dict[str, Array]:
        return self._state

    def load_state(self, state: Mapping[str, Array]) -> None:
        self._state = dict(state)

    def _margins(self, histograms: Array) -> Array:
        kernel = pairwise_kernels(
            histograms,
            self._state["support"],
            metric=self.settings.kernel,
            filter_params=True,
            gamma=self._state["gamma"].item(),
            coef0=0,
        )
        margins = kernel @ self._state["duals"] + self._state["intercepts"]
        return np.hstack([-margins, margins]) if self.n_classes == 2 else np.asarray(margins)

    def _weights(self, labels: Array) -> Array:
        balanced, positive = self.task.weights(labels), self.settings.positive_weight
        return balanced if positive == "balanced" else np.where(labels, positive, 1 - positive)
