"""Attention over a bag's most unusual tiles, which finds a lesion that any average would drown.

Tiles are taken relative to their own bag's mean, so a slide's stain cancels. The network learns
which of the unusual tiles matter, and so can pass over folds, ink and blur.
"""

from dataclasses import KW_ONLY
from typing import ClassVar

import numpy as np
from pydantic import PositiveInt
from torch import Tensor

from eigenslide.core.arrays import Array, blocks
from eigenslide.core.settings import settings
from eigenslide.training.aggregators.base import Bags
from eigenslide.training.aggregators.fitting import Rate, TrainingSettings, Units
from eigenslide.training.aggregators.network import GatedAttention, each
from eigenslide.training.aggregators.neural import NeuralAggregator
from eigenslide.training.aggregators.pooling import tile_scaling
from eigenslide.training.aggregators.summaries import UnusualTiles


@settings
class RareSettings(TrainingSettings):
    _: KW_ONLY
    unusual_tiles: Units = 32
    """How many the network sees of each bag, beside as many random ones."""
    epochs: PositiveInt = 10
    learning_rate: Rate = 1e-3
    hidden: Units = 64
    gate: Units = 32


class Rare(NeuralAggregator[RareSettings]):
    name = "rare"
    Settings = RareSettings
    grid: ClassVar = {"unusual_tiles": (8, 32)}

    @property
    def summary(self) -> UnusualTiles:
        return UnusualTiles(self.settings.unusual_tiles)

    @property
    def complexity(self) -> tuple[float, ...]:
        return (2, self.settings.unusual_tiles, self.settings.hidden)

    def rows_per_bag(self, tiles: float) -> float:
        return 2 * min(tiles, self.settings.unusual_tiles)

    def build(self) -> GatedAttention:
        sizes = self.settings
        return GatedAttention(
            self.width, self.task.n_outputs, hidden=sizes.hidden, gate=sizes.gate, heads=1
        )

    def scaling(self, bags: Bags, rng: np.random.Generator) -> tuple[Array, Array]:
        def moments(summary: Array) -> tuple[Array, Array]:
            _, rows = self.summary.unpack(summary)
            return np.zeros(self.width), np.square(rows).mean(axis=0)

        return tile_scaling(bags, moments, rng)

    def all_rows(self, summary: Array) -> list[Tensor]:
        return [self.standardise(self.tensor(self.summary.unpack(summary)[1]))]

    def explain(self, summary: Array, view: Array, *, class_index: int) -> tuple[Array, Array]:
        """Every tile gets its attention times its vote, as if the network had seen them all."""
        mean = self.tensor(self.summary.unpack(summary)[0])
        bag = each(
            lambda rows: self.standardise(self.tensor(view[rows]).sub_(mean)),
            blocks(len(view), values_each=self.width),
        )
        return self.predict([summary])[0], self.explain_rows(bag, class_index)[1]
