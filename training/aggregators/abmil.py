"""Gated attention MIL (Ilse, Tomczak and Welling, 2018), and VarMIL and CLAM, which extend it.

The attention is gated. The variance has no N / (N − 1) correction, which is undefined for one
tile and would tell the classifier the bag's size.

Two classes share one attention branch (CLAM-SB); more get a branch each (CLAM-MB). Classes are
balanced by weight, not by sampling.
"""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import ClassVar

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from eigenslide.core.arrays import Array
from eigenslide.core.settings import settings
from eigenslide.training.aggregators.fitting import Fraction, Rate, Units
from eigenslide.training.aggregators.network import (
    Attended,
    Blocks,
    GatedAttention,
    each,
    pool,
    shares,
    task_loss,
)
from eigenslide.training.aggregators.tiles import (
    CENTRED_OR_NOT,
    TileAggregator,
    TileCount,
    TileSettings,
)
from eigenslide.training.tasks.base import Task


@settings
class AttentionSettings(TileSettings):
    _: KW_ONLY
    hidden: Units = 64
    gate: Units = 32
    tiles_per_step: TileCount = 2048
    gradient_tiles: TileCount = 256
    """Of a step's tiles, about this many are drawn by their attention to estimate the gradient."""


class _TileAttention(GatedAttention):
    """A tile's part in the gradient is in proportion to its attention, so a sample that is drawn in
    that proportion estimates it (Katharopoulos and Fleuret 2019). The outputs stay exact.
    """

    def __init__(self, width: int, n_outputs: int, settings: AttentionSettings) -> None:
        super().__init__(width, n_outputs, hidden=settings.hidden, gate=settings.gate, heads=1)
        self._draws = settings.gradient_tiles

    def forward(self, bag: Blocks[Tensor]) -> Tensor:
        if not self.training or len(rows := next(iter(bag))) <= 2 * self._draws:
            return super().forward(bag)
        with torch.no_grad():
            logits, values = self.attend(rows)
            exact, weights = self.classify([(logits, values)]), logits[:, 0].float().softmax(0)
            points = (torch.arange(self._draws) + torch.rand(())).to(rows.device) / self._draws
            drawn = torch.searchsorted(weights.cumsum(0), points).clamp_(max=len(rows) - 1)
        logits, values = self.attend(rows[drawn])
        estimate = self.classify([(logits - logits.detach(), values)])
        return exact + (estimate - estimate.detach())


class Abmil(TileAggregator[AttentionSettings]):
    name = "abmil"
    Settings = AttentionSettings
    grid: ClassVar = CENTRED_OR_NOT

    def build(self) -> GatedAttention:
        return _TileAttention(self.width, self.task.n_outputs, self.settings)


class _VarianceAttention(_TileAttention):
    def __init__(self, width: int, n_outputs: int, settings: AttentionSettings) -> None:
        super().__init__(width, n_outputs, settings)
        self.classifier = nn.Linear(2 * settings.hidden, n_outputs)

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
        return logits, torch.cat([values, values * (values - mean)], dim=-1)

    return each(widen, attended)


class Varmil(TileAggregator[AttentionSettings]):
    name = "varmil"
    Settings = AttentionSettings
    grid: ClassVar = CENTRED_OR_NOT

    def build(self) -> _VarianceAttention:
        return _VarianceAttention(self.width, self.task.n_outputs, self.settings)


@settings
class ClamSettings(TileSettings):
    _: KW_ONLY
    hidden: Units = 512
    gate: Units = 256
    learning_rate: Rate = 2e-4
    weight_decay: NonNegativeFloat = 1e-5
    dropout: Fraction = 0.25
    extreme_tiles: PositiveInt = 8
    """How many of the most, and of the least, attended tiles are clustered."""
    clustering_weight: Fraction = 0.3


class _ClusteringAttention(GatedAttention):
    def __init__(self, width: int, task: Task, settings: ClamSettings) -> None:
        hidden = settings.hidden
        super().__init__(
            width, task.n_outputs, hidden=hidden, gate=settings.gate, heads=task.n_outputs
        )
        self.settings = settings
        self.dropout = nn.Dropout(settings.dropout)
        self.classifier = nn.Linear(hidden, task.n_outputs)
        self.clusters = nn.Linear(hidden, task.n_scores)

    def embed(self, rows: Tensor) -> Tensor:
        values: Tensor = self.dropout(super().embed(rows))
        return values

    def classify(self, attended: Attended) -> Tensor:
        outputs: Tensor = (pool(attended) * self.classifier.weight).sum(1) + self.classifier.bias
        return outputs

    def split(self, attended: Attended, contrast: Tensor) -> Tensor:
        slopes = contrast[:, None] * self.classifier.weight
        return shares(attended, slopes, contrast @ self.classifier.bias)

    def loss(self, bags: Sequence[Tensor], task: Task, targets: Array, weights: Array) -> Tensor:
        """Only classes have clusters."""
        attended = list(map(self.attend, bags))
        own = task_loss(
            task, torch.stack([self.classify([each]) for each in attended]), targets, weights
        )
        share = self.settings.clustering_weight if task.score_names else 0
        clustering = sum(
            weight * self._clustering_loss(*each, int(target.argmax()) if share else 0)
            for each, target, weight in zip(attended, targets, weights.tolist(), strict=True)
        )
        return own * (1 - share) + clustering * share

    def _clustering_loss(self, logits: Tensor, values: Tensor, label: int) -> Tensor:
        """The smooth SVM loss. Only the most attended tiles of the true class's branch belong."""
        count = min(self.settings.extreme_tiles, len(values) // 2)
        most = logits.topk(max(count, 1), dim=0).indices
        least = logits.topk(count, dim=0, largest=False).indices
        branches = logits.shape[1]
        own = label if branches > 1 else 0
        margins = self.clusters(values).float()
        signed = [margins[most[:, own], label], -margins[least[:, own], label]]
        signed += [-margins[most[:, other], other] for other in range(branches) if other != own]
        return nn.functional.softplus(1 - torch.cat(signed)).mean()


class Clam(TileAggregator[ClamSettings]):
    name = "clam"
    Settings = ClamSettings
    grid: ClassVar = {"learning_rate": (2e-4, 5e-4), **CENTRED_OR_NOT}

    def build(self) -> _ClusteringAttention:
        return _ClusteringAttention(self.width, self.task, self.settings)
