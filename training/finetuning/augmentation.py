"""Random position and colour for a uint8 tile, in two OpenCV calls that release the GIL."""

import cv2
import numpy as np

from eigenslide.training.aggregators.bags import Array

RANDOM_VALUES = 9

MOST_SHIFT_SHARE = 1 / 8
MOST_COLOUR_CHANGE = 0.2
"""Of brightness, contrast and saturation."""
MOST_HUE_TURNS = 0.04

_GREY = np.full((3, 3), 1 / 3)
_ABOUT_GREY = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / np.sqrt(3)


def augment(tile: Array, random: Array, *, out: Array) -> None:
    """`random` holds `RANDOM_VALUES` numbers from -1 to 1."""
    side = len(tile)
    moved = cv2.warpAffine(
        tile,
        _position(side, random[:5]),
        (side, side),
        flags=cv2.INTER_NEAREST,
        borderMode=cv2.BORDER_REFLECT_101,
    )
    cv2.transform(moved, _colour(random[5:]), dst=out)


def _position(side: int, random: Array) -> Array:
    """One of a square's eight symmetries, and a shift by whole pixels, which blurs nothing."""
    flips = np.diag(np.where(random[:2] < 0, -1.0, 1.0))
    linear = flips[::-1] if random[2] < 0 else flips
    centre = np.full(2, (side - 1) / 2)
    shift = np.rint(random[3:] * MOST_SHIFT_SHARE * side)
    return np.column_stack([linear, centre - linear @ centre + shift])


def _colour(random: Array) -> Array:
    brightness, contrast, saturation = 1 + MOST_COLOUR_CHANGE * random[:3]
    angle = 2 * np.pi * MOST_HUE_TURNS * random[3]
    turned = np.cos(angle) * (np.eye(3) - _GREY) + np.sin(angle) * _ABOUT_GREY
    linear = brightness * contrast * (_GREY + saturation * turned)
    return np.column_stack([linear, np.full(3, brightness * 127.5 * (1 - contrast))])
