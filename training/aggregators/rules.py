"""Aggregators that learn nothing: counting and averaging (Pang et al., 2022), and a constant."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from eigenslide.core.arrays import Array
from eigenslide.core.settings import settings
from eigenslide.training.aggregators.base import Aggregator, Bags, Takes
from eigenslide.training.aggregators.summaries import (
    Mean,
    MeanProbability,
    Votes,
    class_probabilities,
)


@settings
class NoSettings:
    pass


class FixedRule(Aggregator[NoSettings]):
    """The summary is already the answer, so there is nothing to learn."""

    Settings = NoSettings
    takes: ClassVar[Takes] = "probabilities"

    @property
    def complexity(self) -> tuple[float, ...]:
        return (0,)

    def fit(self, bags: Bags, labels: Array, *, seed: int, device: str = "cpu") -> None:
        pass

    def predict(self, summaries: Sequence[Array]) -> Array:
        return np.array(list(summaries), np.float64).reshape(-1, self.n_classes)

    def tile_scores(self, features: Array, *, class_index: int = 1) -> Array:
        return class_probabilities(features)[:, class_index]

    def state(self) -> dict[str, Array]:
        return {}

    def load_state(self, state: Mapping[str, Array]) -> None:
        pass


class Counting(FixedRule):
    """The share of tiles with a probability of at least 0.5."""

    name = "counting"

    @property
    def summary(self) -> Votes:
        return Votes()


class Averaging(FixedRule):
    """The mean of the tiles' probabilities."""

    name = "averaging"

    @property
    def summary(self) -> MeanProbability:
        return MeanProbability()


class Constant(FixedRule):
    """Gives every class the same probability, whatever the tiles hold."""

    name = "constant"
    takes = "features"

    @property
    def summary(self) -> Mean:
        return Mean()

    def predict(self, summaries: Sequence[Array]) -> Array:
        return np.full((len(summaries), self.n_classes), 1 / self.n_classes)

    def tile_scores(self, features: Array, *, class_index: int = 1) -> Array:
        return np.zeros(len(features))
