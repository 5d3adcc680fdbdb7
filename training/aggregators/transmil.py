"""TransMIL (Shao et al., 2021): two self-attention layers around a convolutional position code.

The position code folds the sequence into a square, so the paper's result depends on tile order.
Here tiles are first sorted along a fixed direction in feature space, which makes the order a
property of the bag. Attention is exact within a block, where the paper approximates it over the
whole bag, and the outputs of a large bag's blocks are averaged.
"""

from dataclasses import KW_ONLY
from math import isqrt
from typing import Annotated, ClassVar

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor, nn

from eigenslide.core.arrays import Array, project
from eigenslide.core.settings import settings
from eigenslide.training.aggregators.fitting import Rate, Units
from eigenslide.training.aggregators.network import Blocks, Network, joined
from eigenslide.training.aggregators.tiles import (
    CENTRED_OR_NOT,
    TileAggregator,
    TileCount,
    TileSettings,
)

_HEADS = 8


@settings
class TransmilSettings(TileSettings):
    _: KW_ONLY
    hidden: Annotated[Units, Field(multiple_of=_HEADS)] = 512
    learning_rate: Rate = 2e-4
    weight_decay: NonNegativeFloat = 1e-5
    tiles_per_step: TileCount = 1024


class _SelfAttention(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(hidden)
        self.query = nn.Linear(hidden, hidden, bias=False)
        self.key_value = nn.Linear(hidden, 2 * hidden, bias=False)
        self.output = nn.Linear(hidden, hidden)

    def forward(self, tokens: Tensor, gains: Tensor, *, updated: int) -> Tensor:
        """New values of the first `updated` tokens. `gains` scales what each token passes on."""
        normed = self.norm(tokens)
        keys, values = self.key_value(normed).chunk(2, dim=1)
        queries, keys, values = (
            part.unflatten(1, (_HEADS, -1)).transpose(0, 1)[None]
            for part in (self.query(normed[:updated]), keys, values * gains[:, None])
        )
        mixed = nn.functional.scaled_dot_product_attention(queries, keys, values)
        change: Tensor = self.output(mixed[0].transpose(0, 1).flatten(1))
        return tokens[:updated] + change


class _Transformer(Network):
    def __init__(self, width: int, n_outputs: int, *, hidden: int) -> None:
        super().__init__()
        self.embedding = nn.Sequential(nn.Linear(width, hidden), nn.ReLU())
        self.class_token = nn.Parameter(torch.randn(1, hidden))
        self.first = _SelfAttention(hidden)
        self.position = nn.ModuleList(
            nn.Conv2d(hidden, hidden, size, padding=size // 2, groups=hidden) for size in (3, 5, 7)
        )
        self.second = _SelfAttention(hidden)
        self.norm = nn.LayerNorm(hidden)
        self.classifier = nn.Linear(hidden, n_outputs)

    def forward(self, bag: Blocks[Tensor]) -> Tensor:
        tokens = joined(self._encode(tiles, tiles.new_ones(len(tiles))) for tiles in bag)
        outputs: Tensor = self.classifier(self.norm(tokens)).mean(0)
        return outputs

    def evidence(self, bag: Blocks[Tensor], contrast: Tensor) -> Tensor:
        """How the output moves as what a tile passes on, in both attention layers, is turned up."""
        direction = contrast @ self.classifier.weight * self.norm.weight
        return joined(self._slopes(tiles, direction) * len(tiles) for tiles in bag)

    def _slopes(self, tiles: Tensor, direction: Tensor) -> Tensor:
        gains = tiles.new_ones(len(tiles), requires_grad=True)
        with torch.enable_grad():
            (token,) = self._encode(tiles, gains)
            # With its scale left free, the norm would cancel the very tiles that dominate.
            output = (token - token.mean()) @ direction / token.detach().std(correction=0)
            return torch.autograd.grad(output, gains)[0]

    def _encode(self, tiles: Tensor, gains: Tensor) -> Tensor:
        side = isqrt(len(tiles) - 1) + 1
        # Tiles that fill the square are taken from all along the order, or one kind would double.
        square = torch.arange(side**2, device=tiles.device) * len(tiles) // side**2
        tokens = torch.cat([self.class_token, self.embedding(tiles)[square]])
        gains = torch.cat([gains.new_ones(1), gains[square]])
        token, rest = self.first(tokens, gains, updated=len(tokens)).split([1, side**2])
        grid = rest.view(1, side, side, -1).permute(0, 3, 1, 2)
        grid = sum((convolve(grid) for convolve in self.position), grid)
        tokens = torch.cat([token, grid[0].flatten(1).T])
        encoded: Tensor = self.second(tokens, gains, updated=1)
        return encoded


class Transmil(TileAggregator[TransmilSettings]):
    name = "transmil"
    Settings = TransmilSettings
    grid: ClassVar = {"learning_rate": (1e-4, 2e-4), **CENTRED_OR_NOT}

    def order(self, tiles: Array) -> Array:
        # Unlike a sort by bytes, this barely changes when another device rounds the vectors.
        return np.argsort(project(tiles, np.cos(np.arange(self.width))), kind="stable")

    def sampled_rows(self, tiles: Array) -> Tensor:
        return super().sampled_rows(tiles[self.order(tiles)])

    def build(self) -> _Transformer:
        return _Transformer(self.width, self.task.n_outputs, hidden=self.settings.hidden)
