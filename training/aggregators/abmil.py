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
from eigenslide.training.aggregators.network import (
    Attended,
    GatedAttention,
    each,
    pool,
    shares,
    task_loss,
)
from eigenslide.training.aggregators.neural import Fraction, Rate, Units
from eigenslide.training.aggregators.tiles import TileAggregator, TileSettings
from eigenslide.training.tasks.base import Task


@settings
class AttentionSettings(TileSettings):
    _: KW_ONLY
    gate: Units = 128


class Abmil(TileAggregator[AttentionSettings]):
    name = "abmil"
    Settings = AttentionSettings
    grid: ClassVar = {"learning_rate": (1e-4, 5e-4)}

    def build(self) -> GatedAttention:
        sizes = self.settings
        return GatedAttention(
            self.width, self.task.n_outputs, hidden=sizes.hidden, gate=sizes.gate, heads=1
        )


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


@settings
class ClamSettings(AttentionSettings):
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
    grid: ClassVar = {"learning_rate": (2e-4, 5e-4)}

    def build(self) -> _ClusteringAttention:
        return _ClusteringAttention(self.width, self.task, self.settings)
