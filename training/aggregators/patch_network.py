"""A small CNN on each patch, and sigmoid attention over the patches (Cui et al., 2020).

The paper's figure of architectures A to D was not available, so these are a reconstruction: three
to six unpadded convolution-and-pool blocks fit all that its text says of them.
"""

from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from eigenslide.training.aggregators.attention import Attended, pool, shares
from eigenslide.training.aggregators.network import Blocks, Network, each, joined

Architecture = Literal["A", "B", "C", "D"]
Pooling = Literal["mean", "max"]

BLOCKS: dict[Architecture, int] = {"A": 3, "B": 4, "C": 5, "D": 6}

_CHANNELS = (3, 16, 32, 64, 64, 64, 64)
# What C leaves of 256 px. Unbounded, A on 1024 px would need 130 million weights in one layer.
_LARGEST_MAP = 6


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
