"""What the networks on the tiles themselves have in common."""

from dataclasses import KW_ONLY
from typing import Annotated, TypeVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from eigenslide.core.arrays import Array, canonical_order
from eigenslide.core.settings import settings
from eigenslide.training.aggregators.base import Bags
from eigenslide.training.aggregators.network import Blocks, each
from eigenslide.training.aggregators.neural import (
    NeuralAggregator,
    TrainingSettings,
    Units,
    step_dtype,
)
from eigenslide.training.aggregators.pooling import tile_scaling
from eigenslide.training.aggregators.summaries import Tiles

TileCount = Annotated[int, Field(ge=1, le=1_000_000)]

_TILES_TO_STANDARDISE_BY = 256
_CACHED_VALUES = 1 << 17


@settings
class TileSettings(TrainingSettings):
    _: KW_ONLY
    hidden: Units = 256
    tiles_per_step: TileCount = 4096
    """A larger bag trains on a fresh sample each epoch, and is predicted in blocks of this size."""


S = TypeVar("S", bound=TileSettings)


class TileAggregator(NeuralAggregator[S]):
    """Feeds a network standardised tiles, in an order that doesn't depend on how they came."""

    @property
    def summary(self) -> Tiles:
        return Tiles()

    @property
    def complexity(self) -> tuple[float, ...]:
        return (3, self.settings.hidden, self.settings.epochs, self.settings.learning_rate)

    def order(self, tiles: Array) -> Array:
        return canonical_order(tiles)

    def scaling(self, bags: Bags, rng: np.random.Generator) -> tuple[Array, Array]:
        def moments(tiles: Array) -> tuple[Array, Array]:
            sample = self._gather(tiles, self._sample(tiles, _TILES_TO_STANDARDISE_BY, rng))
            mean = sample.mean(0)
            variance = (sample - mean).square().mean(0)
            return mean.cpu().numpy(), variance.cpu().numpy()

        return tile_scaling(bags, moments, rng)

    def training_rows(self, summary: Array, rng: np.random.Generator) -> Tensor:
        chosen = self._sample(summary, self.settings.tiles_per_step, rng)
        dtype = step_dtype(self.settings.precision, self.device, len(chosen))
        return self._standardised(summary, chosen, dtype)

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
        return each(lambda indices: self._standardised(tiles, indices, torch.float32), dealt)

    def _standardised(self, tiles: Array, indices: Array, dtype: torch.dtype) -> Tensor:
        rows = torch.empty((len(indices), self.width), dtype=dtype, device=self.device)
        # A run stays in the processor's cache through all five passes over it.
        run = max(1, _CACHED_VALUES // self.width) if rows.is_cpu else len(indices)
        for start in range(0, len(indices), run):
            part = slice(start, start + run)
            rows[part] = self.standardise(self._gather(tiles, indices[part]))
        return rows

    def _gather(self, tiles: Array, indices: Array) -> Tensor:
        return torch.from_numpy(tiles[indices]).to(self.device).float()
