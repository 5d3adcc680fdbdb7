"""The IDH1 network of Cui et al. (2020), trained end to end on a feature set of pixels.

The paper's figure of architectures A to D was not available, so these are a reconstruction: three
to six unpadded convolution-and-pool blocks fit all that its text says of them.

The paper's bag is one region. Ours is a patient, whose regions are pooled into one score.
"""

import math
from dataclasses import KW_ONLY, replace
from itertools import pairwise
from typing import Annotated, ClassVar, Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from eigenslide.core.arrays import Array
from eigenslide.core.errors import InputError
from eigenslide.core.settings import settings
from eigenslide.training.aggregators.base import Bags
from eigenslide.training.aggregators.fitting import Fraction, Rate, Units
from eigenslide.training.aggregators.network import (
    Attended,
    Blocks,
    Network,
    each,
    joined,
    pool,
    shares,
)
from eigenslide.training.aggregators.pooling import tile_scaling
from eigenslide.training.aggregators.tiles import TileAggregator, TileCount, TileSettings
from eigenslide.training.tasks.base import Task

Architecture = Literal["A", "B", "C", "D"]
Pooling = Literal["mean", "max"]

BLOCKS: dict[Architecture, int] = {"A": 3, "B": 4, "C": 5, "D": 6}

_CHANNELS = (3, 16, 32, 64, 64, 64, 64)
# What C leaves of 256 px. Unbounded, A on 1024 px would need 130 million weights in one layer.
_LARGEST_MAP = 6

PAPER_PATCH_PX = (32, 64, 128, 256, 512, 1024)
BEST_PATCH_PX = 256

_MAX_STEP_PX = 2 * 1024**2
_COLOUR_JITTER = 0.1


def smallest_patch_px(architecture: Architecture) -> int:
    """The side that leaves one value: each block takes two pixels off a side, then halves it."""
    return (3 << BLOCKS[architecture]) - 2


def cut(tiles: Tensor, patch_px: int) -> Tensor:
    """(n, side, side, 3) to (n × patches, patch_px, patch_px, 3), tile by tile and row by row.

    Patches that don't divide the tile overlap, so that every pixel is seen.
    """
    side = tiles.shape[1]
    starts = torch.linspace(0, side - patch_px, -(-side // patch_px)).round().long().tolist()
    patches = [tiles[:, y : y + patch_px, x : x + patch_px] for y in starts for x in starts]
    return torch.stack(patches, 1).flatten(0, 1)


def pool_by_max(attended: Attended) -> Tensor:
    """Each feature's largest weighted value, (1, hidden), with the weights scaled to average one.

    Left to sum to one, they would shrink the result as the bag grows, and so reveal its size.
    """

    def piece(logits: Tensor, values: Tensor) -> Tensor:
        largest = (logits.softmax(0) * values).amax(0)
        return torch.cat([logits.logsumexp(0), logits.new_tensor([len(logits)]), largest])[None]

    masses, counts, largest = joined(piece(*block) for block in attended).tensor_split([1, 2], 1)
    return (masses.softmax(0) * largest).amax(0, keepdim=True) * counts.sum()


class PatchNetwork(Network):
    """Takes a row of pixels for each tile. The patches of all tiles form one bag."""

    def __init__(
        self,
        n_outputs: int,
        *,
        tile_px: int,
        patch_px: int,
        architecture: Architecture,
        pooling: Pooling,
        hidden: int,
    ) -> None:
        super().__init__()
        self.tile_px, self.patch_px = tile_px, patch_px
        self.pool = pool if pooling == "mean" else pool_by_max
        channels, side = _CHANNELS[: BLOCKS[architecture] + 1], patch_px
        self.embedding = nn.Sequential()
        for before, after in pairwise(channels):
            # ReLU commutes with max pooling, and after it has a quarter of the work.
            self.embedding.extend([nn.Conv2d(before, after, 3), nn.MaxPool2d(2), nn.ReLU()])
            side = (side - 2) // 2
        if side > _LARGEST_MAP:
            self.embedding.append(nn.AdaptiveMaxPool2d(side := _LARGEST_MAP))
        self.embedding.extend([nn.Flatten(), nn.Linear(channels[-1] * side**2, hidden), nn.ReLU()])
        self.embedding.extend([nn.Linear(hidden, hidden), nn.ReLU()])
        for layer in self.embedding:
            if isinstance(layer, nn.Conv2d | nn.Linear):
                # Torch's own start fades the signal at each layer, and nothing here normalises it.
                nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
        self.attention = nn.Sequential(nn.Linear(hidden, hidden), nn.Tanh(), nn.Linear(hidden, 1))
        self.classifier = nn.Linear(hidden, n_outputs)

    def attend(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        patches = cut(rows.view(-1, self.tile_px, self.tile_px, 3), self.patch_px)
        values = self.embedding(patches.permute(0, 3, 1, 2))
        # A softmax over these logarithms divides each sigmoid by their sum.
        return logsigmoid(self.attention(values).float()), values

    def forward(self, bag: Blocks[Tensor]) -> Tensor:
        outputs: Tensor = self.classifier(self.pool(each(self.attend, bag)).flatten())
        return outputs

    def evidence(self, bag: Blocks[Tensor], contrast: Tensor) -> Tensor:
        slopes, offset = contrast @ self.classifier.weight, contrast @ self.classifier.bias
        by_patch = shares(each(self.attend, bag), slopes[None], offset)
        across = -(-self.tile_px // self.patch_px)
        return by_patch.view(-1, across**2).mean(1)


@settings
class Idh1Settings(TileSettings):
    _: KW_ONLY
    patch_px: Annotated[int, Field(ge=1)] | None = None
    """Left open, a search tries each of the paper's sizes that fits, and a lone fit takes 256."""
    architecture: Architecture | None = None
    """Left open, the paper's choice: the deepest of A, B and C that the patch allows."""
    pooling: Pooling = "max"
    augment: bool = True
    tolerance: Fraction = 0.0
    patients_per_step: Units = 1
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

    def __init__(self, settings: Idh1Settings, *, width: int, task: Task) -> None:
        if settings.centred:
            raise InputError("aggregator 'idh1' takes pixels as they are; leave out centred")
        self.tile_px = _side(width)
        self.patch_px = settings.patch_px or min(BEST_PATCH_PX, self.tile_px)
        self.architecture = settings.architecture or _paper_architecture(self.patch_px)
        _refuse_impossible(self.architecture, self.patch_px, self.tile_px)
        tiles = min(settings.tiles_per_step, max(1, _MAX_STEP_PX // self.tile_px**2))
        super().__init__(replace(settings, tiles_per_step=tiles), width=width, task=task)

    @classmethod
    def completed(cls, settings: Idh1Settings, *, width: int) -> list[Idh1Settings]:
        named, tile_px = settings.architecture, _side(width)
        fitting = [px for px in PAPER_PATCH_PX if smallest_patch_px(named or "A") <= px <= tile_px]
        return [
            replace(settings, patch_px=px, architecture=named or _paper_architecture(px))
            for px in ([settings.patch_px] if settings.patch_px else fitting or [tile_px])
        ]

    def fit_seconds(self, patients: int, tiles: float, draws: int) -> float:
        return math.inf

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
