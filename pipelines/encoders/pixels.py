"""The encoder that encodes nothing: a tile's own pixels, for networks that train end to end."""

from typing import Final

import numpy as np

from eigenslide.pipelines.encoders.fidelity import Pixels, Vectors
from eigenslide.store.errors import InputError
from eigenslide.store.recipe import Encoding

PIXELS: Final = "pixels"
MOST_TILE_PX = 2048


def pixel_encoding(tile_px: int) -> Encoding:
    if tile_px > MOST_TILE_PX:
        raise InputError(
            f"--encoder pixels stores tiles of up to {MOST_TILE_PX} px, not {tile_px}; "
            "lower --tile-px"
        )
    return Encoding(
        name=PIXELS,
        library=PIXELS,
        architecture="rgb",
        weights_sha256="",
        input_px=tile_px,
        mean=(0, 0, 0),
        std=(1, 1, 1),
        pooling="none",
    )


class PixelEncoder:
    """Lays a tile out row by row, as red, green and blue from 0 to 255."""

    batch_size = 16
    lanes = 1
    backend = PIXELS

    def encode(self, pixels: Pixels) -> Vectors:
        return pixels.reshape(len(pixels), -1).astype(np.float32)
