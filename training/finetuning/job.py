"""All that the folds' networks depend on. Test patients are no part of it."""

from dataclasses import dataclass

from eigenslide.pipelines.encoders.build import build_network
from eigenslide.pipelines.encoders.network import TileNetwork
from eigenslide.store.recipe import Encoding
from eigenslide.training.aggregators.arithmetic import Precision
from eigenslide.training.aggregators.bags import Array
from eigenslide.training.finetuning.classifier import TileClassifier
from eigenslide.training.finetuning.presets import Lesson
from eigenslide.training.finetuning.tile_pool import TilePool


@dataclass(frozen=True)
class Job:
    backbone: Encoding
    lesson: Lesson
    pool: TilePool
    training: Array
    """(folds, patients): whose tiles each network trains on."""
    validation: Array
    """(folds, patients): who chooses its epoch. Neither includes the fold's own patients."""
    n_classes: int
    precision: Precision
    folder: str
    """Holds the checkpoints."""

    @property
    def n_folds(self) -> int:
        return len(self.training)

    def steps_per_epoch(self, fold: int) -> int:
        tiles = self.pool.count(self.training[fold], most_each=self.lesson.tiles_per_patient)
        return -(-tiles // self.lesson.batch_size)

    def steps_before(self, fold: int) -> int:
        return self.lesson.epochs * sum(map(self.steps_per_epoch, range(fold)))

    def classifier(self) -> TileClassifier:
        """A pretrained network that has seen no patient."""
        network = build_network(self.backbone)
        assert isinstance(network, TileNetwork)
        return TileClassifier(
            network,
            input_px=self.backbone.input_px,
            blocks=self.lesson.blocks,
            n_classes=self.n_classes,
        )
