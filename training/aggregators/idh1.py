"""The IDH1 network of Cui et al. (2020), trained end to end on a feature set of pixels.

The paper's bag is one region. Ours is a patient, whose regions are pooled into one score.
"""

import math
from dataclasses import KW_ONLY, replace
from typing import Annotated, ClassVar

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor

from eigenslide.store.errors import InputError
from eigenslide.store.settings import settings
from eigenslide.training.aggregators.bags import Array
from eigenslide.training.aggregators.base import Bags
from eigenslide.training.aggregators.loop import Rate, Units
from eigenslide.training.aggregators.patch_network import (
    BLOCKS,
    Architecture,
    PatchNetwork,
    Pooling,
    smallest_patch_px,
)
from eigenslide.training.aggregators.scaling import tile_scaling
from eigenslide.training.aggregators.tiles import TileAggregator, TileCount, TileSettings

PAPER_PATCH_PX = (32, 64, 128, 256, 512, 1024)
BEST_PATCH_PX = 256

_MOST_STEP_PX = 2 * 1024**2
_COLOUR_JITTER = 0.1


@settings
class Idh1Settings(TileSettings):
    _: KW_ONLY
    patch_px: Annotated[int, Field(ge=1)] | None = None
    """Left open, a search tries each of the paper's sizes that fits, and a lone fit takes 256."""
    architecture: Architecture | None = None
    """Left open, the paper's choice: the deepest of A, B and C that the patch allows."""
    pooling: Pooling = "max"
    augment: bool = True
    learning_rate: Rate = 1e-4
    weight_decay: NonNegativeFloat = 5e-4
    hidden: Units = 128
    tiles_per_step: TileCount = 64
    """Or as many tiles as hold the pixels of two 1024 px regions, if that is fewer."""


class Idh1(TileAggregator[Idh1Settings]):
    name = "idh1"
    Settings = Idh1Settings
    grid: ClassVar = {"pooling": ("mean", "max")}
    takes = "pixels"

    def __init__(self, settings: Idh1Settings, *, width: int, n_classes: int) -> None:
        self.tile_px = _side(width)
        self.patch_px = settings.patch_px or min(BEST_PATCH_PX, self.tile_px)
        self.architecture = settings.architecture or _paper_architecture(self.patch_px)
        _refuse_impossible(self.architecture, self.patch_px, self.tile_px)
        tiles = min(settings.tiles_per_step, max(1, _MOST_STEP_PX // self.tile_px**2))
        super().__init__(replace(settings, tiles_per_step=tiles), width=width, n_classes=n_classes)

    @classmethod
    def completed(cls, settings: Idh1Settings, *, width: int) -> list[Idh1Settings]:
        named, tile_px = settings.architecture, _side(width)
        fitting = [px for px in PAPER_PATCH_PX if smallest_patch_px(named or "A") <= px <= tile_px]
        return [
            replace(settings, patch_px=px, architecture=named or _paper_architecture(px))
            for px in ([settings.patch_px] if settings.patch_px else fitting or [tile_px])
        ]

    @property
    def complexity(self) -> tuple[float, ...]:
        return (4, BLOCKS[self.architecture], self.patch_px, *super().complexity[1:])

    def build(self) -> PatchNetwork:
        return PatchNetwork(
            self.task.n_outputs,
            tile_px=self.tile_px,
            patch_px=self.patch_px,
            architecture=self.architecture,
            pooling=self.settings.pooling,
            hidden=self.settings.hidden,
        )

    def scaling(self, bags: Bags, rng: np.random.Generator) -> tuple[Array, Array]:
        def moments(tiles: Array) -> tuple[Array, Array]:
            colours = tiles[self._sample(tiles, self.settings.tiles_per_step, rng)].reshape(-1, 3)
            return colours.mean(0, np.float64), colours.var(0, np.float64)

        return tile_scaling(bags, moments, rng)

    def standardise(self, rows: Tensor) -> Tensor:
        """By colour, not by position."""
        return super().standardise(rows.view(-1, 3)).view(rows.shape)

    def training_rows(self, summary: Array, rng: np.random.Generator) -> Tensor:
        rows = super().training_rows(summary, rng)
        if self.settings.augment:
            _augment(rows.view(-1, self.tile_px, self.tile_px, 3), rng)
        return rows


def _augment(tiles: Tensor, rng: np.random.Generator) -> None:
    """In place, flip and turn each tile. Colours change together, as with another day's stain."""
    down, across, turned = torch.from_numpy(rng.random((3, len(tiles))) < 0.5).to(tiles.device)
    tiles[down] = tiles[down].flip(1)
    tiles[across] = tiles[across].flip(2)
    tiles[turned] = tiles[turned].transpose(1, 2)
    gain, shift = tiles.new_tensor(rng.uniform(-_COLOUR_JITTER, _COLOUR_JITTER, (2, 3)))
    tiles.mul_(1 + gain).add_(shift)


def _side(width: int) -> int:
    side = math.isqrt(width // 3)
    if 3 * side**2 != width:
        raise InputError(
            f"aggregator 'idh1' needs square RGB tiles, but these hold {width:,} values each; "
            "embed with --encoder pixels"
        )
    return side


def _paper_architecture(patch_px: int) -> Architecture:
    if patch_px >= smallest_patch_px("C"):
        return "C"
    return "B" if patch_px >= smallest_patch_px("B") else "A"


def _refuse_impossible(architecture: Architecture, patch_px: int, tile_px: int) -> None:
    if patch_px > tile_px:
        raise InputError(
            f"aggregator 'idh1': a patch of {patch_px} px can't be cut from tiles of {tile_px} px; "
            "lower patch_px, or embed with a larger --tile-px"
        )
    if patch_px < (least := smallest_patch_px(architecture)):
        possible = [name for name in BLOCKS if smallest_patch_px(name) <= patch_px]
        raise InputError(
            f"aggregator 'idh1': architecture {architecture} can't run on {patch_px} px patches, "
            f"as its {BLOCKS[architecture]} convolution-and-pool blocks need at least {least} px; "
            + ("raise patch_px" if tile_px >= least else "embed with a larger --tile-px")
            + (f", or choose architecture {' or '.join(possible)}" if possible else "")
        )
