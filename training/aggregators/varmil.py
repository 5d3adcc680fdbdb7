"""VarMIL (Schirris et al., 2022): attention pools the tiles' variance as well as their mean.

The attention is gated. The variance has no N / (N − 1) correction, which is undefined for one
tile and would tell the classifier the bag's size.
"""

from typing import ClassVar

import torch
from torch import Tensor, nn

from eigenslide.training.aggregators.abmil import AttentionSettings
from eigenslide.training.aggregators.attention import Attended, GatedAttention, pool
from eigenslide.training.aggregators.network import each
from eigenslide.training.aggregators.tiles import TileAggregator


class _VarianceAttention(GatedAttention):
    def __init__(self, width: int, n_outputs: int, *, hidden: int, gate: int) -> None:
        super().__init__(width, n_outputs, hidden=hidden, gate=gate, heads=1)
        self.classifier = nn.Linear(2 * hidden, n_outputs)

    def classify(self, attended: Attended) -> Tensor:
        return super().classify(_with_deviations(attended))

    def split(self, attended: Attended, contrast: Tensor) -> Tensor:
        return super().split(_with_deviations(attended), contrast)


def _with_deviations(attended: Attended) -> Attended:
    mean = pool(attended)

    def widen(block: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        logits, values = block
        # This pools to the same variance as (values − mean)², but credits the tiles that have a
        # feature, not those that lack it.
        return logits, torch.cat([values, values * (values - mean)], dim=1)

    return each(widen, attended)


class Varmil(TileAggregator[AttentionSettings]):
    name = "varmil"
    Settings = AttentionSettings
    grid: ClassVar = {"learning_rate": (1e-4, 5e-4)}

    def build(self) -> _VarianceAttention:
        sizes = self.settings
        return _VarianceAttention(
            self.width, self.task.n_outputs, hidden=sizes.hidden, gate=sizes.gate
        )
