"""The networks of all folds as one module, whose output is theirs side by side."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from eigenslide.pipelines.encoders.heads import first_kept_class, heads_of
from eigenslide.pipelines.encoders.network import TileNetwork
from eigenslide.store.recipe import Folds


class SideBySide(nn.Module):
    """Takes uint8 (n, side, side, 3). A probe's folds share one network."""

    def __init__(self, members: Sequence[TileNetwork], folds: Folds) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        self.heads = nn.Buffer(torch.from_numpy(heads_of(folds))) if folds.heads else None
        self.eval()

    def forward(self, pixels: Tensor) -> Tensor:
        vectors = torch.stack([member(pixels) for member in self.members], dim=1)
        if self.heads is None:
            return vectors.flatten(1)
        _, n_classes, columns = map(int, self.heads.shape)
        pooled = vectors.float().unflatten(2, (-1, columns - 1)).mean(dim=2, keepdim=True)
        # A matrix product would be cast to half precision.
        logits: Tensor = (pooled * self.heads[..., :-1]).sum(dim=3) + self.heads[..., -1]
        return logits.softmax(dim=2)[..., first_kept_class(n_classes) :].flatten(1)
