"""CIMIL-CRC's aggregator (Hezi et al., 2024): attention over a bag's unit eigenvectors.

Where the paper is silent, the PCA is centred, the MLP is one ReLU layer, and the gate is the
usual one. A bag with no eigenvectors, such as a single tile, is one row of zeros.
"""

from typing import ClassVar

import numpy as np
from torch import Tensor

from eigenslide.training.aggregators.bags import Array
from eigenslide.training.aggregators.base import Bags
from eigenslide.training.aggregators.eigenvectors import EigenvectorAggregator, EigenvectorSettings


class Cimil(EigenvectorAggregator[EigenvectorSettings]):
    name = "cimil"
    Settings = EigenvectorSettings
    grid: ClassVar = {"eigenvectors": (4, 16, 90), "smoothing": (0.01, 0.03)}

    def scaling(self, bags: Bags, rng: np.random.Generator) -> tuple[Array, Array]:
        """None: the paper takes the unit vectors as they are."""
        return np.zeros(self.width), np.ones(self.width)

    def all_rows(self, summary: Array) -> list[Tensor]:
        _, vectors, _ = self.summary.unpack(summary)
        return [self.tensor(vectors if len(vectors) else np.zeros((1, self.width)))]

    def explain(self, summary: Array, view: Array, *, class_index: int) -> tuple[Array, Array]:
        """Each eigenvector's evidence is shared between the tiles by their part in its variance."""
        _, _, spreads = self.summary.unpack(summary)
        probabilities, evidence = self.explain_rows(self.all_rows(summary), class_index)
        if not len(spreads):
            return probabilities, np.repeat(evidence, len(view))
        return probabilities, (view / spreads) ** 2 @ evidence / len(evidence)
