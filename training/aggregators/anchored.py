"""CIMIL-CRC's network on a bag's mean, and the mean ± σ along each eigenvector.

Unit eigenvectors forget where the tiles lie and how far they spread, and their signs are
arbitrary. These rows keep the first two and don't depend on the third.
"""

from dataclasses import KW_ONLY
from typing import ClassVar

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from eigenslide.store.settings import settings
from eigenslide.training.aggregators.attention import GatedAttention
from eigenslide.training.aggregators.bags import Array, blocks
from eigenslide.training.aggregators.base import Bags
from eigenslide.training.aggregators.eigenvectors import EigenvectorAggregator, EigenvectorSettings
from eigenslide.training.aggregators.scaling import tile_scaling


@settings
class AnchoredSettings(EigenvectorSettings):
    _: KW_ONLY
    eigenvectors: PositiveInt = 8


class _AnchoredAttention(GatedAttention):
    def embed(self, rows: Tensor) -> Tensor:
        """Embed 1 + 2k points with the 1 + k products of the mean and the steps from it."""
        products = nn.functional.linear(rows, self.embedding.weight)
        mean, steps = products.split([1, len(rows) - 1])
        mean = mean + self.embedding.bias.to(mean.dtype)
        return torch.cat([mean, mean + steps, mean - steps]).relu_()


class Anchored(EigenvectorAggregator[AnchoredSettings]):
    name = "anchored"
    Settings = AnchoredSettings
    grid: ClassVar = {"eigenvectors": (2, 8, 32), "smoothing": (0.01, 0.03)}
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
        contrast = self.task.contrast(class_index).to(self.device)
        slopes = (contrast @ network.classifier.weight).view(self.settings.heads, -1).sum(0)
        offset = contrast @ network.classifier.bias
        scores = np.empty(len(view))
        for rows in blocks(len(view), values_each=self.settings.hidden):
            values = torch.addmm(centre, self.tensor(view[rows]), axes).relu_()
            scores[rows] = (values @ slopes + offset).cpu().numpy()
        return self.predict([summary])[0], scores
