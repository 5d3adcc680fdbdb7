"""Gated attention MIL (Ilse, Tomczak and Welling, 2018) on stored vectors."""

from dataclasses import KW_ONLY
from typing import ClassVar

from eigenslide.store.settings import settings
from eigenslide.training.aggregators.attention import GatedAttention
from eigenslide.training.aggregators.loop import Units
from eigenslide.training.aggregators.tiles import TileAggregator, TileSettings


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
