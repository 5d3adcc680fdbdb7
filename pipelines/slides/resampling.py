"""The one resampling filter: halve by box average while a factor of two remains, then resize."""

from typing import cast

import cv2

from eigenslide.pipelines.slides.reader import Pixels

# Scanners call anything from 0.22 to 0.275 µm/px "40×". All of them should take the same route to
# 0.5 µm/px, so a halving may fall this far short of the target.
_LEAST_SHARE_OF_TARGET = 0.9

# Callers bring their own threads, and OpenCV's would compete with the encoder's.
cv2.setNumThreads(0)


def count_halvings(side_px: int, target_px: int) -> int:
    halvings = 0
    while side_px >> (halvings + 1) >= _LEAST_SHARE_OF_TARGET * target_px:
        halvings += 1
    return halvings


def halve(pixels: Pixels, times: int) -> Pixels:
    """Average blocks of 2 × 2, `times` over. An odd last row or column is dropped."""
    for _ in range(times):
        height, width = pixels.shape[0] // 2, pixels.shape[1] // 2
        pixels = shrink(pixels[: 2 * height, : 2 * width], width, height)
    return pixels


def shrink(pixels: Pixels, width: int, height: int) -> Pixels:
    """Box average to any size."""
    return cast(Pixels, cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA))


def resample(pixels: Pixels, *, out: Pixels) -> None:
    """Filter an image into the square `out`. One that has its size already is copied unchanged."""
    size = len(out)
    pixels = halve(pixels, count_halvings(min(pixels.shape[:2]), size))
    cv2.resize(pixels, (size, size), dst=out, interpolation=cv2.INTER_CUBIC)
