"""DSMIL (Li, Li and Eliceiri, 2021) and Chowder (Courtiol et al., 2018), which lean on top tiles.

This is the aggregator alone, at one magnification. The two streams' logits are averaged.

There is one score for each output, one network where the paper averages ten, and no dropout.
A bag with too few tiles repeats its innermost score.
"""

from dataclasses import KW_ONLY
from typing import ClassVar

import torch
from torch import Tensor, nn

from eigenslide.core.settings import settings
from eigenslide.training.aggregators.fitting import Rate, Units
from eigenslide.training.aggregators.network import (
    Attended,
    Blocks,
    Network,
    each,
    joined,
    pool,
    shares,
)
from eigenslide.training.aggregators.tiles import CENTRED_OR_NOT, TileAggregator, TileSettings


@settings
class DsmilSettings(TileSettings):
    _: KW_ONLY
    query: Units = 128
    """The size of the vectors by which tiles are compared."""


class _DualStream(Network):
    def __init__(self, width: int, n_outputs: int, *, hidden: int, query: int) -> None:
        super().__init__()
        self.tile_classifier = nn.Linear(width, n_outputs)
        self.query = nn.Sequential(nn.Linear(width, query), nn.Tanh())
        self.value = nn.Sequential(nn.Linear(width, hidden), nn.ReLU())
        self.bag_classifier = nn.Linear(n_outputs * hidden, n_outputs)

    def forward(self, bag: Blocks[Tensor]) -> Tensor:
        highest, attended = self._streams(bag)
        outputs: Tensor = (highest + self.bag_classifier(pool(attended).flatten())) / 2
        return outputs

    def evidence(self, bag: Blocks[Tensor], contrast: Tensor) -> Tensor:
        _, attended = self._streams(bag)
        slopes = (contrast @ self.bag_classifier.weight).view(len(contrast), -1)
        pooled = shares(attended, slopes, contrast @ self.bag_classifier.bias)
        return (joined(map(self.tile_classifier, bag)) @ contrast + pooled) / 2

    def _streams(self, bag: Blocks[Tensor]) -> tuple[Tensor, Attended]:
        highest, critical = self._critical(joined(self._critical(tiles)[1] for tiles in bag))
        queries = self.query(critical)
        queries = queries / queries.shape[1] ** 0.5
        return highest, each(lambda tiles: (self.query(tiles) @ queries.T, self.value(tiles)), bag)

    def _critical(self, tiles: Tensor) -> tuple[Tensor, Tensor]:
        highest, where = self.tile_classifier(tiles).max(0)
        return highest, tiles[where]


class Dsmil(TileAggregator[DsmilSettings]):
    name = "dsmil"
    Settings = DsmilSettings
    grid: ClassVar = {"learning_rate": (1e-4, 5e-4), **CENTRED_OR_NOT}

    def build(self) -> _DualStream:
        sizes = self.settings
        return _DualStream(self.width, self.task.n_outputs, hidden=sizes.hidden, query=sizes.query)


@settings
class ChowderSettings(TileSettings):
    _: KW_ONLY
    hidden: Units = 200
    """The MLP's first layer. The second is half as wide."""
    learning_rate: Rate = 1e-3
    extreme_tiles: Units = 5
    """How many of the highest, and of the lowest, scores are kept."""


class _MinMax(Network):
    def __init__(self, width: int, n_outputs: int, *, hidden: int, extreme_tiles: int) -> None:
        super().__init__()
        self.extreme_tiles = extreme_tiles
        self.scorer = nn.Linear(width, n_outputs)
        second = (hidden + 1) // 2
        self.classifier = nn.Sequential(
            nn.Flatten(0),
            nn.Linear(2 * extreme_tiles * n_outputs, hidden),
            nn.Sigmoid(),
            nn.Linear(hidden, second),
            nn.Sigmoid(),
            nn.Linear(second, n_outputs),
        )

    def forward(self, bag: Blocks[Tensor]) -> Tensor:
        scores = joined(map(self.scorer, bag))
        outputs: Tensor = self.classifier(self._extremes(scores))
        return outputs

    def evidence(self, bag: Blocks[Tensor], contrast: Tensor) -> Tensor:
        """A score's distance from the median, times the classifier's slope at that end."""
        scores = joined(map(self.scorer, bag))
        extremes = self._extremes(scores).requires_grad_()
        with torch.enable_grad():
            (slopes,) = torch.autograd.grad(self.classifier(extremes) @ contrast, extremes)
        high, low = slopes.sum(1)
        median = scores.median(0).values
        return ((scores - median) * torch.where(scores > median, high, low)).sum(1)

    def _extremes(self, scores: Tensor) -> Tensor:
        count = min(self.extreme_tiles, len(scores))
        ends = [scores.topk(count, dim=0, largest=largest).values for largest in (True, False)]
        return torch.stack(ends)[:, torch.arange(self.extreme_tiles).clamp(max=count - 1)]


class Chowder(TileAggregator[ChowderSettings]):
    name = "chowder"
    Settings = ChowderSettings
    grid: ClassVar = {"extreme_tiles": (5, 25), **CENTRED_OR_NOT}

    def build(self) -> _MinMax:
        sizes = self.settings
        return _MinMax(
            self.width, self.task.n_outputs, hidden=sizes.hidden, extreme_tiles=sizes.extreme_tiles
        )
