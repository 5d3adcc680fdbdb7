"""DSMIL (Li, Li and Eliceiri, 2021): the top-scoring tile, and attention by likeness to it.

This is the aggregator alone, at one magnification. The two streams' logits are averaged.
"""

from dataclasses import KW_ONLY
from typing import ClassVar

from torch import Tensor, nn

from eigenslide.store.settings import settings
from eigenslide.training.aggregators.attention import Attended, pool, shares
from eigenslide.training.aggregators.loop import Units
from eigenslide.training.aggregators.network import Blocks, Network, each, joined
from eigenslide.training.aggregators.tiles import TileAggregator, TileSettings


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
    grid: ClassVar = {"learning_rate": (1e-4, 5e-4)}

    def build(self) -> _DualStream:
        sizes = self.settings
        return _DualStream(self.width, self.task.n_outputs, hidden=sizes.hidden, query=sizes.query)
