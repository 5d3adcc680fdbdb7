"""What the networks on the tiles themselves have in common."""

from dataclasses import KW_ONLY
from typing import Annotated

import numpy as np
from pydantic import Field
from torch import Tensor

from eigenslide.core.arrays import Array, canonical_order, mean_tile
from eigenslide.core.settings import settings
from eigenslide.training.aggregators.base import Bags
from eigenslide.training.aggregators.fitting import (
    Fitting,
    TrainingSettings,
    Units,
    in_step_precision,
)
from eigenslide.training.aggregators.network import Blocks, each
from eigenslide.training.aggregators.neural import SMALL_BAG_ROWS, NeuralAggregator
from eigenslide.training.aggregators.pooling import tile_scaling
from eigenslide.training.aggregators.summaries import Tiles, UnusualTiles

TileCount = Annotated[int, Field(ge=1, le=1_000_000)]

CENTRED_OR_NOT = {"centred": (False, True)}

_WARM_UP = TrainingSettings(epochs=10, learning_rate=1e-3)


@settings
class TileSettings(TrainingSettings):
    _: KW_ONLY
    hidden: Units = 256
    tiles_per_step: TileCount = 4096
    """A larger bag trains on a fresh sample each epoch, and is predicted in blocks of this size."""
    centred: bool = False
    """Subtract each bag's own mean, so that a slide's stain can't stand in for its label."""
    warm_up_tiles: Annotated[int, Field(ge=0, le=1000)] = 32
    """A centred network first learns from this many unusual tiles of each large bag."""


class TileAggregator[S: TileSettings](NeuralAggregator[S]):
    """Feeds a network standardised tiles, in an order that doesn't depend on how they came."""

    @property
    def summary(self) -> Tiles:
        return Tiles()

    @property
    def complexity(self) -> tuple[float, ...]:
        return (3, self.settings.hidden, self.settings.epochs, self.settings.learning_rate)

    @property
    def sample_size(self) -> int | None:
        """A subclass that trains in its own way is given whole bags."""
        hooks = "summary", "fit", "training_rows"
        plain = all(getattr(type(self), name) is getattr(TileAggregator, name) for name in hooks)
        return self.settings.tiles_per_step if plain else None

    def rows_per_bag(self, tiles: float) -> float:
        return min(tiles, self.settings.tiles_per_step)

    @property
    def warm_up_summary(self) -> UnusualTiles | None:
        count = self.settings.warm_up_tiles
        return UnusualTiles(count) if self.settings.centred and count else None

    def start_fit(
        self,
        bags: Bags,
        labels: Array,
        *,
        seed: int,
        device: str = "cpu",
        unusual: Bags | None = None,
    ) -> Fitting:
        """With the `warm_up_summary` of each as `unusual`, samples of the bags will do.

        Attention starts out even, so a few tiles in a thousand barely move it, and whether it ever
        finds them is luck. Among a bag's unusual tiles they are common.
        """
        fitting = super().start_fit(bags, labels, seed=seed, device=device)
        if (summary := self.warm_up_summary) and self._typical_rows(bags) >= SMALL_BAG_ROWS:
            self._train(
                self._fitting(labels, _WARM_UP, 2 * summary.count),
                unusual or [list(map(summary.compute, own)) for own in bags],
                lambda packed: self.standardise(self.tensor(summary.unpack(packed)[1])),
            )
        return fitting

    def order(self, tiles: Array) -> Array:
        return canonical_order(tiles)

    def scaling(self, bags: Bags, rng: np.random.Generator) -> tuple[Array, Array]:
        def moments(tiles: Array) -> tuple[Array, Array]:
            sample = tiles[self._sample(tiles, SMALL_BAG_ROWS, rng)]
            rows = self.tensor(sample)
            mean = rows.mean(0)
            variance = rows.sub_(mean).square_().mean(0)
            return mean.cpu().numpy() * (not self.settings.centred), variance.cpu().numpy()

        return tile_scaling(bags, moments, rng)

    def training_rows(self, summary: Array, rng: np.random.Generator) -> Tensor:
        return self.sampled_rows(summary[self._sample(summary, self.settings.tiles_per_step, rng)])

    def sampled_rows(self, tiles: Array) -> Tensor:
        """The network's input for one step, from tiles that are already sampled."""
        rows = self.tensor(tiles)
        if self.settings.centred:
            rows.sub_(rows.new_full((len(rows),), 1 / len(rows)) @ rows).div_(self.scale)
        else:
            rows = self.standardise(rows)
        return in_step_precision(rows, self.settings.precision)

    def all_rows(self, summary: Array) -> Blocks[Tensor]:
        return self._blocks(summary, self._deal(summary))

    def explain(self, summary: Array, view: Array, *, class_index: int) -> tuple[Array, Array]:
        dealt = self._deal(summary)
        probabilities, evidence = self.explain_rows(self._blocks(summary, dealt), class_index)
        scores = np.empty(len(summary))
        scores[np.concatenate(dealt)] = evidence
        return probabilities, scores

    def _sample(self, tiles: Array, most: int, rng: np.random.Generator) -> Array:
        order = self.order(tiles)
        if len(order) <= most:
            return order
        return np.asarray(order[np.sort(rng.choice(len(order), most, replace=False))])

    def _deal(self, tiles: Array) -> list[Array]:
        """Indices of blocks, dealt like cards so that each is a fair sample of the bag."""
        order = self.order(tiles)
        count = -(-len(order) // self.settings.tiles_per_step)
        return [order[first::count] for first in range(count)]

    def _blocks(self, tiles: Array, dealt: list[Array]) -> Blocks[Tensor]:
        if not self.settings.centred:
            return each(lambda rows: self.standardise(self.tensor(tiles[rows])), dealt)
        mean = self.tensor(mean_tile(tiles))
        return each(lambda rows: self.tensor(tiles[rows]).sub_(mean).div_(self.scale), dealt)
