"""Pool the tiles into one vector, standardise it, and fit a logistic regression."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from typing import ClassVar

import numpy as np
from pydantic import PositiveFloat
from scipy.special import softmax

from eigenslide.store.settings import settings
from eigenslide.training.aggregators.bags import Array, blocks, project
from eigenslide.training.aggregators.base import Aggregator, Bags, Labels
from eigenslide.training.aggregators.scaling import usable_scale
from eigenslide.training.aggregators.summaries import Max, Mean
from eigenslide.training.aggregators.weighting import as_table, class_weights


@settings
class PoolingSettings:
    _: KW_ONLY
    C: PositiveFloat = 10.0
    """Inverse strength of the L2 penalty. It is divided by the width, to suit every encoder."""


class _Pooling(Aggregator[PoolingSettings]):
    Settings = PoolingSettings
    grid: ClassVar = {"C": (1.0, 10.0, 100.0)}

    @property
    def complexity(self) -> tuple[float, ...]:
        # Sub-bags are noisier than whole bags, so on them a near tie shouldn't go to the lowest C.
        return (1, abs(math.log(self.settings.C / PoolingSettings().C)), self.settings.C)

    def fit(self, bags: Bags, labels: Labels, *, seed: int, device: str = "cpu") -> None:
        from sklearn.linear_model import LogisticRegression
        from sklearn.preprocessing import StandardScaler

        rows, targets, weights = as_table(bags, labels, class_weights(labels, self.n_classes))
        centre, variance = np.empty(self.width), np.empty(self.width)
        for columns in blocks(self.width, values_each=len(rows)):
            moments = StandardScaler().fit(rows[:, columns], sample_weight=weights)
            centre[columns], variance[columns] = moments.mean_, moments.var_
        scale = usable_scale(centre, variance)
        rows -= centre
        rows /= scale
        model = LogisticRegression(C=self.settings.C / self.width, max_iter=1000)
        model.fit(rows, targets, sample_weight=weights)
        slopes = model.coef_ / scale
        intercepts = model.intercept_ - slopes @ centre
        if self.n_classes == 2:
            slopes = np.concatenate([-slopes, slopes]) / 2
            intercepts = np.concatenate([-intercepts, intercepts]) / 2
        self.load_state({"slopes": slopes, "intercepts": intercepts})

    def predict(self, summaries: Sequence[Array]) -> Array:
        logits = np.reshape([self._slopes @ row for row in summaries], (-1, self.n_classes))
        return np.asarray(softmax(logits + self._intercepts, axis=1))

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
    """Class-balanced logistic regression on the mean tile."""

    name = "mean"

    @property
    def summary(self) -> Mean:
        return Mean()


class MaxPooling(_Pooling):
    """Class-balanced logistic regression on each feature's maximum over the tiles."""

    name = "max"

    @property
    def summary(self) -> Max:
        return Max()
