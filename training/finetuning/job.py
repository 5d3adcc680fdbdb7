"""What a fine-tuning run is: its settings and presets, its patients, and its workers."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

from eigenslide.core.arrays import Array
from eigenslide.core.errors import InputError
from eigenslide.pipelines.encoders.build import build_network
from eigenslide.pipelines.encoders.network import TileNetwork
from eigenslide.pipelines.runtime.cluster import Node
from eigenslide.store.recipe import Encoding
from eigenslide.training.aggregators.fitting import Precision
from eigenslide.training.finetuning.batches import TilePool
from eigenslide.training.finetuning.classifier import TileClassifier
from eigenslide.training.finetuning.settings import FinetuneSettings

EVERY = 2**31

_MAX_CPUS_PER_GPU = 16
_MIN_TILES_PER_WORKER = 2


@dataclass(frozen=True)
class FinetuneConfig:
    encoder: tuple[str, ...] = ()
    pooling: str | None = None
    input_px: int | None = None
    blocks: int = 2
    epochs: int = 5
    batch_size: int = 32
    learning_rate: float = 1e-4
    tiles_per_patient: int = 500
    validation_share: float = 0.15
    seed: int = 0

    def __repr__(self) -> str:
        """Stored encoders are named by a hash of this text, so it must never change.

        A field that is added later must appear here only where it differs from its default.
        """
        return f"Lesson({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"


_PAPERS = FinetuneConfig(input_px=224, tiles_per_patient=EVERY)
_MAG = replace(_PAPERS, blocks=EVERY, epochs=40)

# Hezi et al. give no epochs, batch size or rate for the tile classifier, so ours stand in. Pang et
# al. name only the families of EfficientNet and ResNeXt-101.
PRESETS = {
    "cimil-crc": replace(
        _PAPERS, encoder=("tf_efficientnet_b7.ra_in1k",), blocks=7, pooling="none"
    ),
    "mag-resnet18": replace(_MAG, encoder=("resnet18.tv_in1k",)),
    "mag-mobilenetv2": replace(_MAG, encoder=("mobilenetv2_100.ra_in1k",)),
    "mag-efficientnet": replace(_MAG, encoder=("efficientnet_b0.ra_in1k",)),
    "mag-dpn131": replace(_MAG, encoder=("dpn131.mx_in1k",)),
    "mag-resnext101": replace(_MAG, encoder=("resnext101_32x8d.tv_in1k",)),
}


def config_of(settings: FinetuneSettings) -> FinetuneConfig:
    if settings.preset is not None and settings.preset not in PRESETS:
        raise InputError(f"there is no preset {settings.preset!r}; there are {', '.join(PRESETS)}")
    given = {field.name: getattr(settings, field.name) for field in fields(FinetuneConfig)}
    config = replace(
        PRESETS[settings.preset] if settings.preset else FinetuneConfig(),
        **{name: value for name, value in given.items() if value not in (None, ())},
    )
    if not config.encoder:
        raise InputError("name the backbone with --encoder, such as resnet18, or pass --preset")
    return config


@dataclass(frozen=True)
class Job:
    backbone: Encoding
    config: FinetuneConfig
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
        tiles = self.pool.count(self.training[fold], max_each=self.config.tiles_per_patient)
        return -(-tiles // self.config.batch_size)

    def steps_before(self, fold: int) -> int:
        return self.config.epochs * sum(map(self.steps_per_epoch, range(fold)))

    def classifier(self) -> TileClassifier:
        """A pretrained network that has seen no patient."""
        network = build_network(self.backbone)
        assert isinstance(network, TileNetwork)
        return TileClassifier(
            network,
            input_px=self.backbone.input_px,
            blocks=self.config.blocks,
            n_classes=self.n_classes,
        )


@dataclass(frozen=True)
class Placement:
    workers: int
    cpus: int
    gpu: bool


def place(nodes: Sequence[Node], *, workers: int | None, device: str, batch_size: int) -> Placement:
    """Give each worker the most cores with which all of them fit. Ray would wait for ever."""
    gpu = device == "cuda" or (device == "auto" and any(node.gpus for node in nodes))

    def room(cpus: int) -> int:
        return sum(int(min(n.cpus // cpus, n.gpus) if gpu else n.cpus // cpus) for n in nodes)

    most = batch_size // _MIN_TILES_PER_WORKER
    workers = workers or (max(1, min(room(1), most)) if gpu else 1)
    if workers > room(1):
        raise InputError(
            f"the cluster has room for {room(1)} workers with a {'GPU' if gpu else 'core'} each, "
            f"not {workers}; lower --workers" + (", or pass --device cpu" if gpu else "")
        )
    if workers > most:
        raise InputError(
            f"{batch_size} tiles are too few for {workers} workers; raise --batch-size"
        )
    limit = _MAX_CPUS_PER_GPU if gpu else int(max(node.cpus for node in nodes))
    return Placement(workers, max(c for c in range(1, limit + 1) if room(c) >= workers), gpu)
