"""The two networks on a patient's principal components: CIMIL-CRC's, and the anchored one.

Where the paper is silent, the PCA is centred, the MLP is one ReLU layer, and the gate is the
usual one. A bag with no eigenvectors, such as a single tile, is one row of zeros.

Unit eigenvectors forget where the tiles lie and how far they spread, and their signs are
arbitrary. These rows keep the first two and don't depend on the third.
"""

from dataclasses import KW_ONLY
from typing import ClassVar, Literal

import numpy as np
import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from eigenslide.core.arrays import Array, blocks
from eigenslide.core.settings import settings
from eigenslide.training.aggregators.base import Bags
from eigenslide.training.aggregators.fitting import Fraction, Rate, TrainingSettings, Units
from eigenslide.training.aggregators.network import GatedAttention
from eigenslide.training.aggregators.neural import NeuralAggregator
from eigenslide.training.aggregators.pooling import tile_scaling
from eigenslide.training.aggregators.summaries import Components, FastComponents


@settings
class EigenvectorSettings(TrainingSettings):
    """The defaults are those of Hezi et al., who don't give the gate's size."""

    _: KW_ONLY
    eigenvectors: PositiveInt = 90
    """How many to keep, k. A bag of lower rank gives as many as it has."""
    pca: Literal["exact", "fast"] = "exact"
    """`fast` estimates a large bag's eigenvectors from a sample of its tiles."""
    epochs: PositiveInt = 10
    tolerance: Fraction = 0.0
    patients_per_step: Units = 1
    learning_rate: Rate = 1e-4
    weight_decay: NonNegativeFloat = 0.0
    smoothing: Fraction = 0.01
    hidden: Units = 512
    gate: Units = 128
    heads: Units = 3


_QUICK = {
    "pca": ("fast",),
    "tolerance": (0.02,),
    "patients_per_step": (32,),
    "learning_rate": (5e-4,),
    "hidden": (64,),
    "gate": (32,),
}


class EigenvectorAggregator[S: EigenvectorSettings](NeuralAggregator[S]):
    betas = (0.7, 0.99)
    architecture: ClassVar[type[GatedAttention]] = GatedAttention

    @property
    def summary(self) -> Components:
        kind = Components if self.settings.pca == "exact" else FastComponents
        return kind(self.settings.eigenvectors)

    def rows_per_bag(self, tiles: float) -> float:
        return min(tiles, self.settings.eigenvectors)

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


class Cimil(EigenvectorAggregator[EigenvectorSettings]):
    name = "cimil"
    Settings = EigenvectorSettings
    grid: ClassVar = {"eigenvectors": (4, 16, 90), "smoothing": (0.01, 0.03)}
    quick_grid: ClassVar = {**_QUICK, "eigenvectors": (8, 90)}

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


@settings
class AnchoredSettings(EigenvectorSettings):
    _: KW_ONLY
    eigenvectors: PositiveInt = 8


class _AnchoredAttention(GatedAttention):
    def embed(self, rows: Tensor) -> Tensor:
        """Embed 1 + 2k points with the 1 + k products of the mean and the steps from it."""
        products = nn.functional.linear(rows, self.embedding.weight)
        mean, steps = products.tensor_split([1], dim=-2)
        mean = mean + self.embedding.bias.to(mean.dtype)
        return torch.cat([mean, mean + steps, mean - steps], dim=-2).relu_()

    def embedded_padding(self, padding: Tensor) -> Tensor:
        return torch.cat([padding, padding[:, 1:]], dim=1)


class Anchored(EigenvectorAggregator[AnchoredSettings]):
    name = "anchored"
    Settings = AnchoredSettings
    grid: ClassVar = {"eigenvectors": (2, 8, 32), "smoothing": (0.01, 0.03)}
    quick_grid: ClassVar = {**_QUICK, "eigenvectors": (2, 16), "smoothing": (0.01,)}
    architecture = _AnchoredAttention

    def scaling(self, bags: Bags, rng: np.random.Generator) -> tuple[Array, Array]:
        def moments(summary: Array) -> tuple[Array, Array]:
            mean, vectors, spreads = self.summary.unpack(summary)
            return mean, np.square(vectors * spreads[:, None]).sum(axis=0)

        return tile_scaling(bags, moments, rng)

    def all_rows(self, summary: Array) -> list[Tensor]:
        mean, vectors, spreads = self.summary.unpack(summary)
        rows = np.vstack([mean, vectors * spreads[:, None]], dtype=np.float32)
        points = torch.from_numpy(rows).to(self.device)
        points[0] -= self.centre
        return [points.div_(self.scale)]

    @torch.no_grad()
    def explain(self, summary: Array, view: Array, *, class_index: int) -> tuple[Array, Array]:
        """A tile's score is the logit of its projection on the eigenvectors, as a bag of its own.

        The embedding is linear up to its ReLU, so it is applied to the eigenvectors, not the tiles.
        """
        network = self.network
        assert isinstance(network, GatedAttention)
        mean, vectors, _ = map(self.tensor, self.summary.unpack(summary))
        centre = network.embedding(self.standardise(mean))
        axes = (vectors / self.scale) @ network.embedding.weight.T
        contrast = self.tensor(self.task.contrast(class_index))
        slopes = (contrast @ network.classifier.weight).view(self.settings.heads, -1).sum(0)
        offset = contrast @ network.classifier.bias
        scores = np.empty(len(view))
        for rows in blocks(len(view), values_each=self.settings.hidden):
            values = torch.addmm(centre, self.tensor(view[rows]), axes).relu_()
            scores[rows] = (values @ slopes + offset).cpu().numpy()
        return self.predict([summary])[0], scores
