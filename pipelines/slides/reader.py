"""What every slide format provides."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from eigenslide.pipelines.slides.pixel_size import StatedScale

Pixels: TypeAlias = NDArray[np.uint8]

WHITE = 255
"""The value of whatever is transparent or was never scanned."""

MOST_DECODED_PX = 100_000_000
"""The largest piece of a file that is decoded whole."""


class Box(NamedTuple):
    x: int
    y: int
    width: int
    height: int


class Level(NamedTuple):
    """One image of a pyramid."""

    width: int
    height: int
    downsample: float


class Reader(Protocol):
    """An open file. `read` may run on several threads at once."""

    levels: Sequence[Level]
    """From the finest to the coarsest."""
    bounds_level0: Box
    scale: StatedScale

    def read(self, level: int, boxes: Sequence[Box], halvings: int) -> Iterator[tuple[int, Pixels]]:
        """Each box's position in `boxes` and its RGB pixels, halved so many times, in any order.

        Boxes are in the level's pixels, lie inside it, and start at multiples of `2**halvings`.
        A box that touches corrupt data is left out. A failure of the storage raises `SlideError`.
        """

    def close(self) -> None: ...


def over_white(rgba: Pixels) -> Pixels:
    """Flatten an image whose alpha is not premultiplied."""
    alpha = rgba[..., 3:].astype(np.uint16)
    return np.asarray((rgba[..., :3] * alpha + WHITE * (255 - alpha) + 127) // 255, np.uint8)
