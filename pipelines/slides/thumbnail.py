"""A picture of what tissue detection decided, for a person to check."""

import cv2
import numpy as np
import simplejpeg
from numpy.typing import NDArray

from eigenslide.pipelines.slides.overview import Overview
from eigenslide.pipelines.slides.reader import WHITE
from eigenslide.pipelines.slides.resampling import shrink

_MOST_SIDE_PX = 1024
_MOST_ENLARGEMENT = 3
_KEPT, _INK, _UNREADABLE = (0, 160, 0), (255, 140, 0), (255, 0, 0)


def draw_thumbnail(overview: Overview, *, kept: NDArray[np.bool_], ink: NDArray[np.bool_]) -> bytes:
    """A JPEG with kept tiles outlined in green, ink in orange and unreadable tiles in red."""
    height, width = overview.pixels.shape[:2]
    scale = min(_MOST_SIDE_PX / max(width, height), _MOST_ENLARGEMENT)
    size = max(1, round(width * scale)), max(1, round(height * scale))
    picture = shrink(overview.pixels, *size)

    def fitted(mask: NDArray[np.bool_]) -> cv2.typing.MatLike:
        return cv2.resize(mask.view(np.uint8), size, interpolation=cv2.INTER_NEAREST_EXACT)

    faded = WHITE - (WHITE - picture) // 2
    cv2.copyTo(picture, fitted(kept), faded)
    for mask, colour in ((ink, _INK), (kept, _KEPT), (overview.unreadable, _UNREADABLE)):
        outlines, _ = cv2.findContours(fitted(mask), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
        cv2.drawContours(faded, outlines, -1, colour)
    return bytes(simplejpeg.encode_jpeg(faded, quality=80))
