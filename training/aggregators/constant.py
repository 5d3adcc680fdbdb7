"""No image at all, so that the prior decides: CI-CRC in Hezi et al."""

from collections.abc import Sequence

import numpy as np

from eigenslide.training.aggregators.bags import Array
from eigenslide.training.aggregators.rules import FixedRule
from eigenslide.training.aggregators.summaries import Mean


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
