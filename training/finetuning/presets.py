"""The settings of a fine-tuning run: ours, the papers', and the user's over either."""

from dataclasses import dataclass, fields, replace

from eigenslide.store.errors import InputError
from eigenslide.training.finetuning.settings import FinetuneSettings

EVERY = 2**31


@dataclass(frozen=True)
class Lesson:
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


_PAPERS = Lesson(input_px=224, tiles_per_patient=EVERY)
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


def lesson_of(settings: FinetuneSettings) -> Lesson:
    if settings.preset is not None and settings.preset not in PRESETS:
        raise InputError(f"there is no preset {settings.preset!r}; there are {', '.join(PRESETS)}")
    given = {field.name: getattr(settings, field.name) for field in fields(Lesson)}
    lesson = replace(
        PRESETS[settings.preset] if settings.preset else Lesson(),
        **{name: value for name, value in given.items() if value not in (None, ())},
    )
    if not lesson.encoder:
        raise InputError("name the backbone with --encoder, such as resnet18, or pass --preset")
    return lesson
