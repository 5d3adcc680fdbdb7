"""From uint8 tiles to vectors. Importing this package imports neither torch nor OpenVINO."""

from eigenslide.pipelines.encoders.load import Encoder, load_encoder, write_random_encoder
from eigenslide.pipelines.encoders.records import RECOMMENDED
from eigenslide.pipelines.encoders.resolve import EncoderSpec, encoder_for, resolve_encoder

__all__ = [
    "RECOMMENDED",
    "Encoder",
    "EncoderSpec",
    "encoder_for",
    "load_encoder",
    "resolve_encoder",
    "write_random_encoder",
]
