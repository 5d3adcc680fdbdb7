"""What the two networks on a patient's principal components have in common."""

from dataclasses import KW_ONLY
from typing import ClassVar, TypeVar

import numpy as np
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from eigenslide.store.settings import settings
from eigenslide.training.aggregators.arithmetic import step_dtype
from eigenslide.training.aggregators.attention import GatedAttention
from eigenslide.training.aggregators.bags import Array, blocks
from eigenslide.training.aggregators.loop import Fraction, Rate, TrainingSettings, Units
from eigenslide.training.aggregators.neural import NeuralAggregator
from eigenslide.training.aggregators.summaries import Components


@settings
class EigenvectorSettings(TrainingSettings):
    """The defaults are those of Hezi et al., who don't give the gate's size."""

    _: KW_ONLY
    eigenvectors: PositiveInt = 90
    """How many to keep, k. A bag of lower rank gives as many as it has."""
    epochs: PositiveInt = 10
    learning_rate: Rate = 1e-4
    weight_decay: NonNegativeFloat = 0.0
    smoothing: Fraction = 0.01
    hidden: Units = 512
    gate: Units = 128
    heads: Units = 3


S = TypeVar("S", bound=EigenvectorSettings)


class EigenvectorAggregator(NeuralAggregator[S]):
    betas = (0.7, 0.99)
    architecture: ClassVar[type[GatedAttention]] = GatedAttention

    @property
    def summary(self) -> Components:
        return Components(self.settings.eigenvectors)

    @property
    def complexity(self) -> tuple[float, ...]:
        return (2, self.settings.eigenvectors, self.settings.hidden, -self.settings.smoothing)

    def build(self) -> GatedAttention:
        sizes = self.settings
        return self.architecture(
            self.width, self.task.n_outputs, hidden=sizes.hidden, gate=sizes.gate, heads=sizes.heads
        )

    def tile_view(self, features: Array, summary: Array) -> Array:
        """Each tile's coordinates along the eigenvectors, (N, k)."""
        mean, vectors, _ = map(self.tensor, self.summary.unpack(summary))
        coordinates = np.empty((len(features), len(vectors)), np.float32)
        for rows in blocks(len(features), values_each=self.width):
            coordinates[rows] = (self.tensor(features[rows]).sub_(mean) @ vectors.T).cpu().numpy()
        return coordinates

    def training_rows(self, summary: Array, rng: np.random.Generator) -> Tensor:
        (rows,) = self.all_rows(summary)
        return rows.to(step_dtype(self.settings.precision, self.device, len(rows)))
