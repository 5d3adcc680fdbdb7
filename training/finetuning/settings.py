"""What `finetune` and `probe` take."""

from dataclasses import KW_ONLY
from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from eigenslide.core.settings import Location, OneOrMore, WorkspaceSettings, settings
from eigenslide.pipelines.settings import RecipeSettings
from eigenslide.training.cohorts.settings import Tables
from eigenslide.training.settings import FoldSettings, Seed


@settings
class TileClassifierSettings(FoldSettings):
    """Which patients each tile classifier learns from."""

    _: KW_ONLY
    labels: Tables
    """The clinical table: CSV, TSV, Excel or Parquet. If repeated, they are joined by patient."""
    folds: Annotated[int, Field(ge=2, le=100)] = 5
    """Cross-validation folds, unless the table has folds. Each gets a tile classifier."""
    seed: Seed = 0
    """Seed of the folds, and of the choice, order and augmentation of tiles."""


@settings
class BackboneTrainingSettings(WorkspaceSettings):
    """How a network is fine-tuned. What is left out comes from the preset."""

    _: KW_ONLY
    blocks: NonNegativeInt | None = None
    """How many of the backbone's last blocks to train. 2, or the preset's."""
    epochs: Annotated[int, Field(ge=1, le=10_000)] | None = None
    """Passes over the training tiles. 5, or the preset's."""
    batch_size: Annotated[int, Field(ge=2, le=4096)] | None = None
    """Tiles in a step, over all workers. 32, or the preset's."""
    learning_rate: Annotated[float, Field(gt=0, le=1)] | None = None
    """Adam's step size. 0.0001, or the preset's."""
    tiles_per_patient: PositiveInt | None = None
    """The most tiles that one patient adds to an epoch. 500, or with a preset all."""
    validation_share: Annotated[float, Field(ge=0, le=0.5)] | None = None
    """Share of a fold's training patients that choose its epoch: 0.15. With 0 the last is kept."""
    input_px: Annotated[int, Field(ge=16, le=2048)] | None = None
    """Side in pixels that tiles are resized to, if not the backbone's own or the preset's."""
    workers: PositiveInt | None = None
    """Ray Train workers. By default one for each GPU, or without GPUs one."""


@settings
class FinetuneSettings(TileClassifierSettings, BackboneTrainingSettings, RecipeSettings):
    """Fine-tune a tile classifier for each fold, and store its features and probabilities."""

    source: Location
    """A folder of slides or of tiles, a manifest table or an s3:// prefix."""
    _: KW_ONLY
    features: Annotated[tuple[str, ...], OneOrMore, Field(max_length=1)] = ()
    """Name of the feature set. Tile probabilities go to NAME-probabilities."""
    encoder: Annotated[tuple[Location, ...], OneOrMore, Field(max_length=1)] = ()
    """The backbone: a timm model, a name from `eigenslide encoders` or a local file."""
    preset: str | None = None
    """A paper's backbone and settings: cimil-crc, mag-resnet18 and so on."""


@settings
class ProbeSettings(TileClassifierSettings):
    """Fit a linear tile classifier for each fold on stored vectors, and store its probabilities."""

    _: KW_ONLY
    features: str
    """Feature set that holds the patients' tiles."""
    out: str | None = None
    """Name of the set of tile probabilities. By default FEATURES-probabilities."""
    inverse_penalty: PositiveFloat = 10.0
    """The logistic regression's C. It is divided by the width, to suit every encoder."""
